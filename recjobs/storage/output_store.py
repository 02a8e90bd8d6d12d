"""The schema or directory that holds a job's tables."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from recjobs.errors import InputError
from recjobs.migrations.keys import FORMAT
from recjobs.runtime import filesystem
from recjobs.runtime.serverless import is_serverless
from recjobs.storage.delta_table import DELETION_VECTORS, Commit, DeltaTable, is_path, to_sql_name
from recjobs.storage.materialization import materialize

COMPACTION_INTERVAL = 50  # commits
FORMAT_PROPERTY, WORK_DIRECTORIES_PROPERTY = "recjobs.format", "recjobs.workDirectories"
# Every table is looked up by its first column, so statistics on the others would only slow the write.
_PROPERTIES = {FORMAT_PROPERTY: str(FORMAT), "delta.dataSkippingNumIndexedCols": "1"}

USER_ID = {"user_id": "The user, as in the source"}
ITEM_ID = {"item_id": "The item, as in the source"}
RANK = {"rank": "The position in the list, from 1, without gaps"}
RUN_ID = {"run_id": "The run that wrote this row; see the runs table"}


@dataclass(frozen=True)
class TableSpec:
    name: str
    columns: dict[str, str]
    """Each column, in order, with the comment that a warehouse shows."""
    keys: tuple[str, ...] = ()
    """The columns that identify a row. A refresh sorts the table by them."""
    user_id_columns: tuple[str, ...] = ()
    """Erasure deletes the rows in which any of these holds the user's id."""
    compact_appends: bool = False
    optional_columns: tuple[str, ...] = ()
    """A table has these once a run has written them, and they are null in the rows of other runs."""
    has_custom_keys: bool = False
    """Whether the settings choose the columns before `rank`. A change of them replaces the table."""
    ranks_users: bool = False
    """Whether `rank` orders users, so that erasure must close the gaps that it leaves."""

    def select_columns(self, rows: DataFrame) -> DataFrame:
        names = [name for name in self.columns if name not in self.optional_columns or name in rows.columns]
        return rows.select([F.col(name).alias(name, metadata={"comment": self.columns[name]}) for name in names])


