"""Erases users from an output and from every output that derives from it, and verifies the result."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from recjobs.datasets.history_table import HISTORIES
from recjobs.errors import InputError, RecjobsError, extract_root_cause
from recjobs.manifests.live import find_live
from recjobs.manifests.run import RunManifest
from recjobs.manifests.run_store import RunStore, delete_user_rows, list_abandoned_directories
from recjobs.publishing.lineage import find_latest_run, list_derived_outputs, open_derived_output
from recjobs.publishing.residue import Residue, find_residue, find_source_residue, select_source_rows
from recjobs.publishing.retention import list_pinned_versions
from recjobs.runtime import filesystem
from recjobs.runtime.serverless import require_classic_compute
from recjobs.sources.digests import DIGEST_DIRECTORY
from recjobs.sources.erasures import Erasures
from recjobs.storage.lease import JOB_LEASE, hold_lease, is_lease_held
from recjobs.storage.output_store import OutputStore
from recjobs.storage.vacuum import purge_tables
from recjobs.workflows.source_checks import remove_from_output


@dataclass(frozen=True)
class EraseResult:
    users: int
    unknown_users: int
    """Those without a row in `histories`. They are erased all the same."""
    outputs: list[str]
    remains: list[Residue]

    def __str__(self) -> str:
        unknown = f" {self.unknown_users:,} of them had no history there." if self.unknown_users else ""
        lines = [f"Erased {self.users:,} users from {', '.join(self.outputs)}.{unknown}"]
        lines.append("No current table holds their ids. A search of the files found that this remains:")
        for until in dict.fromkeys(residue.until for residue in self.remains):
            lines.append(f"  Until {until}:")
            lines += [f"    {one.location}: {one.content}" for one in self.remains if one.until == until]
        return "\n".join(lines)


def erase_users(output: OutputStore, user_ids: Sequence[object], purge: bool) -> EraseResult:
    """Every step can be repeated, so the same command finishes an interrupted erasure."""
    if purge:
        require_classic_compute(output.spark, "erase --purge")
    if not (run := find_latest_run(runs := RunStore(output))):
        raise InputError(f"{output.location} has no run to erase users from. Give --output the output of a run.")
    histories = output[HISTORIES].read()
    users = _parse_user_ids(histories, user_ids)
    known = histories.join(F.broadcast(users), "user_id", "left_semi").select(
        "user_id", F.lit(True).alias("had_history")
    )
    users_with_state = users.join(known, "user_id", "left").fillna({"had_history": False})
    erasures = Erasures.create(users_with_state.join(_find_latest_times(output, run, users), "user_id", "left"), purge)
    erased: dict[str, tuple[RunStore, RunManifest]] = {}
    failures: dict[str, str] = {}

    @contextmanager
    def record_failure(location: str) -> Iterator[None]:
        """One output must not keep the users in the others."""
        try:
            yield
        except Exception as error:
            failures[location] = extract_root_cause(error)

    def erase_recursively(runs: RunStore, run: RunManifest) -> None:
        with hold_lease(run.directory):
            erasures.save(runs.output)
            remove_from_output(runs, users)
        erased[runs.output.location] = runs, run
        for location in sorted(list_derived_outputs(runs.output, run)):
            with record_failure(location):
                if location not in erased and (derived := open_derived_output(runs.output, run, location)):
                    erase_recursively(*derived)

    erase_recursively(runs, run)
    remains = [Residue(run.spec.origin[1], "this origin was not changed", "you erase there")] if run.spec.origin else []
    for location, (runs, run) in erased.items():
        with record_failure(location), hold_lease(run.directory):
            if purge:
                _purge_output(runs)
            remains += [*find_source_residue(runs.output, run, users), *find_residue(runs, run, users, purge)]
    if failures:
        causes = " ".join(f"In {location}: {cause}" for location, cause in failures.items())
        raise RecjobsError(
            f"The users left {', '.join(erased)}, but not every step succeeded. {causes} Repeat the command."
        )
    return EraseResult(
        erasures.count, erasures.count - erasures.history_count, list(erased), list(dict.fromkeys(remains))
    )


def _parse_user_ids(histories: DataFrame, user_ids: Sequence[object]) -> DataFrame:
    if not (texts := list(dict.fromkeys(map(str, user_ids)))):
        raise InputError("No user was given. Give --user one or more ids.")
    id_type = histories.schema["user_id"].dataType
    rows = histories.sparkSession.createDataFrame(pa.table({"text": texts}))
    rows = rows.withColumn("user_id", F.col("text").try_cast(id_type))
    if invalid := rows.where(F.col("user_id").isNull() | (F.trim("text") == "")).first():
        raise InputError(f"{invalid.text!r} is not a user id of type {id_type.simpleString()}. Nobody was erased.")
    return rows.select("user_id").distinct()


def _find_latest_times(output: OutputStore, run: RunManifest, users: DataFrame) -> DataFrame:
    """Return the `time` of each user's latest event, which may be ahead of the clock."""
    try:
        rows = select_source_rows(output, run, "events", users)
    except InputError:  # erasure must not depend on the source
        rows = users.withColumn("time", F.lit(None).cast("long"))
    return rows.groupBy("user_id").agg(F.max("time").alias("time"))


def _purge_output(runs: RunStore) -> None:
    """Delete every run but the live one and those in progress, and then the table versions that they pinned."""
    live = find_live(runs)
    for run in runs.list_all_runs():
        if live and run.run_id == live.run.run_id:
            delete_user_rows(run, include_temp_files=True)
            filesystem.remove_path(f"{run.directory}/{DIGEST_DIRECTORY}")
        elif not is_lease_held(run.directory, JOB_LEASE):
            filesystem.remove_path(run.directory)
    for directory in chain.from_iterable(map(list_abandoned_directories, runs.iterate_work_directories())):
        filesystem.remove_path(directory)
    purge_tables(list_pinned_versions(runs, live))
