"""Builds the scoring inputs of a trained run: from its own source versions, or from later ones."""

import zlib

from pyspark.sql import functions as F

from recjobs.datasets.histories import to_table_rows
from recjobs.datasets.history_table import HISTORIES
from recjobs.datasets.id_maps import IdMaps
from recjobs.datasets.incremental import update_dataset
from recjobs.manifests.run import RunManifest, RunSpec
from recjobs.publishing.tables import list_tables
from recjobs.runtime import filesystem
from recjobs.sources.change_set import ChangeSet
from recjobs.sources.erasures import Erasures
from recjobs.sources.snapshot import COPY_DIRECTORY, SourceSnapshot
from recjobs.sources.versions import SourceVersions
from recjobs.storage.delta_table import Commit
from recjobs.storage.output_store import OutputStore
from recjobs.use_cases.base import ScoringInputs

STAGED_HISTORIES = "staged_histories"
"""The directory in which the dry run of a promotion, which has no shards, keeps its histories."""


def open_sources(output: OutputStore, run: RunManifest, versions: SourceVersions | None = None) -> SourceSnapshot:
    """Return the sources under the run's settings and the current erasures, by default at the run's own versions.

    A table of `output` itself stays at the run's version, or else each refresh would block the lists of the last one.
    """
    own_tables = {output[spec].location for spec in list_tables()}
    own_keys = frozenset(key for key, version in run.spec.sources.items() if version.table in own_tables)
    erasures = read_erasures(output, run.spec)
    directory = f"{run.directory}/{COPY_DIRECTORY}"  # it exists from `prepare` until the run is published
    copies = {key: f"{directory}/{key}" for key in ([] if versions else filesystem.list_names(directory))}
    return SourceSnapshot(output.spark, run.settings, versions or run.spec.sources, erasures, own_keys, copies)


def read_erasures(output: OutputStore, spec: RunSpec) -> Erasures:
    return Erasures.read(output, *([OutputStore(output.spark, spec.origin[1])] if spec.origin else []))


def open_id_maps(output: OutputStore, run: RunManifest) -> IdMaps:
    """A promoted run uses those of its origin."""
    owner = OutputStore(output.spark, run.spec.origin[1]) if run.spec.origin else output
    return IdMaps(owner, None if run.spec.mode == "publish" else run.directory)


def build_prepared_inputs(output: OutputStore, run: RunManifest) -> ScoringInputs:
    """Return all users as the run prepared them, except those who have been erased since."""
    data, id_maps, sources = run.require_data(), open_id_maps(output, run), open_sources(output, run)
    if data.history_version is not None:
        histories = output[HISTORIES].read(data.history_version)
        is_stale = data.id_map_output or output[HISTORIES].get_history(1)[0].version != data.history_version
        erased = id_maps.read("user").where(F.col("user_id").isNull()).select("user_index") if is_stale else None
        if erased and not erased.isEmpty():
            histories = histories.join(F.broadcast(erased), "user_index", "left_anti")
    elif run.spec.origin:
        histories = data.read_parquet(output.spark, STAGED_HISTORIES)
    else:
        histories = HISTORIES.select_columns(to_table_rows(data.read_parquet(output.spark, "shards"), run.settings))
    histories = sources.erasures.exclude(histories, F.unix_micros(F.array_min("times")))
    return ScoringInputs(sources, id_maps, data, run.require_models(), histories, data.snapshot)


def build_updated_inputs(
    output: OutputStore,
    run: RunManifest,
    sources: SourceSnapshot,
    changes: ChangeSet,
    head: Commit | None,
    id_maps: IdMaps | None = None,
) -> tuple[ScoringInputs, int | None]:
    """Return the changed users under `sources`, and the time of the newest event.

    `head` is the commit to `recommendations` that the result will follow. It names the catalog snapshot.
    """
    prefix = f"{_get_snapshot_path(output)}/{head.version if head else 0:012d}"
    data, id_maps = run.require_data(), id_maps or open_id_maps(output, run)
    histories, snapshot, newest_event_us = update_dataset(id_maps, sources, changes, data, prefix)
    return ScoringInputs(sources, id_maps, data, run.require_models(), histories, snapshot, changes), newest_event_us


def delete_expired_snapshots(output: OutputStore, run: RunManifest, head: Commit) -> None:
    """Delete the catalog snapshots from before `head`, whose writers have finished or will fail to commit."""
    directory = f"{run.directory}/{_get_snapshot_path(output)}"
    for name in filesystem.list_names(directory):
        if name < f"{head.version:012d}":
            filesystem.remove_path(f"{directory}/{name}")


def _get_snapshot_path(output: OutputStore) -> str:
    """A clone of an output shares its run directory, and has version numbers of its own."""
    return f"catalogs/{zlib.crc32(output.location.encode()):08x}"
