"""Compares items by their content, which is the only signal for an item with no events."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from recjobs.data.catalog import Catalog
from recjobs.kernels import sort_keys
from recjobs.kernels.constraints import UNCONSTRAINED, Constraints
from recjobs.kernels.pair_scores import compute_sparse_dots
from recjobs.kernels.ragged import Ragged
from recjobs.kernels.ragged_tensor import RaggedTensor, gather, select_rows
from recjobs.kernels.sparse_matrix import SparseMatrix
from recjobs.kernels.sparse_multiply import multiply_sparse
from recjobs.kernels.sparse_top_k import Scaling, search_sparse_product
from recjobs.models.item_knn import build_history_matrix
from recjobs.retrieve.cached_histories import CachedHistories
from recjobs.retrieve.candidates import TopK

MAX_HISTORY_EVENTS = 200  # the newest events of a user that profiles and ranker features read
MAX_ITEMS_PER_TOKEN = 2000  # in an index, which keeps those with the highest indices
MAX_SIMILARITY_WORK = 10**8  # new items times items per token; a lower count of new items allows longer rows
_MAX_REASON_ENTRIES = 2**23  # recommended items times history items, in one chunk


class ContentIndex:
    """A user's profile is the mean content vector of the positive items. Each part is built when it is first used."""

    def __init__(self, catalog: Catalog, device: torch.device) -> None:
        self.catalog, self._content, self._device = catalog, catalog.content, device
        self.catalog_mask = torch.ones(len(catalog), dtype=torch.bool, device=device)
        """True for every item: unlike a model's view of the history, a profile includes new items."""

    def select_positives(self, users: CachedHistories) -> CachedHistories:
        return users.keep_items(self.catalog_mask).keep_positive().keep_newest(MAX_HISTORY_EVENTS)

    def compare_attributes(self, users: CachedHistories, items: Tensor) -> Tensor:
        """Like `compare_profiles`, by the attributes alone."""
        return self._compare(users, items, self._attribute_vectors, 0.5)

    def compare_profiles(self, users: CachedHistories, items: Tensor, decay: float = 0.5) -> Tensor:
        """Return the mean cosine of `items` with their user's items. The n-th newest is weighted by n ** -decay."""
        return self._compare(users, items, self._vectors, decay)

    def search_new_items(self, users: CachedHistories, n: int, constraints: Constraints) -> Tensor:
        """Return the `n` eligible new items that are most similar to each user's profile."""
        profiles = self.select_positives(users).compute_cached(_build_profiles, self._vectors, 0.5)
        return self._search(profiles, self._new_item_index, users.seen, n, constraints)[0]

    def find_similar_items(self, items: np.ndarray, n: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the `n` most similar other eligible items for each of `items`, and their cosines."""
        excluded = RaggedTensor.from_ragged(Ragged.from_padded(items.astype(np.int32)[:, None]), self._device)
        queries = SparseMatrix.from_scipy(self._content.vectors[items], self._device)
        similar_items, scores = self._search(queries, self._eligible_index, excluded, n, UNCONSTRAINED)
        return similar_items.numpy(force=True), scores.numpy(force=True)

    def find_reasons(self, users: CachedHistories, items: Tensor) -> Tensor:
        """Return the most similar other item in its user's history for each of `items`, or -1."""
        history = self.select_positives(users).deduplicate().items.to_padded()
        chunks = items.split(max(1, _MAX_REASON_ENTRIES // max(1, history.numel())), 1)
        return torch.hstack([self._find_nearest_in_history(history, chunk) for chunk in chunks])

    def _compare(self, users: CachedHistories, items: Tensor, vectors: SparseMatrix, decay: float) -> Tensor:
        if not len(vectors.values):
            return torch.zeros_like(items, dtype=torch.float32)
        profiles = self.select_positives(users).compute_cached(_build_profiles, vectors, decay)
        return compute_sparse_dots(profiles, vectors, items)

    def _search(
        self, queries: SparseMatrix, index: SparseMatrix, excluded: RaggedTensor, n: int, constraints: Constraints
    ) -> TopK:
        if not len(index.values):
            return excluded.offsets.new_full((len(queries), n), -1).int(), queries.values.new_zeros(len(queries), n)
        scalings = Scaling.from_norms(torch.ones_like(excluded.lengths)), self._column_scaling
        return search_sparse_product(queries, index, *scalings, excluded, n, constraints=constraints)

    def _find_nearest_in_history(self, history: Tensor, items: Tensor) -> Tensor:
        """Each (user, item) pair becomes one row, which has the item's vector and the user's `history`."""
        reasons = items.new_full((items.numel(),), -1)
        pairs = select_rows(items.flatten() >= 0)
        targets = items.flatten()[pairs]
        others = history[torch.arange(len(reasons), device=items.device)[pairs] // items.shape[1]]
        others.masked_fill_((others == targets[:, None]) | (targets[:, None] < 0), -1)
        similarities = compute_sparse_dots(self._take_vectors(targets), self._vectors, others)
        keys = sort_keys.create_keys(similarities, others.where(similarities > 0, -1))
        reasons[pairs] = sort_keys.unpack_keys(keys.amax(1))[0]
        return reasons.view(items.shape)

    def _take_vectors(self, items: Tensor) -> SparseMatrix:
        indices, is_valid = self._vectors.columns.locate_padded(items.clamp(min=0))
        tokens = gather(self._vectors.columns.values, indices).where(is_valid, -1)
        return SparseMatrix.from_padded(tokens, gather(self._vectors.values, indices), self._vectors.column_count)

    def _build_inverted_index(self, item_mask: np.ndarray, max_length: int) -> SparseMatrix:
        """Return [tokens, items], for the eligible items in `item_mask`."""
        index = csr_array(self._content.vectors.multiply((item_mask & self.catalog.eligible)[:, None]).T)
        index.eliminate_zeros()
        index.sort_indices()
        index.data[Ragged(index.indptr, index.indices).reverse_positions >= max_length] = 0
        index.eliminate_zeros()
        return SparseMatrix.from_scipy(index, self._device)

    @cached_property
    def _vectors(self) -> SparseMatrix:
        return SparseMatrix.from_scipy(self._content.vectors, self._device)

    @cached_property
    def _attribute_vectors(self) -> SparseMatrix:
        return SparseMatrix.from_scipy(self._content.attribute_vectors, self._device)

    @cached_property
    def _new_item_index(self) -> SparseMatrix:
        return self._build_inverted_index(self.catalog.new_mask, MAX_ITEMS_PER_TOKEN)

    @cached_property
    def _eligible_index(self) -> SparseMatrix:
        max_length = max(MAX_ITEMS_PER_TOKEN, MAX_SIMILARITY_WORK // max(1, int(self.catalog.new_mask.sum())))
        return self._build_inverted_index(self._content.present_mask, max_length)

    @cached_property
    def _column_scaling(self) -> Scaling:
        return Scaling.from_norms(self.catalog_mask)


def _build_profiles(positives: CachedHistories, vectors: SparseMatrix, decay: float) -> SparseMatrix:
    history = build_history_matrix(positives, len(vectors), decay)
    totals = gather(history.columns.sum_rows(history.values), history.columns.row_indices)
    return multiply_sparse(replace(history, values=(history.values / totals).float()), vectors)
