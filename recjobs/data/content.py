"""The items' content as sparse TF-IDF vectors."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array, diags_array, hstack

from recjobs.kernels.content_tokens import SKETCH_WIDTH, tokenize_sketches, tokenize_texts
from recjobs.kernels.ragged import Ragged

TEXT_COLUMN, SKETCH_COLUMN = "text", "sketch"
"""The catalog's optional columns: the joined text columns, and the bytes of `sketch_embeddings`."""

MIN_TEXT_TOKENS, MAX_TEXT_TOKENS, MAX_TOTAL_TEXT_TOKENS = 16, 128, 30_000_000  # per item, and in the catalog
TEXT_WEIGHT, SKETCH_WEIGHT = 0.4, 0.5  # relative to an attribute: a word has about six tokens


@dataclass(frozen=True)
class ItemContent:
    """Each row is an item. A token that only one item has is ignored."""

    attributes: Ragged
    texts: pa.Array | None = None
    sketches: pa.Array | None = None

    @classmethod
    def from_table(cls, items: pa.Table) -> Self:
        optional = (items[name] if name in items.column_names else None for name in (TEXT_COLUMN, SKETCH_COLUMN))
        return cls(Ragged.from_arrow(items["tokens"].combine_chunks()), *optional)

    @cached_property
    def present_mask(self) -> np.ndarray:
        """The items with any content."""
        masks = [np.asarray(column.is_valid()) for column in (self.texts, self.sketches) if column is not None]
        return np.any([self.attributes.lengths > 0, *masks], 0)

    @cached_property
    def attribute_vectors(self) -> csr_array:
        """[items, tokens]: unit vectors of the attributes alone."""
        matrix, item_counts = _build_incidence(self._attribute_indices)
        return normalize_rows(matrix @ diags_array(np.log1p(np.count_nonzero(self.attributes.lengths) / item_counts)))

    @cached_property
    def vectors(self) -> csr_array:
        """[items, tokens], of all content. A row is a unit vector, or shorter if most items share its tokens."""
        parts = [(self._attribute_indices, 1.0)]
        if self.texts is not None:
            max_tokens = np.clip(MAX_TOTAL_TEXT_TOKENS // len(self.texts), MIN_TEXT_TOKENS, MAX_TEXT_TOKENS)
            parts.append((tokenize_texts(self.texts, max_tokens), TEXT_WEIGHT))
        if self.sketches is not None:
            parts.append((tokenize_sketches(to_sketch_matrix(self.sketches)), SKETCH_WEIGHT))
        matrices, weights = [], []
        for tokens, weight in parts:
            matrix, item_counts = _build_incidence(tokens)
            matrices.append(matrix)
            weights.append(weight * np.log((1 + np.count_nonzero(self.present_mask)) / item_counts))
        return normalize_rows(hstack(matrices, "csr") @ diags_array(np.concatenate(weights)), min_norm=1)

    @property
    def _attribute_indices(self) -> Ragged:
        return Ragged(self.attributes.offsets, np.unique(self.attributes.values, return_inverse=True)[1])


def to_sketch_array(sketches: np.ndarray) -> pa.Array:
    """Convert int8 [items, `SKETCH_WIDTH`] to a binary array, in which a row of zeros is null."""
    return pa.array([row.tobytes() for row in sketches], pa.binary(), mask=~sketches.any(1))


def to_sketch_matrix(sketches: pa.Array) -> np.ndarray:
    data = b"".join(sketches.fill_null(bytes(SKETCH_WIDTH)).to_pylist())
    return np.frombuffer(data, np.int8).reshape(-1, SKETCH_WIDTH)


def normalize_rows(matrix: csr_array, min_norm: float = 1e-30) -> csr_array:
    scales = 1 / np.sqrt(matrix.multiply(matrix).sum(1)).clip(min=min_norm)
    return csr_array(diags_array(scales) @ matrix, dtype=np.float32)


def _build_incidence(tokens: Ragged) -> tuple[csr_array, np.ndarray]:
    """Return the binary matrix of the tokens that several items share, and each of those tokens' item count.

    The tokens must be small integers.
    """
    counts = np.bincount(tokens.values)
    return tokens.to_matrix(len(counts))[:, counts > 1], counts[counts > 1]
