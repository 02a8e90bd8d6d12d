"""All purchases of a batch of users, which `history.max_events` does not truncate."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from recjobs.kernels.ragged import Ragged

END_OF_TIME_US = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Purchases:
    """One row per user, sorted by item index and then by time. A pair is one user's events on one item."""

    items: Ragged
    times: np.ndarray
    """Microseconds since the Unix epoch, aligned with `items.values`."""
    is_negative: np.ndarray
    """True for a full return or a dislike, which cancels the pair's earlier purchases."""

    @classmethod
    def from_arrow(cls, column: pa.ListArray) -> Self:
        lengths, events = column.value_lengths().fill_null(0).to_numpy(), column.flatten()
        items, times, is_negative = (
            events.field(name).to_numpy(zero_copy_only=False) for name in ("item_index", "time_us", "is_negative")
        )
        return cls(Ragged.from_lengths(lengths, items), times, is_negative)

    def __len__(self) -> int:
        return len(self.items)

    def select_period(self, start_us: int | None, end_us: int) -> Self:
        """Return the purchases from `start_us` and before `end_us`, without those that the period cancels."""
        events = self._where((self.times < end_us) & (True if start_us is None else self.times >= start_us))
        if not events.is_negative.any():
            return events
        indices, pairs = np.arange(len(events.times)), events.pair_events
        last_negatives = np.maximum.reduceat(np.where(events.is_negative, indices, -1), pairs.offsets[:-1])
        return events._where(indices > last_negatives[pairs.row_indices])

    @cached_property
    def pair_events(self) -> Ragged:
        """One row per pair, with the times of its events."""
        return Ragged(np.append(np.flatnonzero(self._is_pair_start), len(self.times)), self.times)

    @cached_property
    def pairs(self) -> Ragged:
        """Each user's distinct items. The values are aligned with the rows of `pair_events`."""
        return self.items.where(self._is_pair_start)

    @cached_property
    def _is_pair_start(self) -> np.ndarray:
        return np.diff(self.items.row_indices << 32 | self.items.values, prepend=-1) != 0

    def _where(self, mask: np.ndarray) -> Self:
        return type(self)(self.items.where(mask), self.times[mask], self.is_negative[mask])
