"""One `Retriever` for each kind of model. Methods that take `Histories` or arrays serve the output tables."""

import time
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from recjobs.data.catalog import HALF_LIVES
from recjobs.data.content import ItemContent
from recjobs.data.histories import Histories
from recjobs.kernels.constraints import UNCONSTRAINED, Constraints, ItemLabels
from recjobs.kernels.fixed_ranking import FixedRanking
from recjobs.kernels.pair_scores import compute_max_dots, compute_product_entries
from recjobs.kernels.ragged import Ragged
from recjobs.kernels.ragged_tensor import RaggedTensor, gather
from recjobs.kernels.shapes import is_padded
from recjobs.kernels.sparse_matrix import SparseMatrix
from recjobs.kernels.sparse_top_k import Scaling, search_sparse_product
from recjobs.kernels.top_k import TopKIndex
from recjobs.models.base import EmbeddingModel, Model, PairScoringModel, SparseModel
from recjobs.models.item_knn import build_history_matrix
from recjobs.models.trending import Trending
from recjobs.retrieve.cached_histories import CachedHistories
from recjobs.retrieve.candidates import (
    Retrieval,
    Retriever,
    TopK,
    gather_columns,
    select_top_k,
    truncate_rankings,
    union_lists,
)
from recjobs.retrieve.content_regression import ContentRegression

MAX_REASON_EVENTS = 100  # only a user's newest events can be a reason
MIN_REASON_COSINE = 0.2  # 95% of the pairs of independent 64-dimensional vectors are below this
_REASON_CHUNK_FLOATS = {False: 2**19, True: 2**27}  # of history vectors, by `is_padded`
_MAX_BATCH_PAIRS = 2**20  # in `score_pairs`, padding included


