"""The baskets of a prepared dataset."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from recjobs.data import committed_files
from recjobs.data.dataset import Dataset
from recjobs.kernels.ragged import Ragged

BASKET_DIRECTORY = "baskets"


@dataclass(frozen=True)
class Baskets:
    items: Ragged
    """The sorted, distinct item indices of each basket."""
    times: np.ndarray
    """Microseconds since the Unix epoch."""
    users: np.ndarray
    """-1 for an anonymous basket."""
    folds: np.ndarray

    @classmethod
    def read(cls, dataset: Dataset) -> Self:
        """The order does not depend on the files' partitioning."""
        table = committed_files.read_table(committed_files.list_urls(f"{dataset.directory}/{BASKET_DIRECTORY}"))
        table = table.sort_by([(name, "ascending") for name in ("time", "user_index", "content_hash", "fold")])
        columns = (table[name].to_numpy() for name in ("time", "user_index", "fold"))
        return cls(Ragged.from_arrow(table["item_indices"].combine_chunks()), *columns)

    def __len__(self) -> int:
        return len(self.times)

    def where(self, mask: np.ndarray) -> Self:
        rows = np.flatnonzero(mask)
        return type(self)(self.items.take(rows), self.times[rows], self.users[rows], self.folds[rows])

    def keep_items(self, item_mask: np.ndarray) -> Self:
        """Drop the items where `item_mask` is false, and those whose index is beyond its length."""
        mask = np.append(item_mask, False)[self.items.values.clip(max=len(item_mask))]
        return type(self)(self.items.where(mask), self.times, self.users, self.folds)
