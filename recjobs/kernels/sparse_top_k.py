"""Row-wise top-k of a sparse matrix product. On a CPU, only one row of the product is in memory at a time."""

from typing import NamedTuple

import numpy as np
import torch
from numba import njit
from torch import Tensor

from recjobs.kernels import sort_keys
from recjobs.kernels.constraints import (
    UNCONSTRAINED,
    Constraints,
    find_evicted_index,
    is_match,
    merge_keys,
    replace_capped_key,
)
from recjobs.kernels.ragged_tensor import RaggedTensor
from recjobs.kernels.shapes import is_padded
from recjobs.kernels.sparse_matrix import SparseMatrix
from recjobs.kernels.sparse_top_k_tensor import search_blocks


class Scaling(NamedTuple):
    """Scale factors of the rows or of the columns of a product. An infinite norm excludes a column.

    Entry (r, c) is multiplied by `max(boosts[r], boosts[c]) / (norms[r] * norms[c] + shrinkage)`.
    """

    norms: Tensor  # float64, as is `boosts`
    boosts: Tensor

    @classmethod
    def from_norms(cls, norms: Tensor) -> "Scaling":
        return cls(norms.double(), torch.ones_like(norms, dtype=torch.float64))


def search_sparse_product(
    left: SparseMatrix,
    right: SparseMatrix,
    rows: Scaling,
    columns: Scaling,
    excluded: RaggedTensor,
    k: int,
    shrinkage: float = 0,
    constraints: Constraints = UNCONSTRAINED,
) -> tuple[Tensor, Tensor]:
    """Like `TopKIndex.search`, for the positive entries of `left @ right`. Row `r` omits the columns `excluded[r]`."""
    if is_padded(left.device):
        return search_blocks(left, right, rows, columns, excluded, k, shrinkage, constraints)
    top_keys, capped_keys = (np.full((len(left), n), sort_keys.EMPTY_KEY) for n in (k, constraints.capped_count))
    scalings = [tuple(factors.contiguous().numpy() for factors in scaling) for scaling in (rows, columns)]
    operands = left.get_arrays(), right.get_arrays(), *scalings, float(shrinkage)
    excluded_arrays = excluded.offsets.numpy(), excluded.values.int().contiguous().numpy()
    _fill_top_keys(*operands, excluded_arrays, constraints, top_keys, capped_keys)
    return merge_keys(torch.from_numpy(top_keys), torch.from_numpy(capped_keys))


@njit(cache=True, nogil=True, error_model="numpy")
def _fill_top_keys(
    left: tuple,
    right: tuple,
    rows: tuple,
    columns: tuple,
    shrinkage: float,
    excluded: tuple,
    constraints: Constraints,
    output: np.ndarray,
    capped_keys: np.ndarray,
) -> None:
    (left_offsets, left_columns, left_values), (right_offsets, right_columns, right_values) = left, right
    (row_norms, row_boosts), (column_norms, column_boosts) = rows, columns
    column_count, k = len(column_norms), output.shape[1]
    max_term_count = 0
    for row in range(len(output)):
        term_count = 0
        for right_row in left_columns[left_offsets[row] : left_offsets[row + 1]]:
            term_count += right_offsets[right_row + 1] - right_offsets[right_row]
        max_term_count = max(max_term_count, term_count)
    # Terms that cancel list their column again, so `nonzero` can be longer than a row.
    sums, nonzero, keys = np.zeros(column_count), np.empty(max_term_count + 1, np.uint32), np.empty(3 * k, np.int64)
    groups, caps, key_groups = constraints.labels.groups, constraints.caps, np.full(capped_keys.shape, -1, np.int32)
    # For each group, the last row in which it rejected an item, and the key that an item then had to exceed.
    group_rows, group_thresholds = np.full(len(caps), -1), np.empty(len(caps), np.int64)
    for row in range(len(output)):
        nonzero_count = count = 0
        for i in range(left_offsets[row], left_offsets[row + 1]):
            weight, right_row = np.float64(left_values[i]), left_columns[i]
            for j in range(np.uint64(right_offsets[right_row]), np.uint64(right_offsets[right_row + 1])):
                nonzero[nonzero_count] = right_columns[j]
                nonzero_count += sums[right_columns[j]] == 0
                sums[right_columns[j]] += weight * right_values[j] + 1e-300  # a term of 0 lists its column once
        for column in excluded[1][excluded[0][row] : excluded[0][row + 1]]:
            if 0 <= column < column_count:
                sums[column] = 0
        if len(constraints.tokens):
            match_count = 0
            for i in range(nonzero_count):
                column = nonzero[i]
                matches = is_match(constraints, row, column)
                nonzero[match_count], sums[column] = column, sums[column] if matches else 0
                match_count += matches
            nonzero_count = match_count
        threshold = sort_keys.EMPTY_KEY  # a key must exceed this to be in the top k
        for column in nonzero[:nonzero_count]:
            boost = max(row_boosts[row], column_boosts[column])
            scale = boost / (row_norms[row] * column_norms[column] + shrinkage)
            score, sums[column] = np.float32(sums[column] * scale), 0
            keys[count] = key = sort_keys.pack_keys(np.int64(np.float32(score).view(np.int32)), np.int64(column))
            if capped_keys.shape[1] and key > capped_keys[row, 0] and score > 0:
                group = groups[column]
                if group_rows[group] != row or key > group_thresholds[group]:
                    index = find_evicted_index(key_groups, row, group, caps[group])
                    if key > capped_keys[row, index]:
                        replace_capped_key(capped_keys, key_groups, row, index, key, group)
                    else:
                        group_rows[group], group_thresholds[group] = row, capped_keys[row, index]
            count += int(score > 0) & int(key > threshold)
            if count == len(keys):
                keys[:k] = np.partition(keys, count - k)[count - k :]
                count, threshold = k, keys[:k].min()
        output[row, : min(k, count)] = np.partition(keys[:count], count - k)[count - k :] if count > k else keys[:count]
