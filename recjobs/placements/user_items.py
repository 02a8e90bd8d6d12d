"""The distinct items of a batch of users, and when each user first and last interacted with them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.sparse import csr_array

from recjobs.data.catalog import Catalog
from recjobs.data.histories import Histories
from recjobs.data.history_tensors import HistoryTensors
from recjobs.kernels.ragged import Ragged
from recjobs.runtime.worker import CPU

PERIOD_ENDS = (1, 2, 4, 8, 16)  # ages in holdout windows. One more period holds all that is older.


@dataclass(frozen=True)
class UserItems:
    seen: Ragged
    """All items without a negative event. `history.max_events` truncates only the other fields."""
    positives: Ragged
    first_ages: np.ndarray
    """In holdout windows, aligned with `positives.values`, as is `last_ages`."""
    last_ages: np.ndarray

    @classmethod
    def from_histories(cls, users: Histories, catalog: Catalog) -> Self:
        negatives = Ragged.empty(len(users)).union(users.items.where(users.weights < 0))
        seen = users.seen.where(~negatives.contains(users.seen.row_indices, users.seen.values))
        in_catalog = torch.ones(len(catalog), dtype=torch.bool)
        events = HistoryTensors.from_histories(users, CPU).keep_items(in_catalog).keep_positive()
        items, ages = events.items.to_ragged(), compute_ages(events.times.numpy(), catalog)
        keys, first, inverse = np.unique(items.row_indices << 32 | items.values, return_index=True, return_inverse=True)
        last_ages = np.full(len(keys), np.inf)
        np.minimum.at(last_ages, inverse, ages)
        positives = Ragged.from_lengths(np.bincount(keys >> 32, minlength=len(users)), keys.astype(np.int32))
        return cls(seen, positives, ages[first], last_ages)

    def count_by_period(self, rows: np.ndarray, row_count: int) -> csr_array:
        """Return [row_count, periods]: the number of first interactions. `rows` gives the user or the item of each."""
        entries = np.ones(len(rows), np.float32), (rows, np.searchsorted(PERIOD_ENDS, self.first_ages, "right"))
        return csr_array(entries, (row_count, len(PERIOD_ENDS) + 1))


def compute_ages(times_us: np.ndarray, catalog: Catalog) -> np.ndarray:
    return ((catalog.now_us - times_us) / (1e6 * catalog.window_seconds)).clip(min=0)
