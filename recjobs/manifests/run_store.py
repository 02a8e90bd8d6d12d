"""Finds, loads and expires the runs of one output."""

import json
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache, cached_property
from typing import Any

from pyspark.sql import functions as F

from recjobs.datasets.history_table import HISTORIES
from recjobs.errors import InputError
from recjobs.manifests.run import RECORD_FILES, RUN_ID_PATTERN, RunManifest
from recjobs.migrations import manifests as migrations
from recjobs.runtime import filesystem
from recjobs.sources.snapshot import COPY_DIRECTORY
from recjobs.storage.delta_table import DeltaTable
from recjobs.storage.lease import JOB_LEASE, LEASE_SECONDS, is_lease_held
from recjobs.storage.materialization import TEMP_DIRECTORY
from recjobs.storage.output_store import (
    FORMAT_PROPERTY,
    OutputStore,
    TableSpec,
    parse_work_directories,
    require_supported_format,
)
from recjobs.use_cases import RECOMMENDATIONS

RETAINED_RUN_COUNT = 3  # published runs whose models are kept
ABANDONED_AFTER = timedelta(days=1)  # a run that publishes nothing deletes its own directory, unless it is killed


class RunStore:
    def __init__(self, output: OutputStore) -> None:
        self.output = output
        self.get_table_identity = cache(self._get_table_identity)

    def load(self, run_id: str | None) -> RunManifest | None:
        directories = self.iterate_work_directories() if run_id else ()
        return next(filter(None, (self._load(directory, str(run_id)) for directory in directories)), None)

    def find_prepared(self) -> RunManifest | None:
        """Return the newest run that is prepared for publication."""
        directories = self.iterate_work_directories(search_runs_table=False) if self.output[HISTORIES].exists() else ()
        newest = (next(filter(_is_prepared, self.iterate_runs(directory)), None) for directory in directories)
        return max(filter(None, newest), key=lambda run: run.run_id, default=None)

    def list_all_runs(self) -> list[RunManifest]:
        return [run for directory in self.iterate_work_directories() for run in self.iterate_runs(directory)]

    def delete_expired_runs(self, current: RunManifest, live: RunManifest | None) -> None:
        """Delete the shards of published runs, all but the last few of those runs, and abandoned runs.

        Runs that started after `current` may be in progress, and the last unfinished one since the `live` run may be
        resumed. A model that may have learned a purged user is deleted once one that has not is live.
        """
        live_id, required = (live.run_id, (live.run_id, live.previous_run_id)) if live else ("", ())
        published_count = unfinished_count = 0
        for run in (run for run in self.iterate_runs(current.work_dir) if run.run_id <= current.run_id):
            if run.result or run.run_id in required:
                published_count += 1
                is_retained = published_count <= RETAINED_RUN_COUNT or run.run_id in required
                is_purged = live is not None and run.spec.purge_count < live.spec.purge_count
                if is_retained and not is_purged:
                    is_idle = run.run_id != live_id and not is_lease_held(run.directory)
                    delete_user_rows(run, include_temp_files=is_idle)
                else:
                    filesystem.remove_path(run.directory)
            elif run.spec.mode != "publish":
                is_recent = datetime.now(UTC) - run.spec.started_at < ABANDONED_AFTER
                if not is_recent and not is_lease_held(run.directory, JOB_LEASE, ABANDONED_AFTER.total_seconds()):
                    filesystem.remove_path(run.directory)
            else:
                unfinished_count += 1
                if (unfinished_count > 1 or run.run_id < live_id) and not is_lease_held(run.directory, JOB_LEASE):
                    filesystem.remove_path(run.directory)
        for directory in list_abandoned_directories(current.work_dir):
            filesystem.remove_path(directory)

    def iterate_work_directories(self, search_runs_table: bool = True) -> Iterator[str]:
        """Yield the directories that may hold runs, lazily: the default one needs no query, and moves with the output.

        The `runs` table comes last. It covers format 1 runs, whose directories no table property lists.
        """
        default = self.output.default_work_directory
        yield from filter(None, [default])
        yield from (directory for directory in self._recorded_work_directories if directory != default)
        if search_runs_table and (table := self.output[TableSpec("runs", {})]).exists():
            rows = table.read().select(F.get_json_object("settings", "$.work_dir")).distinct().collect()
            directories = {filesystem.to_absolute(row[0]) for row in rows if row[0]}
            yield from filter(_is_reachable, directories - {default, *self._recorded_work_directories})

    @cached_property
    def _recorded_work_directories(self) -> list[str]:
        directories = []
        for table in filter(DeltaTable.exists, (self.output[RECOMMENDATIONS.table], self.output[HISTORIES])):
            directories += parse_work_directories(properties := table.get_properties())
            if properties.get(FORMAT_PROPERTY) == "1" and (head := table.get_head()):
                directories += migrations.find_work_directories(head.metadata)
        return list(filter(_is_reachable, dict.fromkeys(directories)))

    def iterate_runs(self, work_directory: str) -> Iterator[RunManifest]:
        """Yield this output's runs, newest first. A work directory can be shared between outputs."""
        run_ids = filter(RUN_ID_PATTERN.fullmatch, reversed(filesystem.list_names(work_directory)))
        runs = filter(None, (self._load(work_directory, run_id) for run_id in run_ids))
        return (run for run in runs if run.output == self.output.location)

    def _load(self, work_directory: str, run_id: str) -> RunManifest | None:
        directory, records = f"{work_directory}/{run_id}", dict[str, Any]()
        names = filesystem.list_names(directory)
        try:
            for record, name in RECORD_FILES.items():
                if name in names:
                    records[record] = json.loads(filesystem.read_bytes(f"{directory}/{name}"))
        except FileNotFoundError:  # another job is deleting the run
            return None
        if not (spec := records.pop("spec", None)) or spec["run_id"] != run_id:
            return None
        require_supported_format(spec["format"], directory)
        upgraded = migrations.upgrade_run(spec, self.get_table_identity) if spec["format"] == 1 else {"spec": spec}
        records = upgraded | records  # a format 1 run that was resumed has both
        # Stored locations are out of date if the output has been moved.
        if work_directory == self.output.default_work_directory and not spec["settings"]["work_dir"]:
            records["spec"]["output"] = self.output.location
        if records.get("data"):
            records["data"]["dataset"]["directory"] = directory
        return RunManifest(directory=directory, **records)

    def _get_table_identity(self, location: str) -> tuple[str, int]:
        table = DeltaTable(self.output.spark, location)
        return table.get_identity() if table.exists() else ("", 0)


def delete_user_rows(run: RunManifest, include_temp_files: bool) -> None:
    """Delete the files with users' rows that a published run no longer needs. Format 1 has `streams` for temp files."""
    for name in ["shards", COPY_DIRECTORY, *([TEMP_DIRECTORY, "streams"] if include_temp_files else [])]:
        filesystem.remove_path(f"{run.directory}/{name}")


def list_abandoned_directories(work_directory: str) -> list[str]:
    """Return the directories of jobs that were killed after they copied a source, and before they stored a run."""
    names = filter(RUN_ID_PATTERN.fullmatch, filesystem.list_names(work_directory))
    return [
        directory
        for directory in (f"{work_directory}/{name}" for name in names)
        if not filesystem.exists(f"{directory}/run.json")
        and filesystem.exists(f"{directory}/{JOB_LEASE}")
        and not is_lease_held(directory, JOB_LEASE, grace_seconds=10 * LEASE_SECONDS)
    ]


def _is_reachable(directory: str) -> bool:
    """A moved output still lists its former work directory."""
    with suppress(OSError, InputError):
        return filesystem.exists(directory)
    return False


def _is_prepared(run: RunManifest) -> bool:
    return run.data is not None and run.spec.mode == "publish"
