"""The `derived_outputs` table: the outputs that `publish --from` made from this one, which erasure must reach."""

import pyarrow as pa
from pyspark.sql import functions as F

from recjobs.datasets.history_table import HISTORIES
from recjobs.manifests.live import find_live
from recjobs.manifests.run import RunManifest
from recjobs.manifests.run_store import RunStore
from recjobs.migrations import manifests as migrations
from recjobs.publishing.audit_tables import append_once
from recjobs.sources.erasures import Erasures
from recjobs.storage.output_store import OutputStore, TableSpec

DERIVED_OUTPUTS = TableSpec("derived_outputs", {"output": "An output that publishes a model of this one"})


def link_to_origin(output: OutputStore, origin: OutputStore) -> None:
    """Register first and copy second, so that a concurrent `erase` is either copied or reaches `output` itself."""
    if origin[HISTORIES].exists():  # it may have been moved
        row = pa.table({"output": [output.location]})
        append_once(origin, DERIVED_OUTPUTS, row, F.col("output") == output.location)
        Erasures.read(origin).save(output)


def find_latest_run(runs: RunStore) -> RunManifest | None:
    """Return the live run, or else the last prepared one."""
    return live.run if (live := find_live(runs)) else runs.find_prepared()


def list_derived_outputs(output: OutputStore, run: RunManifest) -> set[str]:
    """Return the locations to which `output`, whose latest run is `run`, has been promoted."""
    registered = (
        {row.output for row in table.read().collect()} if (table := output[DERIVED_OUTPUTS]).exists() else set()
    )
    return registered | migrations.find_promoted_outputs(output.location, run.work_dir)


def open_derived_output(output: OutputStore, run: RunManifest, location: str) -> tuple[RunStore, RunManifest] | None:
    """Return None if `location` was dropped, or reused for another log, in which the same id is another user."""
    if not (derived := find_latest_run(runs := RunStore(OutputStore(output.spark, location)))):
        return None
    root = run.spec.origin[1] if run.spec.origin else output.location
    has_same_events = derived.spec.sources["events"].table == run.spec.sources["events"].table
    return (runs, derived) if has_same_events or (derived.spec.origin and derived.spec.origin[1] == root) else None
