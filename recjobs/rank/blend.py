"""Retrieval, features and ranking: the steps of the scoring path that precede the rules."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from recjobs.kernels.constraints import UNCONSTRAINED, Constraints
from recjobs.kernels.shapes import get_max_size, is_padded
from recjobs.models import MODELS
from recjobs.rank.features import FeatureCollector, Features
from recjobs.rank.lists import RankedLists
from recjobs.rank.ranker import Ranker, ScoreFunction
from recjobs.retrieve.cached_histories import CachedHistories
from recjobs.retrieve.candidates import (
    NEW_ITEMS,
    CandidateGenerator,
    CandidateSet,
    Retriever,
    gather_columns,
    select_columns,
    select_top_columns,
)

BLEND, BACKFILL = "blend", "trending_backfill"
SOURCES = [*MODELS, NEW_ITEMS, "pinned", BACKFILL]  # the values of the `source` column
NEW_ITEM_SHARE = {True: 0.4, False: 0.04}  # of the candidate depth, by `Ranker.ranks_new_items`
MAX_BATCH_USERS = 2**14
_MAX_BATCH_CANDIDATES = 2**23  # a candidate of the blend takes about 500 bytes, which makes 4 GB
_MAX_CPU_BLEND_CANDIDATES = 2**18  # about 100 MB; with fewer, the overhead of each tensor operation shows


@dataclass(frozen=True)
class SingleScorer:
    """The order of one retriever is final."""

    name: str
    retriever: Retriever

    def get_batch_size(self, n: int, depth: int, capped_count: int = 0) -> int:
        return max(1, min(MAX_BATCH_USERS, _MAX_BATCH_CANDIDATES // (depth + capped_count)))

    def rank_items(self, users: CachedHistories, n: int, depth: int, constraints: Constraints) -> RankedLists:
        """Return rankings for lists of length `n`: the top `depth >= n` items, and then at least the capped list."""
        items, scores, _ = self.retriever.retrieve(users, depth, constraints)
        return RankedLists(items, scores, torch.full_like(items, SOURCES.index(self.name), dtype=torch.int8))

    def find_reasons(self, users: CachedHistories, items: Tensor, sources: Tensor) -> Tensor:
        return self.retriever.find_reasons(users, items.where(sources == SOURCES.index(self.name), -1))

    def count_new_items(self, n: int) -> int:
        """Return how many items of the source `NEW_ITEMS` a ranking for lists of length `n` can have."""
        return 0


@dataclass(frozen=True)
class BlendScorer:
    """`ranker` orders the union of the candidates. The methods are those of `SingleScorer`."""

    generator: CandidateGenerator
    collector: FeatureCollector
    ranker: Ranker
    catalog_mask: Tensor  # true for every item

    def get_batch_size(self, n: int, depth: int, capped_count: int = 0) -> int:
        limit = _MAX_BATCH_CANDIDATES if is_padded(self.catalog_mask.device) else _MAX_CPU_BLEND_CANDIDATES
        candidate_count = len(self.generator.retrievers) * (max(n, self.ranker.depth) + capped_count)
        return max(1, min(MAX_BATCH_USERS, limit // max(candidate_count, depth)))

    def collect_candidates(
        self, users: CachedHistories, depth: int, constraints: Constraints = UNCONSTRAINED, tail_depth: int = 0
    ) -> tuple[CandidateSet, Features]:
        """A user with no positive event gets no candidates, and is left to the backfill."""
        is_active = users.keep_items(self.catalog_mask).keep_positive().items.lengths > 0
        new_item_count = self.count_new_items(depth)
        candidates = self.generator.generate(users, is_active, depth, new_item_count, constraints, tail_depth)
        return candidates, self.collector.collect_features(users, candidates)

    def rank_items(self, users: CachedHistories, n: int, depth: int, constraints: Constraints) -> RankedLists:
        """Ranks the same candidates at any `depth`, and continues with the primary retriever's ranking."""
        candidate_depth = max(n, self.ranker.depth)
        tail_depth = depth if depth > candidate_depth else 0
        candidates, features = self.collect_candidates(users, candidate_depth, constraints, tail_depth)
        is_valid = candidates.items >= 0
        scores = self._compute_scores(features, is_valid)
        if NEW_ITEMS in candidates.ranks:
            if not self.ranker.ranks_new_items:
                is_untrained = self.collector.find_untrained(candidates.items)
                similarity = features.get("profile_similarity", features["content_similarity"])
                is_valid &= ~features["is_new_item"] | (similarity > 0)
                imputed = _impute_scores(scores, similarity, is_valid & ~is_untrained)
                # Once an item has events, the ranker's own score is a lower bound.
                scores = imputed.maximum(scores.masked_fill(features["is_new_item"], -torch.inf)).where(
                    is_untrained, scores
                )
            is_ranked = is_valid & features["is_new_item"]
            scores = _reassign_scores(scores, is_ranked, candidates.ranks[NEW_ITEMS], self.count_new_items(n))
        width = depth + (is_valid.shape[1] if constraints.capped_count else 0)
        columns, scores = select_top_columns(is_valid, scores, width)
        lists = RankedLists(gather_columns(candidates.items, columns, -1), scores, _find_sources(candidates, columns))
        if not tail_depth:
            return lists
        tail_scores = scores.new_full(candidates.tail.shape, torch.inf)
        return lists.extend(candidates.tail, tail_scores, SOURCES.index(self.generator.primary_name))

    def find_reasons(self, users: CachedHistories, items: Tensor, sources: Tensor) -> Tensor:
        reasons = torch.full_like(items, -1)
        for name, retriever in self.generator.retrievers.items():
            if name != NEW_ITEMS:
                reasons = reasons.maximum(find_source_reasons(retriever, users, items, sources == SOURCES.index(name)))
        return reasons

    @cached_property
    def _compute_scores(self) -> ScoreFunction:
        return self.ranker.build_score_function(self.catalog_mask.device)

    def count_new_items(self, n: int) -> int:
        return math.ceil(max(n, self.ranker.depth) * NEW_ITEM_SHARE[self.ranker.ranks_new_items])


