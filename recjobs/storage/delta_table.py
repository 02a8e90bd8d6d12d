"""One Delta table, by catalog name or by path. Only SQL and the DataFrame API are used, so Spark Connect works too."""

import json
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from pydantic import BaseModel
from pyspark.errors import AnalysisException, ParseException
from pyspark.sql import DataFrame, DataFrameWriterV2, SparkSession
from pyspark.sql import functions as F

from recjobs.errors import ConflictError, InputError, extract_root_cause, get_error_condition
from recjobs.runtime import filesystem
from recjobs.storage.delta_conf import override_delta_conf

DELETION_VECTORS = "delta.enableDeletionVectors"
_PORTABLE_PROPERTIES = {
    DELETION_VECTORS: "false",
    "delta.checkpointPolicy": "classic",
    "delta.columnMapping.mode": "none",
    "delta.enableRowTracking": "false",
}
"""They override the defaults of a session, a workspace or a Unity Catalog schema."""
_METADATA_PREFIX = '{"recjobs": '
_CONFLICTS = ("DELTA_CONCURRENT", "DELTA_PROTOCOL_CHANGED", "DELTA_METADATA_CHANGED", "TABLE_OR_VIEW_ALREADY_EXISTS")
_NAME_PART = r"`(?:[^`]|``)+`|[^.`]+"


def is_path(location: str) -> bool:
    return "/" in location or location.startswith((".", "~"))


