"""Deletes the data files of old table versions.

Delta's own retention is a duration. It cannot both keep the version that a rollback needs, which is days old, and drop
the thousands that `refresh --follow` has written since. So the unused files are selected here, and given to `VACUUM`
as its inventory. `VACUUM` never deletes a file of the current version.
"""

import math
import uuid
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial

from recjobs.errors import InputError
from recjobs.runtime import filesystem
from recjobs.runtime.concurrency import retry_on_conflict, run_concurrently
from recjobs.runtime.serverless import is_serverless
from recjobs.storage.delta_conf import VACUUM_RETENTION_CHECK, disable_delta_check
from recjobs.storage.delta_table import DeltaTable

RETAINED_VERSION_COUNT, MAX_RETENTION = 10, timedelta(days=7)
_RETENTION_PROPERTY, _FENCE_PROPERTY = "delta.deletedFileRetentionDuration", "recjobs.purge"
_DELETION_VECTOR_SUFFIX = ".bin"

type PinnedVersions = Mapping[DeltaTable, Collection[int]]
"""For each table, the versions that must stay readable."""


def vacuum_tables(tables: PinnedVersions) -> None:
    """Keep a version while it is among the last `RETAINED_VERSION_COUNT`, for up to `MAX_RETENTION` once replaced.

    A retention that the user has set on a table applies as well, and on serverless compute so does Delta's default.
    """
    _apply_to_tables(_vacuum_table, tables)


def purge_tables(tables: PinnedVersions) -> None:
    """Keep only the current version, without the rows that deletion vectors mark as deleted."""
    _apply_to_tables(_purge_table, tables)


def _apply_to_tables(action: Callable[[DeltaTable, Collection[int]], None], tables: PinnedVersions) -> None:
    if tables:
        with disable_delta_check(next(iter(tables)).spark, VACUUM_RETENTION_CHECK):
            run_concurrently(*(partial(action, table, versions) for table, versions in tables.items()))


def _vacuum_table(table: DeltaTable, pinned_versions: Collection[int]) -> None:
    history = table.get_history(3 * RETAINED_VERSION_COUNT)
    recent = [commit for commit in history if not commit.operation.startswith("VACUUM")][:RETAINED_VERSION_COUNT]
    min_time_us = 1e6 * (datetime.now(UTC) - MAX_RETENTION).timestamp()
    oldest = next((commit for commit in recent if commit.timestamp_us < min_time_us), (recent or history)[-1])
    if oldest.version == 0:
        return
    # A newer file belongs to a later version, or to a transaction that may still commit.
    files = {path: time_us for path, time_us in _list_data_files(table).items() if time_us < oldest.timestamp_us}
    if files and (unused := _select_unused(table, files, table.list_file_names(oldest.version), pinned_versions)):
        has_retention = is_serverless(table.spark) or _RETENTION_PROPERTY in table.get_properties()
        table.vacuum(unused, ignore_retention=not has_retention)


def _purge_table(table: DeltaTable, pinned_versions: Collection[int]) -> None:
    if any(path.endswith(_DELETION_VECTOR_SUFFIX) for path in _list_data_files(table)):
        retry_on_conflict(table.purge_deletion_vectors)
    if unused := _select_unused(table, _list_data_files(table), table.list_file_names(), pinned_versions):
        # A metadata change fails every transaction in progress, so none can commit a file that was listed before it.
        retry_on_conflict(lambda: table.set_properties({_FENCE_PROPERTY: uuid.uuid4().hex}))
        table.vacuum(unused, ignore_retention=True)


def _list_data_files(table: DeltaTable) -> dict[str, int]:
    """Return the modification time of each data file by its relative path, whether or not a version has the file.

    S3 truncates times to whole seconds, so such a time stands for the end of its second.
    """
    directory = table.get_directory()
    paths = filesystem.find_files(directory, (".parquet", _DELETION_VECTOR_SUFFIX))
    times_us = filesystem.get_modification_times(directory, (path for path in paths if "_delta_log/" not in path))
    return {path: time_us if time_us % 10**6 else time_us + 10**6 - 1 for path, time_us in times_us.items()}


def _select_unused(
    table: DeltaTable, files: dict[str, int], used_names: set[str], pinned_versions: Collection[int]
) -> list[str]:
    for version in pinned_versions:
        with suppress(InputError):  # the log no longer has that version
            used_names |= table.list_file_names(version)
    unused = [path for path in files if path.rpartition("/")[2] not in used_names]
    # Delta does not list a version's deletion vectors, but they are newer than the data files that they apply to.
    first_used_us = min((files[path] for path in files.keys() - unused), default=math.inf)
    return [path for path in unused if not path.endswith(_DELETION_VECTOR_SUFFIX) or files[path] < first_used_us]