class OutputStore:
    def __init__(self, spark: SparkSession, location: str, work_directory: str = "") -> None:
        """`work_directory` is recorded in the properties of the tables that this store creates."""
        self.spark = spark
        self._properties = _PROPERTIES | {WORK_DIRECTORIES_PROPERTY: quote(work_directory)}
        self.location = filesystem.to_absolute(location) if is_path(location) else location

    def __getitem__(self, spec: TableSpec) -> DeltaTable:
        return DeltaTable(self.spark, f"{self.location}{'/' if is_path(self.location) else '.'}{spec.name}")

    def initialize(self, specs: Iterable[TableSpec]) -> None:
        """Create the schema if it is missing. Refuse tables that recjobs did not create, or of a newer format."""
        if not is_path(self.location) and not self.spark.catalog.databaseExists(to_sql_name(self.location)):
            self.spark.sql(f"CREATE SCHEMA IF NOT EXISTS {to_sql_name(self.location)}")
        for table in map(self.__getitem__, specs):
            if not table.exists() and not table.has_other_files():
                continue
            if not (stored_format := table.exists() and table.get_properties().get(FORMAT_PROPERTY)):
                raise InputError(f"{table.location} was not created by recjobs. Choose another output.")
            require_supported_format(int(stored_format), table.location)

    @cached_property
    def default_work_directory(self) -> str | None:
        """None for a schema that does not exist or has no storage location, as in Unity Catalog."""
        if is_path(self.location):
            return f"{self.location}/_recjobs"
        if not self.spark.catalog.databaseExists(name := to_sql_name(self.location)):
            return None
        location = {row[0]: row[1] for row in self.spark.sql(f"DESCRIBE SCHEMA {name}").collect()}.get("Location")
        return f"{location}/_recjobs" if location else None

    def resolve_work_directory(self, work_dir: str | None) -> str:
        """Return the directory for manifests, shards, models and reports, given the `work_dir` setting."""
        if directory := filesystem.to_absolute(work_dir) if work_dir else self.default_work_directory:
            filesystem.get_filesystem(directory)  # raises if Python cannot access it
            return directory
        raise InputError(f"The schema {self.location} has no storage location. Set work_dir, such as to a volume.")

    def record_properties(self, spec: TableSpec) -> None:
        """Record the format and the work directory in an existing table. Earlier directories may hold live runs."""
        if (table := self[spec]).exists():
            listings = (
                values.get(WORK_DIRECTORIES_PROPERTY, "") for values in (table.get_properties(), self._properties)
            )
            listing = ",".join(dict.fromkeys(filter(None, ",".join(listings).split(","))))
            table.set_properties({FORMAT_PROPERTY: str(FORMAT), WORK_DIRECTORIES_PROPERTY: listing})

    def write(self, spec: TableSpec, rows: DataFrame, *, append: bool = False) -> None:
        table, rows = self[spec], spec.select_columns(rows)
        replace = spec.has_custom_keys and table.exists() and table.read().dtypes != rows.dtypes
        table.write(rows, append=append, replace=replace, properties=self._properties)
        if spec.compact_appends and (table.get_history(1)[0].version + 1) % COMPACTION_INTERVAL == 0:
            table.compact()

    def append(self, spec: TableSpec, rows: DataFrame, head: Commit | None, metadata: Mapping[str, Any] = {}) -> Commit:
        """Append `rows` on the condition that `head` is still the table's head."""
        commit = self[spec].commit(spec.select_columns(rows), head, metadata, append=True, properties=self._properties)
        if spec.compact_appends and (commit.version + 1) % COMPACTION_INTERVAL == 0:
            self[spec].compact()
        return commit

    def overwrite(self, spec: TableSpec, rows: DataFrame, head: Commit | None, metadata: Mapping[str, Any]) -> Commit:
        """Replace all rows on the condition that `head` is still the table's head."""
        rows, table = spec.select_columns(rows), self[spec]
        return table.commit(rows, head, metadata, merge_schema=bool(spec.optional_columns), properties=self._properties)

    def replace_users(
        self,
        spec: TableSpec,
        users: DataFrame,
        rows: DataFrame,
        head: Commit,
        metadata: Mapping[str, Any],
        file_count: int,
    ) -> Commit:
        """Replace the rows of `users` on the condition that `head` is still the table's head.

        The users are spread over all files, so without deletion vectors the table is rewritten in key order, which a
        MERGE would not preserve. With deletion vectors, a periodic rewrite compacts the table.
        """
        table, rows = self[spec], materialize(spec.select_columns(rows))
        may_merge = (head.version + 1) % COMPACTION_INTERVAL and not is_serverless(self.spark)
        if may_merge and table.get_properties().get(DELETION_VECTORS) == "true":
            return table.merge(users, rows.coalesce(1), head, metadata)
        all_rows = (
            table.read().join(F.broadcast(users), "user_id", "left_anti").unionByName(rows, allowMissingColumns=True)
        )
        return self.overwrite(spec, sort_by_user(all_rows, file_count, *spec.keys[1:]), head, metadata)


def sort_by_user(rows: DataFrame, file_count: int, *other_keys: str) -> DataFrame:
    """Range-partition and sort by user, so that a lookup of one user reads one file."""
    partitioned = rows.repartitionByRange(file_count, "user_id") if file_count > 1 else rows.repartition(1)
    return partitioned.sortWithinPartitions("user_id", *other_keys)


def parse_work_directories(properties: Mapping[str, str]) -> list[str]:
    return [unquote(entry) for entry in properties.get(WORK_DIRECTORIES_PROPERTY, "").split(",") if entry]


def require_supported_format(stored_format: int, location: str) -> None:
    if stored_format > FORMAT:
        raise InputError(f"{location} has format {stored_format}, from a newer recjobs. Upgrade this installation.")
