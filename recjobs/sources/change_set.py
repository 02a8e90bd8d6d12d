"""The users whose rows must be recomputed because the sources have changed."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, cast

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from recjobs.runtime.arrow_batches import get_task_count
from recjobs.runtime.logs import logger
from recjobs.sources import columns, digests
from recjobs.sources.snapshot import SourceSnapshot
from recjobs.sources.versions import SourceVersion, SourceVersions, is_same_table
from recjobs.storage import change_feed
from recjobs.storage.delta_table import Commit, DeltaTable, TableVersion
from recjobs.storage.materialization import materialize
from recjobs.storage.output_store import OutputStore, TableSpec, sort_by_user

MAX_CHANGED_USERS = 1_000_000  # their ids are broadcast


@dataclass(frozen=True)
class ChangeSet:
    """A user's rows are always computed from all of the user's events, so a superset of the changed users is safe."""

    users: DataFrame | None = None
    """A `user_id` column, or None for all users."""
    user_count: int = 0
    has_removals: bool = True
    """Whether the changes may include anything but appended events."""
    row_count: int = 0
    """The number of changed rows."""

    def filter(self, rows: DataFrame) -> DataFrame:
        return rows if self.users is None else rows.join(F.broadcast(self.users), "user_id", "left_semi")

    def exclude(self, rows: DataFrame) -> DataFrame:
        return rows.limit(0) if self.users is None else rows.join(F.broadcast(self.users), "user_id", "left_anti")

    def partition(self, rows: DataFrame, file_count: int) -> DataFrame:
        """Partition these users' `rows` for scoring, which preserves their order. Only a whole table needs sorting."""
        if self.users is None:
            return sort_by_user(rows, file_count)
        return rows.repartition(get_task_count(self.user_count), "user_id")

    def commit(
        self,
        output: OutputStore,
        spec: TableSpec,
        rows: DataFrame,
        head: Commit | None,
        metadata: Mapping[str, Any],
        file_count: int,
    ) -> Commit:
        """Replace these users' rows in one conditional commit."""
        if self.users is None or head is None:
            return output.overwrite(spec, rows, head, metadata)
        if not self.user_count:
            return output.append(spec, rows.limit(0), head, metadata)
        return output.replace_users(spec, self.users, rows, head, metadata, file_count)


ALL_USERS = ChangeSet()


def detect_changes(
    starts: Iterable[SourceVersions],
    sources: SourceSnapshot,
    run_directory: str,
    compare_histories: Callable[[], DataFrame] | None = None,
) -> ChangeSet:
    """Return the users whose data differs between any of `starts` and `sources`.

    `run_directory` has the digests of `starts`. `compare_histories` returns the ids of the users whose events differ
    from those of every start, and is called only if Delta's log cannot tell.
    """
    starts, changed_keys = list(starts), []
    for name in sorted(sources.versions, key="events".__eq__):  # the events last, since they cost the most
        old_versions = {start[name] for start in starts if name in start} - {sources.versions[name]}
        if old_versions and name == "events":
            changed_keys.append(_find_changed_events(sources, old_versions, compare_histories))
        else:
            changed_keys += [_find_changed_rows(sources, name, old, run_directory) for old in old_versions]
        if any(keys is None for keys in changed_keys):
            logger.info(f"{sources.versions[name].table} changed, so all users are recomputed")
            return ALL_USERS
    null_user_id = F.lit(None).cast(sources.events.schema["user_id"].dataType).alias("user_id")
    empty = sources.spark.range(0).select(null_user_id, F.lit(False).alias("removed"))
    keys = reduce(lambda left, right: left.union(right), filter(None, changed_keys), empty)
    users = materialize(keys.groupBy("user_id").agg(F.max("removed").alias("removed"), F.count("*").alias("row_count")))
    totals = F.count("user_id"), F.count_if("removed") > 0, F.sum("row_count")
    user_count, has_removals, row_count = users.agg(*totals).collect()[0]
    user_ids = users.select("user_id").dropna() if user_count <= MAX_CHANGED_USERS else None
    return ChangeSet(user_ids, user_count, has_removals, row_count or 0)


def _find_changed_events(
    sources: SourceSnapshot, starts: set[SourceVersion], compare_histories: Callable[[], DataFrame] | None
) -> DataFrame | None:
    if (keys := _stream_changed_events(sources, starts)) or not compare_histories:
        return keys
    logger.info(f"Comparing {sources.versions['events'].table} with the stored histories")
    return _mark_removals(compare_histories())


def _stream_changed_events(sources: SourceSnapshot, starts: set[SourceVersion]) -> DataFrame | None:
    def select_user_id(rows: DataFrame) -> Column:
        return columns.parse_id(rows, sources.settings.columns.user, "columns.user", "events")[0].alias("user_id")

    new = sources.versions["events"]
    if not is_same_table(new, *starts):
        return None
    versions = cast(list[TableVersion], [new, *starts])
    oldest, *_, newest = sorted(versions, key=lambda version: version.version)
    if newest != new and newest.version > DeltaTable(sources.spark, new.table).get_version().version:
        return None  # its files were replaced by an earlier copy
    return change_feed.stream_changed_keys(sources.spark, oldest, select_user_id)


def _find_changed_rows(sources: SourceSnapshot, name: str, old: SourceVersion, run_directory: str) -> DataFrame | None:
    """A changed row of the items table can affect every list, so it gives None."""
    if (hashes := digests.find_changed_hashes(sources, name, old, run_directory)) is None:
        return None
    if name == "items":
        return _mark_removals(sources.events.select("user_id").limit(0)) if hashes.isEmpty() else None
    users = sources.select_user_ids().union(sources.select_user_rows(name).select("user_id"))
    users = users.join(hashes, F.xxhash64("user_id") == F.col("user_hash"), "left_semi").distinct()
    # A user who has left every source has no id here. The null row makes the refresh look for such users.
    return _mark_removals(users.union(hashes.limit(1).select(F.lit(None))))


def _mark_removals(users: DataFrame) -> DataFrame:
    return users.withColumn("removed", F.lit(True))
