"""Readers for a prepared dataset's files. Each view is restricted to a `last_fold`, so held-out events cannot leak."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import torch
from pydantic import BaseModel
from scipy.sparse import csr_array

from recjobs.data import committed_files, petastorm_reader
from recjobs.data.catalog import (
    BOOST_VALUES,
    HALF_LIVES,
    ITEM_STATISTICS,
    Catalog,
    ItemRules,
    ItemUsers,
    compute_relative_factors,
)
from recjobs.data.content import TEXT_COLUMN, ItemContent
from recjobs.data.histories import HISTORY_COLUMNS, Histories
from recjobs.data.history_tensors import HistoryTensors
from recjobs.data.purchases import Purchases
from recjobs.errors import RecjobsError
from recjobs.kernels.ragged import Ragged
from recjobs.runtime import resources

TREND_SCALE = 2**30
"""The fixed-point scale of stored trend counts. Integer sums do not depend on row order."""

_CPU = torch.device("cpu")

SHARD_COLUMNS = [*HISTORY_COLUMNS, "times", "folds", "validation_items", "test_items"]


class Fold(IntEnum):
    """The partition that an event belongs to. A `last_fold` is inclusive, so `TEST` selects all events."""

    TRAIN = 0
    VALIDATION = 1
    TEST = 2


class Split(BaseModel, frozen=True):
    kind: Literal["time", "leave_one_out", "random"]
    ends_us: tuple[int, int, int]
    """Each fold's reference time, in microseconds since the Unix epoch. In a time split, the next fold starts there."""
    window_us: int
    """The duration of a holdout window, which is the dataset's unit of time."""

    def get_end_us(self, fold: Fold) -> int:
        """Like `ends_us`, for a model that splits by time whatever the `kind`."""
        return self.ends_us[fold] - (Fold.TEST - fold) * self.window_us * (self.kind != "time")


class CatalogSnapshot(BaseModel, frozen=True):
    """A version of a run's catalog that is newer than its models: added items, updated counts and current rules."""

    path: str
    """Relative to `Dataset.directory`."""
    now_us: int
    item_count: int = 0
    """0 in format 1."""


@dataclass(frozen=True)
class Shard:
    """A subset of users with their full histories, including held-out events. Models use only `get_histories`."""

    _histories: Histories
    _first_seen_items: dict[Fold, Ragged]

    @classmethod
    def from_arrow(cls, batch: pa.RecordBatch) -> Self:
        first_seen_items = {fold: Ragged.from_arrow(batch[f"{fold.name.lower()}_items"]) for fold in list(Fold)[1:]}
        return cls(Histories.from_arrow(batch), first_seen_items)

    def get_histories(self, last_fold: Fold) -> Histories:
        seen = self._histories.seen
        is_held_out = np.zeros(len(seen.values), bool)
        for fold, items in self._first_seen_items.items():
            if fold > last_fold:
                is_held_out |= items.contains(seen.row_indices, seen.values)
        return self._histories.where(self._histories.folds <= last_fold, ~is_held_out)

    def build_eval_queries(
        self, fold: Fold, max_users: int | None = None, catalog: Catalog | None = None
    ) -> tuple[Histories, Ragged]:
        """Return `(histories, targets)` of the users with an event before `fold` and an unseen positive item in it.

        Rows of `targets` are sorted item indices. The rules of `catalog`, as of the previous fold, expire seen items.
        With `max_users`, the users are a sample in random order, so every prefix is a uniform sample too.
        """
        histories, targets = self.get_histories(Fold(fold - 1)), self._first_seen_items[fold]
        if catalog and catalog.rules.spans is not None:
            seen = HistoryTensors.from_histories(histories, _CPU).expire_seen(histories.spans, catalog).seen
            histories = replace(histories, seen=seen.to_ragged())
            items = self._histories.items.where(self._histories.folds == fold)
            targets = targets.union(items.where(~histories.seen.contains(items.row_indices, items.values)))
        targets = targets.where(self.get_gains(fold, self._histories.users, targets) > 0)
        rows = self._sample_rows((histories.items.lengths > 0) & (targets.lengths > 0), max_users)
        return histories.take(rows), targets.take(rows)

    def get_gains(self, fold: Fold, users: np.ndarray, items: Ragged) -> np.ndarray:
        """Return each (user, item) pair's weight in `fold`: 0 if not positive, and 1 if its events were truncated."""
        if (self._histories.weights == 1).all():
            return np.ones(len(items.values))
        events = self._histories.where(self._histories.folds == fold)
        positives = HistoryTensors.from_histories(events, _CPU).keep_positive().deduplicate()
        query_keys, pairs = users[items.row_indices] << 32 | items.values, (positives.items.to_ragged(), events.items)
        keys = [events.users[rows.row_indices] << 32 | rows.values for rows in pairs]
        unique_keys, first_indices = np.unique(np.concatenate([*keys, query_keys]), return_index=True)
        weights = np.concatenate([positives.weights.numpy(), np.zeros(len(keys[1])), np.ones(len(query_keys))])
        return weights[first_indices[np.searchsorted(unique_keys, query_keys)]]

    def build_rating_queries(self, fold: Fold, max_users: int | None = None) -> tuple[Histories, Ragged, np.ndarray]:
        """Return `(histories, items, ratings)` of the users who rate items in `fold`. `histories` end before `fold`."""
        rated = self._histories.where((self._histories.folds == fold) & ~np.isnan(self._histories.ratings))
        rows = self._sample_rows(rated.items.lengths > 0, max_users)
        rated = rated.take(rows)
        return self.get_histories(Fold(fold - 1)).take(rows), rated.items, rated.ratings

    def _sample_rows(self, mask: np.ndarray, max_users: int | None) -> np.ndarray:
        """Return the rows in `mask`, or the `max_users` of them with the lowest SplitMix64 hash of the user index.

        Index order would favor old users, and `hash_index` order the users that `item_users` retains.
        """
        rows = np.flatnonzero(mask)
        if max_users is None:
            return rows
        hashes = self._histories.users[rows].astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
            hashes = (hashes ^ hashes >> np.uint64(shift)) * np.uint64(multiplier)
        return rows[np.argsort(hashes)[:max_users]]


