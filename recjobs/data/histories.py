"""A batch of user histories: the input of every model in training, evaluation and scoring."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from recjobs.kernels.ragged import Ragged

HISTORY_COLUMNS = ["user_index", "item_indices", "ratings", "weights", "seen_indices", "profile"]
"""The columns of the `histories` table that scoring reads. Some models also read `times`."""

RULE_COLUMNS = ["spans", "blocked", "segment", "popular_segment"]
"""Columns that are present only if their business rule, or `popular.by`, is set."""

_USER_FIELD_COLUMNS = {"seen": "seen_indices", "profile": "profile", "blocked": "blocked", "segment": "segment"}
_USER_FIELD_COLUMNS |= {"popular_segment": "popular_segment"}
_EVENT_FIELD_DEFAULTS: dict[str, Any] = {
    "times": np.int64(0),
    "ratings": np.float32("nan"),
    "weights": np.float32(1),
    "folds": np.int8(0),
    "spans": np.float32("inf"),
}


@dataclass(frozen=True)
class Histories:
    """One row per user. An event index is an index into `items.values` and into the arrays from `times` to `spans`."""

    users: np.ndarray
    items: Ragged
    """The item indices of each user's most recent events, in chronological order."""
    times: np.ndarray
    """Microseconds since the Unix epoch."""
    ratings: np.ndarray
    """NaN for an event without a rating."""
    weights: np.ndarray
    """The strength of each event's feedback: 1 by default, and below 0 for negative feedback."""
    folds: np.ndarray
    spans: np.ndarray
    """The time, in seconds, for which each event excludes its item as seen."""
    seen: Ragged
    """The sorted indices of all items that the user has interacted with."""
    profile: Ragged
    """The user's attribute tokens."""
    blocked: Ragged
    segment: Ragged
    """The sorted attribute tokens that the user's recommended items must match."""
    popular_segment: Ragged
    """The hash of the user's values of `popular.by`, if the users table has them."""

    @classmethod
    def from_arrow(cls, batch: pa.RecordBatch) -> Self:
        """A column that is absent or entirely null gets its default value."""
        items, fields = Ragged.from_arrow(batch["item_indices"]), dict[str, Any]()
        for name, default in _EVENT_FIELD_DEFAULTS.items():
            values = batch[name].flatten().to_numpy(zero_copy_only=False) if name in batch.schema.names else []
            fields[name] = np.asarray(values, default.dtype) if len(values) else np.full(len(items.values), default)
        for name, key in _USER_FIELD_COLUMNS.items():
            fields[name] = Ragged.from_arrow(batch[key]) if key in batch.schema.names else Ragged.empty(len(batch))
        return cls(batch["user_index"].to_numpy().astype(np.int64), items, **fields)

    @classmethod
    def for_anonymous_user(cls, items: Sequence[int] = ()) -> Self:
        """Create a batch of one user, with index -1, no attributes and one event for each of `items`."""
        lists = {"item_indices": items, "seen_indices": sorted(items)}
        columns = {name: pa.array([values], pa.list_(pa.int32())) for name, values in lists.items()}
        return cls.from_arrow(pa.RecordBatch.from_pydict(columns | {"user_index": [-1]}))

    def __len__(self) -> int:
        return len(self.users)

    def take(self, rows: np.ndarray) -> "Histories":
        events = self.items.locate(rows)
        user_fields = {name: getattr(self, name).take(rows) for name in _USER_FIELD_COLUMNS}
        items = Ragged(events.offsets, self.items.values[events.values])
        return Histories(self.users[rows], items, **user_fields, **self._select_event_fields(events.values))

    def split(self, batch_size: int) -> list["Histories"]:
        """Return at least one batch of consecutive users. Their events are views of these."""
        if len(self) <= batch_size:
            return [self]
        batches = []
        for start in range(0, len(self), batch_size):
            stop = min(start + batch_size, len(self))
            rows = {name: getattr(self, name).slice_rows(start, stop) for name in ("items", *_USER_FIELD_COLUMNS)}
            events = self._select_event_fields(slice(self.items.offsets[start], self.items.offsets[stop]))
            batches.append(Histories(self.users[start:stop], **rows, **events))
        return batches

    def where(self, event_mask: np.ndarray, seen_mask: np.ndarray | None = None) -> Self:
        """Return the same users, with only the events in `event_mask` and the seen items in `seen_mask`."""
        seen = self.seen if seen_mask is None else self.seen.where(seen_mask)
        return replace(self, items=self.items.where(event_mask), seen=seen, **self._select_event_fields(event_mask))

    def _select_event_fields(self, events: np.ndarray | slice) -> dict[str, Any]:
        return {name: getattr(self, name)[events] for name in _EVENT_FIELD_DEFAULTS}
