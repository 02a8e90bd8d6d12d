"""The ranker's training data: candidates generated before a held-out fold, labeled with the events in it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from recjobs import metrics
from recjobs.data.dataset import Dataset, Fold
from recjobs.data.histories import Histories
from recjobs.kernels.ragged import Ragged
from recjobs.kernels.ragged_tensor import to_device
from recjobs.rank.blend import BlendScorer
from recjobs.rank.features import Features
from recjobs.rank.ranker import Ranker
from recjobs.rank.scoring_pipeline import ScoringPipeline
from recjobs.retrieve.candidates import NOT_RETRIEVED

MAX_QUERIED_USERS, MAX_RETAINED_USERS = 30_000, 4000  # per fold, checked after each batch
_BATCH_USERS = 1000

type Columns = dict[str, np.ndarray]  # by name, one value for each candidate


@dataclass(frozen=True)
class RankerDataset:
    """Retains only users with a positive candidate: the NDCG of the others is 0 in any order."""

    gains: Ragged  # for each user's candidates: the weight of the positive event, or 0
    ranks: Columns
    features: Columns
    users: np.ndarray
    relevant_counts: np.ndarray  # each user's number of positive items in the fold, retrieved or not

    @classmethod
    def collect(cls, pipeline: ScoringPipeline, dataset: Dataset, fold: Fold, depth: int) -> tuple[list[Self], int]:
        """Return the batches and the number of users queried. The models of `pipeline` must end before `fold`."""
        batches, query_count = list[Self](), 0
        for shard in map(dataset.read_shard, dataset.shards):
            users, truth = shard.build_eval_queries(fold, MAX_QUERIED_USERS, pipeline.catalog)
            gains, start = shard.get_gains(fold, users.users, truth), 0
            for part in users.split(_BATCH_USERS) if len(users) else []:
                indices = truth.locate(np.arange(start, start + len(part)))
                part_truth = Ragged(indices.offsets, truth.values[indices.values])
                batches.append(cls._collect_batch(pipeline, part, part_truth, gains[indices.values], depth))
                start, query_count = start + len(part), query_count + len(part)
                if query_count >= MAX_QUERIED_USERS or sum(map(len, batches)) >= MAX_RETAINED_USERS:
                    return batches, query_count
        return batches, query_count

    @classmethod
    def _collect_batch(
        cls, pipeline: ScoringPipeline, users: Histories, truth: Ragged, truth_gains: np.ndarray, depth: int
    ) -> Self:
        assert isinstance(pipeline.scorer, BlendScorer)
        candidates, features = pipeline.scorer.collect_candidates(pipeline.upload(users), depth)
        return cls.from_candidates(candidates.items, candidates.ranks, features, users.users, truth, truth_gains)

    @classmethod
    def from_candidates(
        cls,
        candidates: torch.Tensor,
        ranks: Features,
        features: Features,
        users: np.ndarray,
        truth: Ragged,
        truth_gains: np.ndarray,
    ) -> Self:
        """Copies from the device only the features of the retained users."""
        items = candidates.numpy(force=True)
        gains = np.append(truth_gains, 0)[truth.find(np.arange(len(items))[:, None], items)] * (items >= 0)
        is_retained = gains.any(1)
        mask = (items >= 0) & is_retained[:, None]
        indices = to_device(np.flatnonzero(mask), candidates.device)

        def select_candidates(values: torch.Tensor) -> np.ndarray:
            return values.expand(items.shape).take(indices).numpy(force=True)

        rank_columns = {name: select_candidates(values) for name, values in ranks.items()}
        columns = {name: select_candidates(values.float()) for name, values in features.items()}
        retained_gains = Ragged.from_lengths(mask.sum(1)[is_retained], gains[mask])
        return cls(retained_gains, rank_columns, columns, users[is_retained], truth.lengths[is_retained])

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        """A feature must be in every part. A source may be absent from some, as new items are from a fold with none."""

        def get_ranks(part: Self, source: str) -> np.ndarray:
            return part.ranks.get(source, np.broadcast_to(np.int16(NOT_RETRIEVED), len(part.gains.values)))

        arrays = ((part.gains.lengths, part.gains.values, part.users, part.relevant_counts) for part in parts)
        lengths, gains, users, relevant_counts = map(np.concatenate, zip(*arrays, strict=True))
        sources = dict.fromkeys(source for part in parts for source in part.ranks)
        ranks = {source: np.concatenate([get_ranks(part, source) for part in parts]) for source in sources}
        names = [name for name in parts[0].features if all(name in part.features for part in parts)]
        features = {name: np.concatenate([part.features[name] for part in parts]) for name in names}
        return cls(Ragged.from_lengths(lengths, gains), ranks, features, users, relevant_counts)

    def __len__(self) -> int:
        return len(self.users)

    def where(self, mask: np.ndarray) -> Self:
        """Keep the candidates in `mask`, and the users who then have a positive."""
        user_mask = self.gains.sum_rows(self.gains.values * mask) > 0
        mask = mask & user_mask[self.gains.row_indices]
        if mask.all():  # a copy would take hundreds of megabytes
            return self
        gains = Ragged.from_lengths(self.gains.where(mask).lengths[user_mask], self.gains.values[mask])
        ranks = {name: values[mask] for name, values in self.ranks.items()}
        features = {name: values[mask] for name, values in self.features.items()}
        return type(self)(gains, ranks, features, self.users[user_mask], self.relevant_counts[user_mask])

    def get_source_mask(self, *sources: str) -> np.ndarray:
        """Return the mask of the candidates that any of `sources` retrieved."""
        ranks = [values for name, values in self.ranks.items() if name in sources]
        return np.min(ranks, 0) < NOT_RETRIEVED if ranks else np.zeros(len(self.gains.values), bool)

    def compute_scores(self, ranker: Ranker, mask: np.ndarray | None = None) -> np.ndarray:
        """Return the scores of the candidates in `mask`, by default all, and -inf for the others."""
        mask = np.ones(len(self.gains.values), bool) if mask is None else mask
        features = {name: torch.from_numpy(values) for name, values in self.features.items()}
        scores = ranker.build_score_function(torch.device("cpu"))(features, torch.from_numpy(mask))
        return np.where(mask, scores.numpy(), -np.inf)

    def evaluate_scores(self, scores: np.ndarray, k: int) -> np.ndarray:
        """Return each user's NDCG@k. A candidate with a score of -inf is not listed, and ties take the worse rank."""
        hits = np.flatnonzero((self.gains.values > 0) & (scores > -np.inf))
        candidates = self.gains.locate(rows := self.gains.row_indices[hits])
        ranks = candidates.sum_rows(scores[candidates.values] >= scores[hits][candidates.row_indices])
        return metrics.compute_ndcg(self.gains.values[hits], ranks, self.relevant_counts, k, rows)