def hash_index(index: Any) -> Any:
    """Return the 32-bit multiplicative hash of `index`, which is an int64 array, tensor or Spark column."""
    return index * 2_654_435_761 % 2**32


class Dataset(BaseModel, frozen=True):
    directory: str
    shards: list[int]
    user_count: int
    item_count: int
    """With `user_count`, the sizes of the id maps."""
    split: Split
    rating_levels: list[float] = []
    users_per_item: int | None = None
    """The maximum row length of `item_users`; None if the neighbor sets were not built."""
    reader: str = "arrow"
    has_seen_durations: bool = False
    """Whether the shards have a `spans` column."""
    ranks_by_value: bool = False
    """Whether the `objective` is value."""
    new_item_share: float = 0
    diversity: float = 0
    """Like `new_item_share`, the rule of that name."""

    @property
    def training_directory(self) -> str:
        """The directory of checkpoints and other files that only training needs."""
        return f"{self.directory}/training"

    def get_model_path(self, name: str, last_fold: Fold, extension: str) -> str:
        return f"{self.directory}/models/{name}-upto-{last_fold.name.lower()}.{extension}"

    def select_partition(self, partition_index: int, partition_count: int) -> Self:
        """Return the dataset with only one worker's shards, which may be none."""
        return self.model_copy(update={"shards": self.shards[partition_index::partition_count]})

    def read_shard(self, shard_index: int) -> Shard:
        """Read one shard, which is the largest part of the event log that is ever in memory."""
        read_table = petastorm_reader.read_shard_table if self.reader == "petastorm" else committed_files.read_table
        columns = SHARD_COLUMNS + ["spans"] * self.has_seen_durations
        urls = committed_files.list_urls(f"{self.directory}/shards", f"shard={shard_index}")
        table = read_table(urls, columns).sort_by("user_index").combine_chunks()
        self._check_row_count(f"shards/shard={shard_index}", table, len(table["user_index"].unique()))
        return Shard.from_arrow(table.to_batches()[0])

    def read_purchases(self, shard_index: int) -> Purchases:
        """The rows are those of `read_shard`."""
        urls = committed_files.list_urls(f"{self.directory}/shards", f"shard={shard_index}")
        table = committed_files.read_table(urls, ["user_index", "purchases"]).sort_by("user_index")
        return Purchases.from_arrow(table["purchases"].combine_chunks())

    def iterate_histories(self, last_fold: Fold) -> Iterator[Histories]:
        return (self.read_shard(shard_index).get_histories(last_fold) for shard_index in self.shards)

    def read_catalog(self, last_fold: Fold, neighbors: bool = False) -> Catalog:
        catalog = self._read_catalog_table("items", last_fold, self.split.ends_us[last_fold])
        return self.with_neighbors(catalog, last_fold) if neighbors else catalog

    def with_neighbors(self, catalog: Catalog, last_fold: Fold) -> Catalog:
        item_users, item_neighbors = self.read_item_users(last_fold), self._read_item_neighbors(last_fold)
        resources.release_memory()  # reading allocates several times the size of the arrays
        return replace(catalog, item_users=item_users, item_neighbors=item_neighbors)

    def read_snapshot(self, training_catalog: Catalog, snapshot: CatalogSnapshot) -> Catalog:
        """Read `snapshot`, with the known items and item neighbors of `training_catalog` padded to its size."""
        catalog = self._read_catalog_table(snapshot.path, Fold.TEST, snapshot.now_us)
        neighbors, padding = training_catalog.item_neighbors, (0, len(catalog) - len(training_catalog))
        if neighbors is not None:
            offsets = np.pad(neighbors.indptr, padding, "edge")
            neighbors = csr_array((neighbors.data, neighbors.indices, offsets), (len(catalog),) * 2)
        return replace(catalog, trained_mask=np.pad(training_catalog.known_mask, padding), item_neighbors=neighbors)

    def read_item_users(self, last_fold: Fold) -> ItemUsers:
        """Each fold is sampled separately, so the lowest hashes up to `last_fold` are a sample of the folds' union."""
        columns = self._read_item_columns("item_users")
        users, folds = Ragged.from_arrow(columns["users"]), Ragged.from_arrow(columns["folds"]).values
        mask = folds <= last_fold
        mask[mask] = users.where(mask).positions < self.users_per_item
        likes = "likes" if "likes" in columns else f"likes_{last_fold:d}"  # earlier runs have one column for all folds
        ratings, is_positive = (Ragged.from_arrow(columns[name]).values[mask] for name in ("ratings", likes))
        degrees = columns[f"degree_{last_fold:d}"].fill_null(0).to_numpy()
        return ItemUsers(users.where(mask), ratings, is_positive, degrees)

    def _read_catalog_table(self, path: str, last_fold: Fold, now_us: int) -> Catalog:
        items = self._read_table(path)
        fields = [field.with_type(pa.large_string()) if field.name == TEXT_COLUMN else field for field in items.schema]
        items = items.cast(pa.schema(fields)).sort_by("item_index")  # a row's position is its item index
        self._check_row_count(path, items, max(self.item_count, items["item_index"][-1].as_py() + 1))
        trends = [items[f"trend_{last_fold:d}_{i}"].to_numpy() for i in range(len(HALF_LIVES))]

        def convert_column(name: str) -> Any:
            column = items[name].combine_chunks()
            return Ragged.from_arrow(column) if pa.types.is_list(column.type) else column.to_numpy()

        rules = {name: convert_column(name) for name in vars(ItemRules()) if name in items.column_names}
        counts = items[f"count_{last_fold:d}"].to_numpy()
        if BOOST_VALUES in items.column_names:
            rules["boosts"] = compute_relative_factors(convert_column(BOOST_VALUES), counts)
        if self.ranks_by_value:
            rules["values"] = compute_relative_factors(items[f"value_{last_fold:d}"].to_numpy(), counts)
        return Catalog(
            ids=items["item_id"].combine_chunks(),
            eligible=items["eligible"].to_numpy(),
            counts=counts,
            trends=np.stack(trends) / TREND_SCALE,
            window_seconds=self.split.window_us / 1e6,
            now_us=now_us,
            is_time_split=self.split.kind == "time",
            statistics={name: items[f"{name}_{last_fold:d}"].to_numpy().astype(np.float64) for name in ITEM_STATISTICS},
            content=ItemContent.from_table(items),
            user_count=self.user_count,
            profile_tokens=self._read_profile_tokens(),
            rating_levels=np.array(self.rating_levels),
            rules=ItemRules(**rules, new_item_share=self.new_item_share, diversity=self.diversity),
        )

    def _read_item_neighbors(self, last_fold: Fold) -> csr_array:
        columns = self._read_item_columns(f"item_neighbors/upto={last_fold:d}")
        neighbors, scores = (Ragged.from_arrow(columns[name]) for name in ("members", "scores"))
        return csr_array((scores.values, neighbors.values, neighbors.offsets.astype(np.int32)), (self.item_count,) * 2)

    def _read_item_columns(self, path: str) -> dict[str, pa.Array]:
        """Read a table's columns, indexed by item index, with nulls for the items that it has no row for."""
        table, rows = self._read_table(path), np.full(self.item_count, -1)
        rows[table["item_index"].to_numpy()] = np.arange(len(table))
        return {name: table[name].take(pa.array(rows, mask=rows < 0)).combine_chunks() for name in table.column_names}

    def _read_profile_tokens(self) -> np.ndarray:
        if not committed_files.list_files(f"{self.directory}/profile_tokens"):
            return np.zeros(0, np.int64)
        return np.unique(self._read_table("profile_tokens")["token"].to_numpy())

    def _read_table(self, path: str) -> pa.Table:
        return committed_files.read_table(committed_files.list_urls(f"{self.directory}/{path}"))

    def _check_row_count(self, path: str, table: pa.Table, expected_count: int) -> None:
        if len(table) != expected_count:
            raise RecjobsError(
                f"{self.directory}/{path} has {len(table):,} rows, and {expected_count:,} were expected: a file is "
                "duplicated or missing. Rebuild the run with recjobs run --cold."
            )
