"""The one scoring path: exclusions -> retrieve -> features -> rank -> rules -> backfill -> new items.

A batch of histories is copied to the models' device, and only its lists are copied back. Pins, boosts and caps select
items sequentially, so with those rules the host completes the lists from the device's rankings.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from recjobs.data.catalog import Catalog
from recjobs.data.histories import Histories
from recjobs.kernels.constraints import UNCONSTRAINED, Constraints, compute_match_mask
from recjobs.kernels.ragged_tensor import RaggedTensor, may_be_true, select_rows, to_device
from recjobs.models import Model
from recjobs.models.trending import Trending
from recjobs.rank.blend import BlendScorer, SingleScorer, find_source_reasons
from recjobs.rank.diversity import Diversifier
from recjobs.rank.features import FeatureCollector
from recjobs.rank.lists import RankedLists, RecommendationBatch
from recjobs.rank.new_item_slots import NEW, NewItemSlots
from recjobs.rank.ranker import Ranker
from recjobs.rank.rule_index import RuleIndex
from recjobs.rank.rules import BACKFILL, RuleReranker
from recjobs.retrieve.cached_histories import CachedHistories
from recjobs.retrieve.candidates import NEW_ITEMS, CandidateGenerator, Retriever
from recjobs.retrieve.content import ContentIndex
from recjobs.retrieve.new_items import NewItemRetriever, select_behavior_model
from recjobs.retrieve.retrievers import EmbeddingRetriever, ModelRetriever, TrendingRetriever, create_retriever


class ScoringPipeline:
    """Serves batch scoring, refresh, test evaluation, validation and ranker training."""

    def __init__(
        self,
        scorer: SingleScorer | BlendScorer,
        backfill: TrendingRetriever | None,
        content: ContentIndex,
        rule_index: RuleIndex,
        new_items: NewItemRetriever | None = None,
        diversifier: Diversifier | None = None,
    ) -> None:
        """`new_items` is None if the catalog has no eligible ones."""
        catalog, device = content.catalog, content.catalog_mask.device
        self.scorer, self.content, self.catalog, self.device = scorer, content, catalog, device
        self._backfill, self._rule_index, self._eligible = backfill, rule_index, to_device(catalog.eligible, device)
        self._reranker = RuleReranker(scorer, backfill, catalog, rule_index, device, diversifier)
        self._slots = new_items and NewItemSlots(new_items, catalog, rule_index, diversifier, device)
        self._diversifier = diversifier

    def recommend(self, users: Histories, n: int, with_reasons: bool = False) -> RecommendationBatch:
        """Return each user's top `n`. `with_reasons` adds the result of `find_reasons`."""
        if not len(users):  # evaluation filters each batch, and the models require at least one row
            batch = RecommendationBatch.create_empty(0, n)
            return replace(batch, reasons=batch.items) if with_reasons else batch
        if self._reranker.has_rules or (self._slots and self.catalog.rules.new_item_share):
            batch = self._reranker.recommend(self._apply_exclusions(users), n)
        else:
            batch = RecommendationBatch.from_tensors(*self.compute_batches(users, n, with_reasons))
        if self._slots and len(rows := self._slots.find_rows(users, batch)):
            batch.set_rows(rows, self._slots.fill_lists(self._apply_exclusions(users.take(rows)), batch.take(rows)))
            if batch.reasons is not None:
                batch.reasons[rows] = self.find_reasons(users.take(rows), batch.take(rows))
        if with_reasons and batch.reasons is None:
            return replace(batch, reasons=self.find_reasons(users, batch))
        return batch

    def compute_batches(self, users: Histories, n: int, with_reasons: bool) -> Iterator[tuple[Tensor, ...]]:
        """Yield the fields of a `RecommendationBatch` on the device, from one upload of each batch of `users`."""
        for part in users.split(self.scorer.get_batch_size(n, n)):
            lists = self.compute_lists(tensors := self.upload(part), n, self._rule_index.build_filters(part))
            arguments = part, tensors, lists.items, lists.sources, self.scorer.count_new_items(n)
            yield (*lists, self._compute_reasons(*arguments)) if with_reasons else lists

    def find_reasons(self, users: Histories, batch: RecommendationBatch) -> np.ndarray:
        """Return `because_of` for `batch.items`, or -1: an item that the rules allow and that has no negative event."""
        batch_size = self.scorer.get_batch_size(n := batch.items.shape[1], n)
        items, sources = (to_device(array, self.device).split(batch_size) for array in (batch.items, batch.sources))
        new_count, reasons = int((batch.sources == NEW).sum(1).max(initial=0)), []
        for part, part_items, part_sources in zip(users.split(batch_size), items, sources, strict=True):
            tensors = CachedHistories.from_histories(part, self.device)
            reasons.append(self._compute_reasons(part, tensors, part_items.int(), part_sources, new_count))
        return torch.cat(reasons).numpy(force=True)

    def upload(self, users: Histories) -> CachedHistories:
        return upload_histories(users, self.catalog, self.device)

    def compute_lists(self, users: CachedHistories, n: int, filters: Constraints = UNCONSTRAINED) -> RankedLists:
        """Rank and backfill one batch on the device, without pins, boosts or caps."""
        lists = self.scorer.rank_items(users, n, n, filters)
        if self._backfill and may_be_true(is_short := lists.items[:, -1] < 0):
            (items, scores, _), rows = self._backfill.retrieve(users, n, filters), select_rows(is_short)
            extended = RankedLists(*(field[rows] for field in lists)).extend(items[rows], scores[rows], BACKFILL)
            for field, values in zip(lists, extended, strict=True):
                field[rows] = values
        return lists

    def with_scorer(self, scorer: SingleScorer) -> "ScoringPipeline":
        return ScoringPipeline(scorer, self._backfill, self.content, self._rule_index, None, self._diversifier)

    def get_retriever[R: ModelRetriever](self, expected_type: type[R]) -> R:
        assert isinstance(self.scorer, SingleScorer)
        assert isinstance(self.scorer.retriever, expected_type)
        return self.scorer.retriever

    def _apply_exclusions(self, users: Histories) -> Histories:
        return replace(users, seen=self.upload(users).seen.to_ragged())

    def _compute_reasons(
        self, users: Histories, tensors: CachedHistories, items: Tensor, sources: Tensor, max_new_items: int
    ) -> Tensor:
        """Like `find_reasons`, for one batch on the device. `tensors` is the copy of `users` there."""
        events, is_allowed = tensors.items, tensors.weights > 0
        if len((filters := self._rule_index.build_filters(users)).tokens):
            host_items = users.items.values.clip(max=len(self.catalog) - 1)
            is_allowed &= to_device(compute_match_mask(filters, users.items.row_indices, host_items), self.device)
        excluded = events.where(tensors.weights < 0).union(RaggedTensor.from_ragged(users.blocked, self.device))
        allowed = tensors.where(is_allowed & ~excluded.contains(events.row_indices, events.values))
        reasons = self.scorer.find_reasons(allowed.keep_items(self._eligible), items, sources)
        if not (self._slots and max_new_items):
            return reasons
        arguments = allowed.keep_items(self._eligible), items, sources == NEW, max_new_items
        return reasons.maximum(find_source_reasons(self._slots.retriever, *arguments))


