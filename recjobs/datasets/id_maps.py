"""The `user_ids` and `item_ids` tables. They only grow, so an index keeps its meaning for every trained model."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from recjobs.datasets.indexing import assign_indices
from recjobs.errors import InputError
from recjobs.runtime import filesystem
from recjobs.runtime.concurrency import retry_on_conflict
from recjobs.storage.materialization import materialize
from recjobs.storage.output_store import ITEM_ID, OutputStore, TableSpec
from recjobs.storage.parquet_files import read_parquet, write_parquet

_USER_COLUMNS = {
    "user_id": "The user, as in the source; null once erased",
    "user_index": "The user's index, which never changes and is never reused",
}
_ITEM_COLUMNS = {**ITEM_ID, "item_index": "The item's index, which never changes and is never reused"}
ID_MAPS = {
    "user": TableSpec("user_ids", _USER_COLUMNS, user_id_columns=("user_id",), compact_appends=True),
    "item": TableSpec("item_ids", _ITEM_COLUMNS, compact_appends=True),
}


class IdMap(NamedTuple):
    rows: DataFrame
    size: int


@dataclass(frozen=True)
class IdMaps:
    """`kind` is "user" or "item"."""

    output: OutputStore
    staging_directory: str | None = None
    """For a job that publishes nothing. An extended map is written there, once, and the tables stay unchanged."""

    def read(self, kind: str) -> DataFrame:
        if self.staging_directory and filesystem.exists(path := f"{self.staging_directory}/{kind}_ids"):
            return read_parquet(self.output.spark, path)
        return self.output[ID_MAPS[kind]].read()

    def extend(self, kind: str, events: DataFrame, attributes: DataFrame | None) -> IdMap:
        """Assign indices to the ids of `events` and `attributes` that have none."""
        column = f"{kind}_id"
        ids = events.select(column) if attributes is None else events.select(column).union(attributes.select(column))
        return retry_on_conflict(partial(self._append_new_ids, kind, ids.dropna().distinct()))

    def check_id_type(self, column: str, stored: DataFrame, current: DataFrame) -> None:
        old_type, new_type = (rows.schema[column].dataType.simpleString() for rows in (stored, current))
        if old_type != new_type:
            raise InputError(f"{column} is {old_type} in {self.output.location}, and now {new_type}. Use a new output.")

    def _append_new_ids(self, kind: str, ids: DataFrame) -> IdMap:
        output, spec, column = self.output, ID_MAPS[kind], f"{kind}_id"
        head = output[spec].get_head()
        if existing := output[spec].read_snapshot() if head else None:
            self.check_id_type(column, existing, ids)
            ids = ids.join(existing, column, "left_anti")
        new_count = (ids := materialize(ids)).count()
        size = existing.agg(F.coalesce(F.max(f"{kind}_index") + 1, F.lit(0))).collect()[0][0] if existing else 0
        if new_count or not existing:
            rows = assign_indices(ids, kind, size, new_count)
            if self.staging_directory:
                write_parquet(existing.union(rows) if existing else rows, f"{self.staging_directory}/{kind}_ids")
            else:
                output.append(spec, rows, head)
        # The rows follow later commits, since a purge may delete this version while a job still reads them.
        return IdMap(self.read(kind).where(F.col(f"{kind}_index") < size + new_count), size + new_count)
