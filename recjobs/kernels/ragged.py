"""Ragged arrays in Arrow's list layout."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array


@dataclass(frozen=True)
class Ragged:
    """Row `r` is `values[offsets[r]:offsets[r + 1]]`."""

    offsets: np.ndarray
    values: np.ndarray

    @classmethod
    def from_lengths(cls, lengths: np.ndarray, values: np.ndarray) -> Self:
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.cumsum(lengths, out=offsets[1:])
        return cls(offsets, values)

    @classmethod
    def from_arrow(cls, column: pa.ListArray) -> Self:
        """A null list becomes an empty row."""
        lengths = column.value_lengths().fill_null(0).to_numpy()
        return cls.from_lengths(lengths, column.flatten().to_numpy(zero_copy_only=False, writable=True))

    @classmethod
    def from_padded(cls, indices: np.ndarray) -> Self:
        """Convert a matrix of indices that is padded with -1."""
        return cls.from_lengths((indices >= 0).sum(1), indices[indices >= 0])

    @classmethod
    def empty(cls, row_count: int) -> Self:
        return cls(np.zeros(row_count + 1, np.int64), np.zeros(0, np.int32))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def row_indices(self) -> np.ndarray:
        """The row index of each value."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def positions(self) -> np.ndarray:
        """The zero-based index of each value within its row."""
        return np.arange(len(self.values)) - np.repeat(self.offsets[:-1], self.lengths)

    @property
    def reverse_positions(self) -> np.ndarray:
        """The zero-based index of each value, counted from the end of its row."""
        return np.repeat(self.offsets[1:] - 1, self.lengths) - np.arange(len(self.values))

    def sum_rows(self, values: np.ndarray) -> np.ndarray:
        """Return the per-row sums of `values`, which is aligned with `self.values`."""
        return np.bincount(self.row_indices, values, len(self))

    def locate(self, rows: np.ndarray) -> "Ragged":
        """Return `rows`, with each value replaced by its index in `self.values`."""
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        shift = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
        return Ragged.from_lengths(lengths, shift + np.arange(len(shift)))

    def take(self, rows: np.ndarray) -> "Ragged":
        indices = self.locate(rows)
        return Ragged(indices.offsets, self.values[indices.values])

    def slice_rows(self, start: int, stop: int) -> "Ragged":
        offsets = self.offsets[start : stop + 1]
        return Ragged(offsets - offsets[0], self.values[offsets[0] : offsets[-1]])

    def where(self, mask: np.ndarray) -> "Ragged":
        """Return the same rows, with only the values where `mask` is true."""
        cumulative_counts = np.concatenate([[0], np.cumsum(mask)])
        return Ragged(cumulative_counts[self.offsets], self.values[mask])

    def locate_top(self, scores: np.ndarray, k: int) -> "Ragged":
        """Return the indices in `values` of each row's top `k` `scores`, which are at least 0. Ties keep order."""
        descending_bits = ~scores.astype(np.float32).view(np.uint32)
        order = np.argsort(self.row_indices << 32 | descending_bits, kind="stable")
        return Ragged(self.offsets, order).where(self.positions < k)

    def to_padded(self, width: int) -> np.ndarray:
        """Return [rows, width], padded with -1. No row may be longer."""
        padded = np.full((len(self), width), -1, self.values.dtype)
        padded[self.row_indices, self.positions] = self.values
        return padded

    def to_matrix(self, column_count: int, weights: np.ndarray | None = None) -> csr_array:
        """Return float32 [rows, column_count], with `weights` or 1 at each index. Indices out of range are dropped."""
        weights = np.ones(len(self.values), np.float32) if weights is None else weights.astype(np.float32)
        kept = self if (mask := self.values < column_count).all() else self.where(mask)
        return csr_array(
            (weights[mask], kept.values, kept.offsets.astype(np.int32)), (len(self), column_count), copy=True
        )

    def union(self, other: "Ragged") -> "Ragged":
        """Return the sorted row-wise union of two arrays of indices. The rows of `self` must be sorted and distinct."""
        if not len(other.values):
            return self
        keys = np.union1d(self.row_indices << 32 | self.values, other.row_indices << 32 | other.values)
        return Ragged.from_lengths(np.bincount(keys >> 32, minlength=len(self)), keys.astype(np.int32))

    def find(self, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the index in `self.values` of each (row, value) pair, or -1. Each row must hold sorted indices."""
        keys = np.append(self.row_indices << 32 | self.values, np.iinfo(np.int64).max)
        query_keys = (rows.astype(np.int64) << 32) + values
        indices = np.searchsorted(keys, query_keys)
        return np.where(keys[indices] == query_keys, indices, -1)

    def contains(self, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        return self.find(rows, values) >= 0
