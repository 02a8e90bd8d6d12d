"""Recent co-visitation: the items that the users of a history's items have lately tried for the first time.

It is RP3beta's random walk, whose last step takes only those interactions. So it follows a launch or a promotion within
the group of users that it concerns, which one trend for all users cannot.
"""

from collections.abc import Iterable
from typing import ClassVar

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from scipy.sparse import csr_array, vstack

from recjobs.data.history_tensors import HistoryTensors
from recjobs.kernels.ragged import Ragged
from recjobs.kernels.ragged_tensor import RaggedTensor
from recjobs.kernels.sparse_matrix import SparseMatrix
from recjobs.kernels.sparse_top_k import Scaling, search_sparse_product
from recjobs.models.item_matrix import ItemMatrixModel
from recjobs.options import Options, SearchSpace

WALK_EXPONENT, POPULARITY_EXPONENT = 0.7, 0.3  # RP3beta's alpha and beta
MAX_HALF_LIVES = 6  # an older first interaction is ignored
MAX_TARGETS_PER_USER = 100
MAX_PAIRS, MAX_TERMS = 10_000_000, 1_000_000_000  # in the shards that are read, which are a uniform sample of the users
MAX_ENTRIES = 20_000_000  # of the matrix


class CovisitationOptions(Options):
    search_space: ClassVar[SearchSpace] = {"half_life": (0.05, 4.0), "neighbors": (20, 500)}

    half_life: PositiveFloat = 0.25
    """The age, in holdout windows, at which the weight of a first interaction is halved."""
    neighbors: int = Field(200, ge=1, le=5000)
    """Neighbors kept per item."""


class Covisitation(ItemMatrixModel):
    Options = CovisitationOptions
    options: CovisitationOptions
    history_decay = 0.5

    def fit_shards(self, shards: Iterable[HistoryTensors]) -> None:
        blocks, pair_count, term_count = [], 0, 0
        for shard in shards:
            blocks.append(block := self._select_pairs(shard))
            pair_count += block[0].nnz
            term_count += int(np.diff(block[0].indptr).astype(np.int64) @ np.diff(block[1].indptr))
            if pair_count >= MAX_PAIRS or term_count >= MAX_TERMS:
                break
        sources, targets = (vstack(matrices, "csr") for matrices in zip(*blocks, strict=True))
        items, cpu = np.flatnonzero(sources.sum(0)), torch.device("cpu")
        norms = (1 + self.catalog.counts[items]) ** WALK_EXPONENT, (1 + targets.sum(0)) ** POPULARITY_EXPONENT
        left, right = (SparseMatrix.from_scipy(matrix, cpu) for matrix in (sources.T.tocsr()[items], targets))
        row_scaling, column_scaling = (Scaling.from_norms(torch.from_numpy(values)) for values in norms)
        excluded = RaggedTensor.from_ragged(Ragged.from_padded(items[:, None]), cpu)
        count = min(self.options.neighbors, max(1, MAX_ENTRIES // max(1, len(items))))
        neighbors, scores = search_sparse_product(left, right, row_scaling, column_scaling, excluded, count)
        rows, columns = (neighbors >= 0).numpy().nonzero()
        entries = items[rows], neighbors.numpy()[rows, columns]
        self.set_matrix(csr_array((scores.numpy()[rows, columns], entries), (len(self.catalog),) * 2))

    def _select_pairs(self, users: HistoryTensors) -> tuple[csr_array, csr_array]:
        """Return two matrices of the users with a recent first interaction: all their items, and those recent ones."""
        events = users.items.to_ragged()
        is_first = np.zeros(len(events.values), bool)
        is_first[np.unique(events.row_indices << 32 | events.values, return_index=True)[1]] = True
        times, weights = (
            values[: len(is_first)].numpy(force=True)[is_first] for values in (users.times, users.weights)
        )
        pairs, half_lives = events.where(is_first), self.catalog.compute_ages(times) / self.options.half_life
        is_target = (half_lives < MAX_HALF_LIVES) & (pairs.reverse_positions < MAX_TARGETS_PER_USER)
        targets = pairs.where(is_target).to_matrix(len(self.catalog), (weights * 0.5**half_lives)[is_target])
        sources = pairs.to_matrix(len(self.catalog), pairs.lengths[pairs.row_indices] ** -WALK_EXPONENT)
        rows = np.flatnonzero(np.diff(targets.indptr))
        return sources[rows], targets[rows]