def upload_histories(users: Histories, catalog: Catalog, device: torch.device) -> CachedHistories:
    """Copy `users` to `device`. There, `seen` holds the items that the rules of `catalog` exclude for each user."""
    tensors = CachedHistories.from_histories(users, device).expire_seen(users.spans, catalog)
    if not len(users.blocked.values):
        return tensors
    return replace(tensors, seen=tensors.seen.union(RaggedTensor.from_ragged(users.blocked, device)))


def build_pipeline(
    models: dict[str, Model], catalog: Catalog, ranker: Ranker | None = None, backfill: Model | None = None
) -> ScoringPipeline:
    """Several `models` need a `ranker`. `catalog` has the rules and may be newer than them. `backfill` is trending.

    The pipeline runs on the device of the models, which must all be on one.
    """
    rule_index, device = RuleIndex(catalog), next(iter(models.values())).device
    trending = None
    if isinstance(backfill, Trending):
        trending = TrendingRetriever(backfill, rule_index.labels, backfill.catalog.present_mask)
    retrievers: dict[str, Retriever] = {
        name: create_retriever(model, rule_index.labels) for name, model in models.items()
    }
    content, new_items = ContentIndex(catalog, device), None
    if (catalog.new_mask & catalog.eligible).any():
        behavior = retrievers.get(select_behavior_model({name: type(model) for name, model in models.items()}) or "")
        assert isinstance(behavior, EmbeddingRetriever | None)
        new_items = NewItemRetriever(content, behavior, rule_index.labels, ranker.new_item_weights if ranker else None)
    diversifier = Diversifier.create(catalog, list(models.values()), is_blend=ranker is not None)
    shared = trending, content, rule_index, new_items, diversifier
    if not ranker:
        ((name, retriever),) = retrievers.items()
        return ScoringPipeline(SingleScorer(name, retriever), *shared)
    untrained, post_training = (catalog.counts > 0) & ~catalog.known_mask, None
    if trending and untrained.any() and "trending" not in models:
        post_training = TrendingRetriever(trending.model, rule_index.labels, untrained[: len(trending.catalog)])
    if new_items:
        retrievers[NEW_ITEMS] = new_items
    model_masks = {name: model.catalog.known_mask for name, model in models.items()}
    collector = FeatureCollector(content, _share_known_masks(list(models.values()), catalog, device), model_masks)
    generator = CandidateGenerator(retrievers, post_training)
    return ScoringPipeline(BlendScorer(generator, collector, ranker, content.catalog_mask), *shared)


def _share_known_masks(models: list[Model], catalog: Catalog, device: torch.device) -> Tensor:
    """Give models with equal masks one tensor, so that `CachedHistories` filters once. Return the one for `catalog`."""
    masks: dict[bytes, Tensor] = {}
    for model in models:
        model.known_mask = masks.setdefault(model.catalog.known_mask.tobytes(), model.known_mask)
    catalog_key = catalog.known_mask.tobytes()  # a newer catalog's mask is padded with false
    matches = [mask for key, mask in masks.items() if key.ljust(len(catalog), b"\0") == catalog_key]
    return matches[0] if matches else to_device(catalog.known_mask, device)