def quote_identifier(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def to_sql_name(location: str) -> str:
    """Quote the location of a table or schema for use in a statement."""
    if is_path(location):
        return f"delta.{quote_identifier(filesystem.to_absolute(location))}"
    parts = re.findall(_NAME_PART, location)
    return ".".join(part if part.startswith("`") else quote_identifier(part) for part in parts)


class TableVersion(BaseModel, frozen=True):
    """One version of a table. Delta's `table_id` distinguishes it from that version of a recreated or cloned table."""

    table: str
    table_id: str
    version: int

    def read(self, spark: SparkSession) -> DataFrame:
        return DeltaTable(spark, self.table).read(self.version)


class Commit(NamedTuple):
    version: int
    timestamp_us: int
    operation: str
    metadata: dict[str, Any]
    """Its `userMetadata` if `DeltaTable.commit` or `DeltaTable.merge` made it, and otherwise empty."""


class DeltaTable:
    def __init__(self, spark: SparkSession, location: str) -> None:
        self.spark = spark
        self.location = filesystem.to_absolute(location) if is_path(location) else location
        self.name = to_sql_name(location)

    def exists(self) -> bool:
        if not is_path(self.location):
            return self.spark.catalog.tableExists(self.name)
        log = f"{self.location}/_delta_log"  # it can be too long to list
        if any(filesystem.exists(f"{log}/{name}") for name in (f"{0:020d}.json", "_last_checkpoint")):
            return True
        return any(name.endswith(".json") for name in filesystem.list_names(log))

    def has_other_files(self) -> bool:
        """Return whether the path holds files that are neither a Delta table nor a failed first write of one."""
        names = filesystem.list_names(self.location) if is_path(self.location) else []
        return bool(names) and "_delta_log" not in names

    def get_version(self) -> TableVersion:
        """Return the latest version. Raise `InputError` if there is no Delta table."""
        version = self._get_version_number()
        return TableVersion(table=self.location, table_id=self.get_identity()[0], version=version)

    def get_identity(self) -> tuple[str, int]:
        """Return Delta's id of the table, and its creation time in microseconds since the epoch."""
        with self._translate_read_errors():
            detail = self.spark.sql(f"DESCRIBE DETAIL {self.name}").select("id", F.unix_micros("createdAt")).collect()
        return detail[0][0], detail[0][1] or 0

    def get_directory(self) -> str:
        return self.location if is_path(self.location) else self._get_url()

    def list_file_names(self, version: int | None = None) -> set[str]:
        """Return the names of the Parquet files of one version."""
        with self._translate_read_errors():
            return {url.rpartition("/")[2] for url in self.read(version).inputFiles()}

    def get_properties(self) -> dict[str, str]:
        with self._translate_read_errors():
            return {row[0]: row[1] for row in self.spark.sql(f"SHOW TBLPROPERTIES {self.name}").collect()}

    def get_history(self, limit: int) -> list[Commit]:
        """Return the latest `limit` commits that the log retains, newest first."""
        with self._translate_read_errors():
            history = self.spark.sql(f"DESCRIBE HISTORY {self.name} LIMIT {limit:d}")
            rows = history.select("version", F.unix_micros("timestamp"), "operation", "userMetadata").collect()
        return [
            Commit(version, time, operation or "", json.loads(text) if str(text).startswith(_METADATA_PREFIX) else {})
            for version, time, operation, text in rows
        ]

    def get_commit_time_us(self, version: int) -> int:
        """Return the time of `version`, or of the nearest commit that the log retains, a later one if possible."""
        for limit in (1, 100, 1_000_000):
            if (history := self.get_history(limit))[-1].version <= version:
                break
        return min(commit.timestamp_us for commit in history if commit.version >= min(version, history[0].version))

    def get_head(self) -> Commit | None:
        """Return the base for the next conditional commit, or None if the table does not exist.

        That is the latest conditional commit, RESTORE or CLONE; after log cleanup, the oldest retained commit.
        Maintenance does not move it, so writers that read the same rows get the same base.
        """
        if not self.exists():
            return None
        for limit in (1, 10, 1000):
            for commit in self.get_history(limit):
                if commit.metadata or commit.operation in ("RESTORE", "CLONE"):
                    return commit
        return commit

    def read(self, version: int | None = None) -> DataFrame:
        time_travel = "" if version is None else f" VERSION AS OF {version:d}"
        with self._translate_read_errors():
            return self.spark.sql(f"SELECT * FROM {self.name}{time_travel}")

    def read_snapshot(self) -> DataFrame:
        """Read the latest version. Unlike `read()`, the result does not follow later commits."""
        return self.read(self._get_version_number())

    def set_properties(self, properties: Mapping[str, str]) -> None:
        """Set those that differ, in one commit. Keys and values must contain no quotes or backslashes."""
        if changed := properties.items() - self.get_properties().items():
            assignments = ", ".join(f"'{key}' = '{value}'" for key, value in changed)
            with self._translate_conflicts():
                self.spark.sql(f"ALTER TABLE {self.name} SET TBLPROPERTIES ({assignments})")

    def write(
        self, rows: DataFrame, *, append: bool = False, replace: bool = False, properties: Mapping[str, str] = {}
    ) -> None:
        """Overwrite, append, or `replace` the schema too, in one commit. `properties` apply only to a new schema."""
        with self._translate_conflicts():
            self._write(rows.writeTo(self.name), self.exists() and not replace, append, properties)

    def commit(
        self,
        rows: DataFrame,
        head: Commit | None,
        metadata: Mapping[str, Any] = {},
        *,
        append: bool = False,
        merge_schema: bool = False,
        properties: Mapping[str, str] = {},
    ) -> Commit:
        """Like `write`, but raise `ConflictError` if another writer has already committed on top of `head`."""
        options, token = self._build_commit_options(head, metadata)
        with self._translate_conflicts():
            writer = rows.writeTo(self.name).options(**options, mergeSchema=str(append or merge_schema))
            self._write(writer, head is not None, append, properties)
        return self.get_history(1)[0] if append and not head else self._confirm_commit(token)

    def merge(self, keys: DataFrame, rows: DataFrame, head: Commit, metadata: Mapping[str, Any] = {}) -> Commit:
        """Like `commit`, but replace only the rows that match the one column of `keys`."""
        key, names = quote_identifier(keys.columns[0]), ", ".join(map(quote_identifier, rows.columns))
        source = keys.select(F.col(key).alias("_key")).unionByName(rows, allowMissingColumns=True)
        options, token = self._build_commit_options(head, metadata)
        conf = {f"write.{name}": options[name] for name in ("txnAppId", "txnVersion")}  # MERGE takes no writer options
        with override_delta_conf(self.spark, conf | {"commitInfo.userMetadata": options["userMetadata"]}):
            insert = f"WHEN NOT MATCHED AND _key IS NULL THEN INSERT ({names}) VALUES ({names})"
            with self._translate_conflicts():
                self._merge(source, f"t.{key} = _key WHEN MATCHED THEN DELETE {insert}")
        return self._confirm_commit(token)

    def erase(self, keys: DataFrame, *columns: str, set_null: bool = False) -> None:
        """Delete the rows in which any of `columns` holds one of `keys`, or with `set_null` clear that value."""
        for column in map(quote_identifier, columns):
            action = f"UPDATE SET {column} = NULL" if set_null else "DELETE"
            with self._translate_conflicts():
                self._merge(keys.toDF("_key"), f"t.{column} = _key WHEN MATCHED THEN {action}")

    def delete_before(self, column: str, time_us: int) -> None:
        with self._translate_conflicts():
            self.spark.sql(f"DELETE FROM {self.name} WHERE {quote_identifier(column)} < timestamp_micros({time_us:d})")

    def compact(self) -> None:
        with suppress(ConflictError), self._translate_conflicts():
            self.spark.sql(f"OPTIMIZE {self.name}")

    def purge_deletion_vectors(self) -> None:
        with self._translate_conflicts():
            self.spark.sql(f"REORG TABLE {self.name} APPLY (PURGE)")

    def vacuum(self, relative_paths: list[str], ignore_retention: bool) -> None:
        """Delete those of these files that Delta does not need for the current version, or for its retention."""
        url, schema = self._get_url(), "path string, length long, isDir boolean, modificationTime long"
        inventory = self.spark.createDataFrame([(f"{url}/{path}", 0, False, 0) for path in relative_paths], schema)
        with self._create_view(inventory) as view:
            retention = "RETAIN 0 HOURS" if ignore_retention else ""
            self.spark.sql(f"VACUUM {self.name} USING INVENTORY (SELECT * FROM {view}) {retention}")

    def _get_url(self) -> str:
        with self._translate_read_errors():
            return self.spark.sql(f"DESCRIBE DETAIL {self.name}").select("location").collect()[0][0]

    def _get_version_number(self) -> int:
        if self.exists():
            return self.get_history(1)[0].version
        if self.has_other_files():
            raise InputError(
                f"{self.location} is not a Delta table. Load it first: recjobs ingest {self.location} --into TABLE"
            )
        remedy = (
            "Check the path, which is not a pattern"
            if is_path(self.location)
            else "Check the name; a path needs a slash"
        )
        raise InputError(f"There is no table {self.location}. {remedy}.")

    def _write(self, writer: DataFrameWriterV2, exists: bool, append: bool, properties: Mapping[str, str]) -> None:
        if exists:
            return writer.append() if append else writer.overwrite(F.lit(True))
        for key, value in (_PORTABLE_PROPERTIES | dict(properties)).items():
            writer = writer.tableProperty(key, value)
        writer = writer.using("delta")
        writer.create() if append else writer.createOrReplace()  # `create` does not record userMetadata

    def _merge(self, source: DataFrame, clauses: str) -> None:
        with self._create_view(source) as view:
            self.spark.sql(f"MERGE INTO {self.name} t USING {view} ON {clauses}")

    @contextmanager
    def _create_view(self, rows: DataFrame) -> Iterator[str]:
        rows.createTempView(view := f"recjobs_{uuid.uuid4().hex}")
        try:
            yield view
        finally:
            self.spark.catalog.dropTempView(view)

    def _build_commit_options(self, head: Commit | None, metadata: Mapping[str, Any]) -> tuple[dict[str, str], str]:
        """Return the writer options of a conditional commit, and the token that identifies it in the history.

        Delta rejects the later of two concurrent commits with one `txnAppId`, and silently skips a commit whose
        `txnVersion` it has recorded. A clone inherits those records, so `txnAppId` includes the table's id.
        """
        token = uuid.uuid4().hex
        options = {"txnAppId": f"recjobs-{self.get_identity()[0]}", "txnVersion": str(head.version)} if head else {}
        return options | {"userMetadata": json.dumps({"recjobs": token, **metadata})}, token

    def _confirm_commit(self, token: str) -> Commit:
        for limit in (1, 50):
            for commit in self.get_history(limit):
                if commit.metadata.get("recjobs") == token:
                    return commit
        raise self._create_conflict_error()

    def _create_conflict_error(self) -> ConflictError:
        return ConflictError(
            f"Commit to {self.location} failed: a concurrent transaction modified the table. "
            "No rows were written. Retry the command."
        )

    @contextmanager
    def _translate_conflicts(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Importing `delta.exceptions` converts conflicts to its own classes, which carry no condition.
            is_converted = type(error).__module__.startswith("delta.")
            if is_converted or (get_error_condition(error) or "").startswith(_CONFLICTS):
                raise self._create_conflict_error() from error
            raise

    @contextmanager
    def _translate_read_errors(self) -> Iterator[None]:
        try:
            yield
        except AnalysisException as error:
            if isinstance(error, ParseException) or error.getCondition() == "UNSUPPORTED_DATASOURCE_FOR_DIRECT_QUERY":
                raise InputError(
                    "This Spark session has no Delta. Start it with the Delta settings of spark-conf/local.conf, "
                    "as in: spark-submit --properties-file spark-conf/local.conf ..."
                ) from None
            raise InputError(f"Cannot read {self.location}: {extract_root_cause(error)}") from None
