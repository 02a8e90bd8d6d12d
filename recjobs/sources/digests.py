"""Compares two versions of a source other than the events, user by user.

A run stores one digest for each user's rows, since the old version may be unreadable by then: the table may have no
history, or have been recreated or vacuumed. A digest is keyed by a hash of the user id, and holds no attribute.
"""

import hashlib
import uuid
from collections.abc import Iterable
from functools import partial

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from recjobs.data.committed_files import FILE_LIST
from recjobs.runtime import filesystem
from recjobs.runtime.concurrency import run_concurrently
from recjobs.sources import attributes
from recjobs.sources.snapshot import SourceSnapshot
from recjobs.sources.versions import SourceVersion, SourceVersions, hash_row, sum_hashes
from recjobs.storage.delta_table import DeltaTable, TableVersion
from recjobs.storage.materialization import materialize
from recjobs.storage.parquet_files import read_parquet, write_parquet

DIGEST_DIRECTORY = "digests"


def save_digests(sources: SourceSnapshot, run_directory: str) -> None:
    def save_table(key: str) -> None:
        if not _find_digests(run_directory, key, version := sources.versions[key]):
            path = f"{run_directory}/{DIGEST_DIRECTORY}/{_get_prefix(key, version)}{uuid.uuid4().hex}"
            write_parquet(_compute_digests(sources, key, sources.tables[key]), path)

    run_concurrently(*(partial(save_table, key) for key in sources.versions.keys() - {"events", *sources.fixed_keys}))


def delete_other_digests(run_directory: str, retained: Iterable[SourceVersions]) -> None:
    prefixes = tuple(_get_prefix(*source) for versions in retained for source in versions.items())
    for name in filesystem.list_names(directory := f"{run_directory}/{DIGEST_DIRECTORY}"):
        if not name.startswith(prefixes):
            filesystem.remove_path(f"{directory}/{name}")


def find_changed_hashes(sources: SourceSnapshot, key: str, old: SourceVersion, run_directory: str) -> DataFrame | None:
    """Return the `user_hash` of each user whose rows differ from those of `old`, or None if that is unknown."""
    after = _compute_digests(sources, key, sources.tables[key])
    try:
        if path := _find_digests(run_directory, key, old):
            before = read_parquet(sources.spark, path)
        elif isinstance(old, TableVersion) and DeltaTable(sources.spark, old.table).get_identity()[0] == old.table_id:
            before = _compute_digests(sources, key, old.read(sources.spark))
        else:
            return None
        return materialize(select_differing_keys(before, after))
    except Exception:  # the digests were purged, or the version was vacuumed
        return None


def select_differing_keys(before: DataFrame, after: DataFrame) -> DataFrame:
    """Both have one row for each key, which is their first column. Return the keys whose rows differ."""
    counts = before.union(after).groupBy(*before.columns).count()
    return counts.where(F.col("count") == 1).select(before.columns[0]).distinct()


def _compute_digests(sources: SourceSnapshot, key: str, rows: DataFrame) -> DataFrame:
    """The items table has one digest, since any of its rows can affect every user."""
    user_id = F.lit(0) if key == "items" else attributes.parse_key(rows, "user", sources.events, sources.settings, key)
    hashes = rows.select(user_id, hash_row(rows)).toDF("user_id", "row_hash")
    return hashes.groupBy(F.xxhash64("user_id").alias("user_hash")).agg(sum_hashes(F.col("row_hash")).alias("digest"))


def _find_digests(run_directory: str, key: str, version: SourceVersion) -> str | None:
    """Concurrent jobs may each write the digests of one version, so every write has its own directory."""
    directory, prefix = f"{run_directory}/{DIGEST_DIRECTORY}", _get_prefix(key, version)
    paths = (f"{directory}/{name}" for name in filesystem.list_names(directory) if name.startswith(prefix))
    return next((path for path in paths if filesystem.exists(f"{path}/{FILE_LIST}")), None)


def _get_prefix(key: str, version: SourceVersion) -> str:
    return f"{key}-{hashlib.sha256(version.model_dump_json().encode()).hexdigest()[:16]}-"
