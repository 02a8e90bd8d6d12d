"""The model of `popular_by_segment`: each item's share of a segment's interactions, shrunk to the overall share."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np
import torch
from pydantic import BaseModel
from scipy.sparse import csr_array, vstack
from torch import Tensor

from recjobs.data.catalog import HALF_LIVES
from recjobs.data.dataset import Dataset, Fold
from recjobs.data.histories import Histories
from recjobs.data.segments import SegmentCounts
from recjobs.kernels.constraints import UNCONSTRAINED, Constraints
from recjobs.kernels.pair_scores import compute_product_entries
from recjobs.kernels.ragged import Ragged
from recjobs.kernels.sparse_matrix import SparseMatrix
from recjobs.kernels.sparse_top_k import Scaling, search_sparse_product
from recjobs.metrics import compute_user_metrics
from recjobs.options import format_duration
from recjobs.rank.blend import BACKFILL, SingleScorer
from recjobs.rank.lists import RecommendationBatch
from recjobs.rank.model_bundle import ModelReference
from recjobs.retrieve.cached_histories import CachedHistories
from recjobs.retrieve.candidates import Retrieval
from recjobs.retrieve.retrievers import TrendingRetriever
from recjobs.runtime import filesystem
from recjobs.train.spec import TrainingResult, TrainingSpec

NAME = "popular_by_segment"
PRIOR_WEIGHTS = (100, 500, 2500, 12_500)
OVERALL_ITEMS = 2000  # the trending items that compete in every segment; the pipeline's backfill follows them
MAX_QUERIES, MAX_VALIDATION_SEGMENTS = 100_000, 500


class Shrinkage(BaseModel):
    half_life_index: int = len(HALF_LIVES) - 2
    prior_weight: float = PRIOR_WEIGHTS[0]
    """The overall shares count as this many interactions."""

    def save(self, dataset: Dataset, last_fold: Fold) -> None:
        filesystem.write_bytes(dataset.get_model_path(NAME, last_fold, "json"), self.model_dump_json().encode())

    @classmethod
    def load(cls, dataset: Dataset, last_fold: Fold) -> Self:
        return cls.model_validate_json(filesystem.read_bytes(dataset.get_model_path(NAME, last_fold, "json")))


class SegmentRetriever:
    """A `Retriever` for users whose `profile` is one value: their segment's row of `counts`, or -1."""

    def __init__(self, counts: SegmentCounts, trending: TrendingRetriever, prior_weight: float) -> None:
        catalog, self._device, popularity = trending.catalog, trending.model.device, trending.item_scores
        prior = prior_weight * popularity / max(popularity.sum(dtype=np.float64), 1e-30)
        is_overall = np.isin(np.arange(len(catalog)), trending.ranking.items[:OVERALL_ITEMS])
        # Discounting one visitor keeps a single person's purchase out of a small segment's list.
        segment_trends = counts.trends * (counts.counts - 1).clip(min=0) / counts.counts.clip(min=1)
        other_priors = (prior * ~is_overall)[counts.items.values] * (segment_trends > 0)
        rows = counts.items.to_matrix(len(catalog), segment_trends + other_priors)
        matrix = csr_array(vstack([csr_array((prior * is_overall)[None]), rows]))
        matrix.eliminate_zeros()
        self._matrix = SparseMatrix.from_scipy(matrix, self._device)
        totals = prior_weight + np.append(0, counts.items.sum_rows(segment_trends))
        self._scales = trending.model.to_tensor(1 / totals)
        self._columns = Scaling.from_norms(trending.model.to_tensor(np.where(catalog.eligible, 1, np.inf)))

    def retrieve(self, users: CachedHistories, n: int, constraints: Constraints = UNCONSTRAINED) -> Retrieval:
        rows = users.profile.to_padded()[:, :1].long() + 1
        columns = torch.hstack([torch.zeros_like(rows), rows.where(rows > 0, -1)])
        left = SparseMatrix.from_padded(columns, self._scales[rows].repeat(1, 2), len(self._matrix))
        scalings = Scaling.from_norms(torch.ones_like(users.users)), self._columns
        top_k = search_sparse_product(left, self._matrix, *scalings, users.seen, n, constraints=constraints)
        return Retrieval(*top_k, lambda items: compute_product_entries(left, self._matrix, items)[0])

    def find_reasons(self, users: CachedHistories, items: Tensor) -> Tensor:
        return torch.full_like(items, -1)