def find_source_reasons(
    retriever: Retriever, users: CachedHistories, items: Tensor, mask: Tensor, max_count: int | None = None
) -> Tensor:
    """Return the reasons of `retriever` for the `items` in `mask`, at most `max_count` a row, and -1 for the others."""
    n, mask = items.shape[1], mask & (items >= 0)
    columns = select_columns(mask, get_max_size(mask.sum(1), min(n, max_count or n)))
    reasons = retriever.find_reasons(users, gather_columns(items, columns, -1))
    return F.pad(torch.full_like(items, -1), (0, 1)).scatter_(1, columns.long().where(columns >= 0, n), reasons)[:, :n]


def _find_sources(candidates: CandidateSet, columns: Tensor) -> Tensor:
    """An item's source is the retriever that ranked it highest, and the first of them in a tie."""
    indices = columns.clamp(min=0).long()
    keys = [
        ranks.gather(1, indices).int() << 16 | (order << 8 | SOURCES.index(name))
        for order, (name, ranks) in enumerate(candidates.ranks.items())
    ]
    return (torch.stack(keys).amin(0) & 255).to(torch.int8)


def _impute_scores(scores: Tensor, similarity: Tensor, is_trained: Tensor) -> Tensor:
    """Return, for each candidate, the mean score of its user's trained ones of comparable content similarity."""
    columns, sorted_similarity = select_top_columns(is_trained, similarity, similarity.shape[1])
    sorted_similarity.masked_fill_(columns < 0, -torch.inf)
    thresholds = 0.9 * similarity.minimum(sorted_similarity[:, :1].clamp(min=0))
    counts = torch.searchsorted(-sorted_similarity, -thresholds, right=True)
    sums = F.pad(gather_columns(scores, columns, 0).cumsum(1), (1, 0)).gather(1, counts)
    return sums / counts.clamp(min=1)


def _reassign_scores(scores: Tensor, mask: Tensor, ranks: Tensor, max_count: int) -> Tensor:
    """Permute the scores in `mask` to follow `ranks`: the ranker decides where new items go, but not which."""
    columns, width = select_top_columns(mask, -ranks, max_count)[0], scores.shape[1]
    sorted_scores = select_top_columns(mask, scores, max_count)[1]
    return F.pad(scores.float(), (0, 1)).scatter_(1, columns.long().where(columns >= 0, width), sorted_scores)[
        :, :width
    ]