class ModelRetriever[M: Model](Retriever):
    """Base class. Item similarity is co-occurrence, unless a subclass has item vectors."""

    def __init__(self, model: M, labels: ItemLabels, item_mask: np.ndarray | None = None) -> None:
        """`labels` are those of the constraints of `retrieve`. `item_mask` replaces the model's known items."""
        self.model, self.catalog, self._labels = model.eval(), model.catalog, labels
        self._eligible = self.catalog.eligible & (self.catalog.known_mask if item_mask is None else item_mask)

    def find_reasons(self, users: CachedHistories, items: Tensor) -> Tensor:
        if not self.model.has_item_similarity:
            return torch.full_like(items, -1)
        users = users.keep_items(self.model.known_mask).keep_newest(MAX_REASON_EVENTS)
        return self._find_nearest_in_history(users, items).int()

    def find_similar_items(self, items: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the `n` most similar other eligible items for each of `items`, and their scores."""
        queries = RaggedTensor.from_ragged(Ragged.from_padded(items.astype(np.int32)[:, None]), self.model.device)
        similar_items, scores = self._search_similar_items(queries, n)
        return similar_items.numpy(force=True), scores.numpy(force=True)

    @property
    def _neighbors(self) -> SparseMatrix:
        return self.catalog.get_neighbor_matrix(self.model.device)

    @cached_property
    def _eligibility_scaling(self) -> Scaling:
        return Scaling.from_norms(self.model.to_tensor(np.where(self._eligible, 1, np.inf)))

    def _search_similar_items(self, queries: RaggedTensor, n: int) -> TopK:
        one_hot = SparseMatrix(queries, torch.ones_like(queries.values, dtype=torch.float32), len(self.catalog))
        return _search_product(one_hot, self._neighbors, self._eligibility_scaling, queries, n, UNCONSTRAINED)

    def _find_nearest_in_history(self, users: CachedHistories, items: Tensor) -> Tensor:
        return compute_product_entries(build_history_matrix(users, len(self.catalog), 0), self._neighbors, items)[1]


class SparseRetriever(ModelRetriever[SparseModel]):
    @torch.no_grad()
    def retrieve(self, users: CachedHistories, n: int, constraints: Constraints = UNCONSTRAINED) -> Retrieval:
        filtered, (weights, scaling) = self.model.filter_histories(users), self._weights
        left, right = self.model.compute_factors(filtered)
        top_k = _search_product(left, right, scaling, filtered.seen, n, constraints)
        return Retrieval(*top_k, lambda items: compute_product_entries(left, right, items)[0] * gather(weights, items))

    @cached_property
    def _weights(self) -> tuple[Tensor, Scaling]:
        weights = self.model.compute_item_weights()
        norms = np.where(self._eligible, 1 / weights, np.inf)
        return self.model.to_tensor(weights), Scaling.from_norms(self.model.to_tensor(norms))


class EmbeddingRetriever(ModelRetriever[EmbeddingModel]):
    _regression: ContentRegression | None = None

    def retrieve(self, users: CachedHistories, n: int, constraints: Constraints = UNCONSTRAINED) -> Retrieval:
        vectors, mask = self.encode_users(users)
        top_k = self._index.search(vectors, mask, self.model.filter_histories(users).seen, n, constraints)
        return Retrieval(*top_k, partial(self.score_items, users))

    def score_items(self, users: CachedHistories, items: Tensor) -> Tensor:
        return compute_max_dots(*self.encode_users(users), self._item_vectors, items)[0]

    def compute_user_vectors(self, users: Histories) -> Ragged:
        tensors = self.encode_users(CachedHistories.from_histories(users, self.model.device))
        vectors, mask = (tensor.numpy(force=True) for tensor in tensors)
        return Ragged.from_lengths(mask.sum(1), vectors[mask])

    def predict_vectors(self, content: ItemContent, items: np.ndarray) -> np.ndarray:
        """Return vectors for `items`, which the model does not know, from the `content` of the serving catalog."""
        if self._regression is None:
            examples = np.argsort(-self.catalog.counts, kind="stable")
            self._regression = ContentRegression.fit(
                content, self.item_vectors, examples[self.catalog.known_mask[examples]]
            )
        return self._regression.predict(items)

    @cached_property
    def item_vectors(self) -> np.ndarray:
        return self._item_vectors.numpy(force=True)

    @torch.no_grad()
    def encode_users(self, users: CachedHistories) -> tuple[Tensor, Tensor]:
        """User vectors do not depend on `model.choice`, so validation computes them once for all choices."""
        return users.compute_cached(_compute_user_vectors, self.model)

    def _search_similar_items(self, queries: RaggedTensor, n: int) -> TopK:
        items = queries.values[:, None]
        return self._similarity_index.search(self._unit_vectors[items], items >= 0, queries, n)

    def _find_nearest_in_history(self, users: CachedHistories, items: Tensor) -> Tensor:
        history, reasons, vectors = users.items.to_padded(), [], self._unit_vectors
        chunk_size = max(1, _REASON_CHUNK_FLOATS[is_padded(users.device)] // (history.shape[1] * vectors.shape[1]))
        for history_items, targets in zip(history.split(chunk_size), items.split(chunk_size), strict=True):
            history_vectors = F.embedding(history_items.clamp(min=0), vectors)
            cosines, columns = compute_max_dots(history_vectors, history_items >= 0, vectors, targets, history_items)
            reasons.append(gather_columns(history_items, columns.where(cosines >= MIN_REASON_COSINE, -1), -1))
        return torch.cat(reasons)

    @cached_property
    @torch.no_grad()
    def _item_vectors(self) -> Tensor:
        return self.model.compute_item_vectors().detach().float().contiguous()

    @cached_property
    @torch.no_grad()
    def _unit_vectors(self) -> Tensor:
        return F.normalize(self.model.compute_similarity_vectors()).float()

    @cached_property
    def _index(self) -> TopKIndex:
        return TopKIndex(self._item_vectors, self._eligible, self._labels)

    @cached_property
    def _similarity_index(self) -> TopKIndex:
        return TopKIndex(self._unit_vectors, self._eligible)


class TrendingRetriever(ModelRetriever[Trending]):
    def retrieve(self, users: CachedHistories, n: int, constraints: Constraints = UNCONSTRAINED) -> Retrieval:
        return Retrieval(*self.ranking.search(users.seen, n, constraints), self.ranking.get_scores)

    @cached_property
    def item_scores(self) -> np.ndarray:
        return self.model.compute_item_scores()

    @cached_property
    def ranking(self) -> FixedRanking:
        return FixedRanking(self.item_scores, self._eligible, self._labels, self.model.device)


class PairScoringRetriever(ModelRetriever[PairScoringModel]):
    """Scores a shortlist of item neighbors and trending items. A user with no history gets no items."""

    def retrieve(self, users: CachedHistories, n: int, constraints: Constraints = UNCONSTRAINED) -> Retrieval:
        shortlists = self._build_shortlists(users, max(n, self.model.candidate_count), n, constraints)
        shortlist, score_items = union_lists(torch.hstack(shortlists))[0], partial(self._score_items, users)
        width = max(n, shortlist.shape[1]) if constraints.capped_count else n
        rankings = select_top_k(shortlist, score_items(shortlist), width)
        return Retrieval(*truncate_rankings(rankings, n, constraints), score_items)

    def score_pairs(self, users: Histories, items: Ragged) -> np.ndarray:
        """Return the scores of `items.values`. Rows of similar length share a batch, which limits the padding."""
        scores, rows = np.zeros(len(items.values)), np.argsort(-items.lengths)[: np.count_nonzero(items.lengths)]
        lengths, start = items.lengths[rows], 0
        while start < len(rows):
            count = min(max(1, _MAX_BATCH_PAIRS // lengths[start]), np.sum(4 * lengths[start:] >= lengths[start]))
            batch_rows, start = rows[start : start + count], start + count
            batch_items = RaggedTensor.from_ragged(items.take(batch_rows), self.model.device).to_padded().int()
            batch_users = CachedHistories.from_histories(users.take(batch_rows), self.model.device)
            batch_scores = self._score_items(batch_users, batch_items)[batch_items >= 0]
            scores[items.locate(batch_rows).values] = batch_scores.numpy(force=True)
        return scores

    @torch.no_grad()
    def _score_items(self, users: CachedHistories, items: Tensor) -> Tensor:
        return self.model.score_pairs(self.model.filter_histories(users), items)

    def _build_shortlists(self, users: CachedHistories, depth: int, n: int, constraints: Constraints) -> list[Tensor]:
        filtered = self.model.filter_histories(users)
        history = build_history_matrix(filtered.keep_positive(), len(self.catalog), 0.5)
        operands = history, self._neighbors, self._eligibility_scaling
        neighbors, _ = _search_product(*operands, filtered.seen, depth, constraints)
        trending, _ = self._trend_ranking.search(filtered.seen, n, constraints)
        return [neighbors, trending.where(filtered.items.lengths[:, None] > 0, -1)]

    @cached_property
    def _trend_ranking(self) -> FixedRanking:
        popularity = self.catalog.get_popularity(HALF_LIVES.index(1))
        return FixedRanking(popularity, self._eligible, self._labels, self.model.device)


class HybridRetriever(PairScoringRetriever, EmbeddingRetriever):
    """For a pair-scoring model that also has vectors, which extend the shortlist and define item similarity."""

    model: Any

    def _build_shortlists(self, users: CachedHistories, depth: int, n: int, constraints: Constraints) -> list[Tensor]:
        nearest = EmbeddingRetriever.retrieve(self, users, depth, constraints).items
        return [*super()._build_shortlists(users, depth, n, constraints), nearest]


def create_retriever(model: Model, labels: ItemLabels) -> ModelRetriever:
    if isinstance(model, PairScoringModel) and model.candidate_count:
        return (
            HybridRetriever(model, labels) if isinstance(model, EmbeddingModel) else PairScoringRetriever(model, labels)
        )
    if isinstance(model, SparseModel):
        return SparseRetriever(model, labels)
    if isinstance(model, Trending):
        return TrendingRetriever(model, labels)
    assert isinstance(model, EmbeddingModel)
    return EmbeddingRetriever(model, labels)


class TimedRetriever:
    """Wraps a `Retriever`, and accumulates in `seconds` the time that it spends retrieving and scoring on `device`."""

    def __init__(self, retriever: Retriever, device: torch.device) -> None:
        self._retriever, self._device, self.seconds = retriever, device, 0.0
        self.find_reasons = retriever.find_reasons

    def retrieve(self, users: CachedHistories, n: int, constraints: Constraints = UNCONSTRAINED) -> Retrieval:
        items, scores, score_items = self._time_call(self._retriever.retrieve, users, n, constraints)
        return Retrieval(items, scores, partial(self._time_call, score_items))

    def _time_call(self, function: Any, *arguments: Any) -> Any:
        start_time, result = self._read_clock(), function(*arguments)
        self.seconds += self._read_clock() - start_time
        return result

    def _read_clock(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()


def _compute_user_vectors(users: CachedHistories, model: EmbeddingModel) -> tuple[Tensor, Tensor]:
    return model.compute_user_vectors(model.filter_histories(users))


def _search_product(
    left: SparseMatrix, right: SparseMatrix, columns: Scaling, excluded: RaggedTensor, n: int, constraints: Constraints
) -> TopK:
    rows = Scaling.from_norms(torch.ones_like(excluded.lengths))
    return search_sparse_product(left, right, rows, columns, excluded, n, constraints=constraints)