class SegmentScorer:
    """The scoring path, with all its rules, for users of whom only the segment is known."""

    def __init__(self, model: ModelReference, shrinkage: Shrinkage | None = None) -> None:
        shrinkage = shrinkage or Shrinkage.load(model.dataset, model.last_fold)
        self._counts = SegmentCounts.read(model.dataset, model.last_fold, shrinkage.half_life_index, model.snapshot)
        trending = replace(model, name="trending").get_pipeline()
        retriever = SegmentRetriever(self._counts, trending.get_retriever(TrendingRetriever), shrinkage.prior_weight)
        self._pipeline = trending.with_scorer(SingleScorer(BACKFILL, retriever))

    def recommend(self, users: Histories, segment_hashes: np.ndarray, n: int) -> RecommendationBatch:
        rows = Ragged.from_lengths(np.ones(len(users), np.int64), self._counts.find_segments(segment_hashes))
        return self._pipeline.recommend(replace(users, profile=rows), n)

    def list_items(self, segment_hashes: np.ndarray, n: int) -> RecommendationBatch:
        """Return the list of an anonymous user in each segment."""
        users = Histories.for_anonymous_user().take(np.zeros(len(segment_hashes), np.int64))
        return self.recommend(users, segment_hashes, n)


@dataclass(frozen=True)
class SegmentBackfill(ModelReference):
    """A model that gives each user who has a segment and no events that segment's list."""

    def recommend(self, users: Histories, n: int, with_reasons: bool = False) -> RecommendationBatch:
        batch = super().recommend(users, n, with_reasons)
        if len(rows := np.flatnonzero((users.items.lengths == 0) & (users.popular_segment.lengths > 0))):
            scorer, new_users = replace(self, name=NAME).get_scorer(SegmentScorer), users.take(rows)
            batch.set_rows(rows, scorer.recommend(new_users, new_users.popular_segment.values, n))
        return batch


def sample_queries(dataset: Dataset, fold: Fold, is_eligible: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the segment hashes and the items of a sample of the first interactions in `fold` with eligible items."""
    before, after = (SegmentCounts.read(dataset, one, 0) for one in (Fold(fold - 1), fold))
    items = after.items.values
    counts = (after.counts - before.counts) * np.append(is_eligible, False)[items.clip(max=len(is_eligible))]
    if counts.sum() > MAX_QUERIES:
        counts = np.random.default_rng(0).binomial(counts, MAX_QUERIES / counts.sum())
    return np.repeat(after.hashes[after.items.row_indices], counts), np.repeat(items, counts)


def train_segments(spec: TrainingSpec) -> TrainingResult:
    """Select the half-life and the prior's weight on the validation fold. Without events there, keep the defaults."""
    dataset, shrinkage = spec.dataset, Shrinkage.load(spec.warm_start, Fold.TEST) if spec.warm_start else Shrinkage()
    if not spec.warm_start:
        model = ModelReference(NAME, dataset, Fold.TRAIN)
        hashes, items = sample_queries(dataset, Fold.VALIDATION, model.get_catalog().eligible)
        segments, rows = np.unique(hashes, return_inverse=True)
        rows, items = rows[rows < MAX_VALIDATION_SEGMENTS], items[rows < MAX_VALIDATION_SEGMENTS]

        def compute_ndcg(candidate: Shrinkage) -> float:
            lists = SegmentScorer(model, candidate).list_items(segments[:MAX_VALIDATION_SEGMENTS], spec.k).items
            return compute_user_metrics(lists[rows], Ragged.from_padded(items[:, None]))["ndcg"].sum()

        grid = product(range(1, len(HALF_LIVES)), PRIOR_WEIGHTS)
        candidates = [shrinkage, *(Shrinkage(half_life_index=index, prior_weight=weight) for index, weight in grid)]
        shrinkage = max(candidates, key=compute_ndcg) if len(items) else shrinkage
    for fold in list(Fold)[1 : spec.last_fold + 1]:
        shrinkage.save(dataset, fold)
    half_life = format_duration(HALF_LIVES[shrinkage.half_life_index] * dataset.split.window_us / 1e6)
    decay = f", half-life {half_life}" if dataset.split.ends_us[Fold.TEST] else ""
    return TrainingResult(choice=f"the overall list weighs {shrinkage.prior_weight:,.0f} events{decay}")
