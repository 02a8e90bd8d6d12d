"""Finds the users who are no longer in the sources, and removes users from every table."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from recjobs.datasets.history_table import HISTORIES
from recjobs.datasets.id_maps import ID_MAPS
from recjobs.publishing.quality_gate import MIN_LOSS_COUNT, check_loss
from recjobs.publishing.tables import list_tables
from recjobs.runtime.concurrency import retry_on_conflict, run_concurrently
from recjobs.runtime.logs import logger
from recjobs.sources.snapshot import SourceSnapshot
from recjobs.storage.delta_table import DeltaTable, TableVersion
from recjobs.storage.materialization import materialize
from recjobs.storage.output_store import OutputStore, TableSpec
from recjobs.use_cases import RECOMMENDATIONS
from recjobs.use_cases.base import CheckResult

SEARCHED_COMMIT_COUNT = 10
_USER_TABLES = (RECOMMENDATIONS.table, HISTORIES, ID_MAPS["user"])
"""They define the known users, so they are erased last, and an interrupted erasure is repeated."""


@dataclass(frozen=True)
class MissingUsers:
    """The known users that the sources lack, because they were deleted there or erased."""

    sources: SourceSnapshot
    users: DataFrame
    known_count: int
    deleted_count: int
    """Those whom `erasures` does not explain."""

    @property
    def small_deletion_limit(self) -> int:
        return max(MIN_LOSS_COUNT, self.known_count // 100)

    def check_user_count(self) -> CheckResult:
        """Unlike a publication's counts, the known users include everyone whom any refresh has added."""
        count = self.sources.select_user_ids().dropna().distinct().count() if self._is_mass_loss() else self.known_count
        return check_loss("users", self.known_count, count, self.sources.settings.gate.max_loss)

    def select_confirmed(self) -> DataFrame:
        """Treat a mass loss as a source fault: keep only the users who were erased, or deleted by a small commit."""
        if not self._is_mass_loss():
            return self.users
        deliberate = _find_small_deletions(self.sources, self.small_deletion_limit)
        postponed = materialize(self.sources.erasures.exclude(self.users).subtract(deliberate))
        logger.warning(f"{postponed.count():,} users disappeared at once. They are not erased until --force")
        return materialize(self.users.subtract(postponed))

    def _is_mass_loss(self) -> bool:
        remaining_count, max_loss = self.known_count - self.deleted_count, self.sources.settings.gate.max_loss
        return not check_loss("users", self.known_count, remaining_count, max_loss).passed


def find_missing_users(output: OutputStore, sources: SourceSnapshot) -> MissingUsers | None:
    # The tables are read before the sources, so that a user whom another job has just added cannot appear deleted.
    if not (tables := [output[spec].read_snapshot() for spec in _USER_TABLES if output[spec].exists()]):
        return None
    known = reduce(lambda left, right: left.union(right), (rows.select("user_id") for rows in tables))
    known, latest = known.dropna().distinct(), sources.to_latest()
    present = latest.select_user_ids()
    if known.schema[0].dataType != present.schema[0].dataType:
        return None  # a different log, which `IdMaps` refuses
    users = materialize(known.join(present, "user_id", "left_anti"))
    if latest.copies and not users.isEmpty():  # the copies are older than the tables
        users = materialize(users.join(replace(latest, copies={}).select_user_ids(), "user_id", "left_anti"))
    if not (missing_count := users.count()):
        return None
    deleted_count = latest.erasures.exclude(users).count() if latest.erasures.count else missing_count
    return MissingUsers(latest, users, known.count() - missing_count + deleted_count, deleted_count)


def list_user_tables(output: OutputStore) -> list[TableSpec]:
    return [spec for spec in list_tables() if spec.user_id_columns and output[spec].exists()]


def remove_users(output: OutputStore, users: DataFrame) -> None:
    def erase_from(spec: TableSpec) -> None:
        set_null = spec is ID_MAPS["user"]  # the row stays, so that its index is never reused
        retry_on_conflict(partial(output[spec].erase, users, *spec.user_id_columns, set_null=set_null))
        if spec.ranks_users:
            retry_on_conflict(partial(_close_rank_gaps, output[spec]))

    specs = list_user_tables(output)
    for is_last in (False, True):
        run_concurrently(*(partial(erase_from, spec) for spec in specs if (spec in _USER_TABLES) == is_last))


def _close_rank_gaps(table: DeltaTable) -> None:
    """The write fails if another job has changed the rows that it read."""
    rows = table.read()
    rank = F.row_number().over(Window.partitionBy(*rows.columns[: rows.columns.index("rank")]).orderBy("rank"))
    if not rows.withColumn("expected_rank", rank).where("rank != expected_rank").isEmpty():
        table.write(rows.withColumn("rank", rank))


def _find_small_deletions(sources: SourceSnapshot, max_users: int) -> DataFrame:
    """Return the users that one of the last commits deleted, if that commit deleted at most `max_users`."""
    latest, deleted = sources.versions["events"], sources.select_user_ids().limit(0)
    if not isinstance(latest, TableVersion):
        return deleted
    for version in range(max(0, latest.version - SEARCHED_COMMIT_COUNT), latest.version):
        with suppress(Exception):  # the version was vacuumed
            pair = (latest.model_copy(update={"version": number}) for number in (version, version + 1))
            before, after = (replace(sources, versions={"events": one}).select_user_ids() for one in pair)
            users = materialize(before.subtract(after).limit(max_users + 1))
            deleted = deleted.union(users) if users.count() <= max_users else deleted
    return deleted
