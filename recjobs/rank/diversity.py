"""`rules.diversity`: maximal marginal relevance (Carbonell and Goldstein 1998), on ranks so that it suits any model."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numba import njit
from scipy.sparse import csr_array
from torch.nn import functional as F

from recjobs.data.catalog import Catalog
from recjobs.data.content import ItemContent, normalize_rows, to_sketch_array
from recjobs.kernels.content_tokens import sketch_embeddings
from recjobs.kernels.ragged import Ragged
from recjobs.models.base import EmbeddingModel, Model

MAX_DIVERSE_RANKS, MAX_CANDIDATES = 100, 200  # the cost is their product
MIN_CONTENT_NORM = 0.25  # the mean squared norm, below which the content does not tell items apart


@dataclass(frozen=True)
class Diversifier:
    """Each rank goes to the item with the least (1 - w) log100(its rank) + w Σ cosine², over the items above it."""

    vectors: csr_array
    weight: float

    @classmethod
    def create(cls, catalog: Catalog, models: list[Model], is_blend: bool) -> Self | None:
        """Compare items by content or, without any, by their neighbors or a model's vectors."""
        if not (weight := catalog.rules.diversity):
            return None
        vectors = catalog.content.vectors
        if np.square(vectors.data).sum() > MIN_CONTENT_NORM * np.count_nonzero(catalog.present_mask):
            return cls(vectors, weight)
        if not is_blend and not models[0].has_item_similarity:
            return None
        if catalog.item_neighbors is not None:
            return cls(normalize_rows(catalog.item_neighbors), weight)
        model = next(model for model in models if isinstance(model, EmbeddingModel))
        with torch.no_grad():
            embeddings = F.pad(model.compute_similarity_vectors(), (0, 0, 0, len(catalog) - len(model.catalog)))
        sketches = to_sketch_array(sketch_embeddings(embeddings.numpy(force=True)))
        return cls(ItemContent(Ragged.empty(len(catalog)), sketches=sketches).vectors, weight)

    def reorder(self, items: np.ndarray, order: np.ndarray, n: int) -> np.ndarray:
        """`order` lists the columns of `items`, best first and padding last. Return it with `n` diverse ones first."""
        order, matrix = np.array(order, np.int64, order="C"), self.vectors
        arrays = matrix.indptr.astype(np.int64, copy=False), matrix.indices, matrix.data
        _reorder_rows(np.ascontiguousarray(items), order, arrays, matrix.shape[1], self.weight, n)
        return order


@njit(cache=True, nogil=True)
def _reorder_rows(items: np.ndarray, order: np.ndarray, matrix: tuple, token_count: int, weight: float, n: int) -> None:
    (offsets, tokens, values), selected_vector = matrix, np.zeros(token_count, np.float32)
    for row in range(len(items)):
        columns = order[row, : min((items[row] >= 0).sum(), MAX_CANDIDATES)].copy()
        costs = (1 - weight) * np.log10(np.arange(1, len(columns) + 1)) / 2
        count = min(n, len(columns), MAX_DIVERSE_RANKS)
        for rank in range(count):
            best = costs.argmin()
            order[row, rank], costs[best], item = columns[best], np.inf, items[row, columns[best]]
            selected_vector[tokens[offsets[item] : offsets[item + 1]]] = values[offsets[item] : offsets[item + 1]]
            for index in range(len(columns)):
                other, cosine = items[row, columns[index]], 0.0
                for i in range(offsets[other], offsets[other + 1]):
                    cosine += values[i] * selected_vector[tokens[i]]
                costs[index] += weight * cosine**2
            selected_vector[tokens[offsets[item] : offsets[item + 1]]] = 0
        order[row, count : len(columns)] = columns[costs < np.inf]
