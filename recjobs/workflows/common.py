"""Steps that several workflows share."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pyspark.sql import SparkSession

from recjobs.data.petastorm_reader import check_petastorm
from recjobs.manifests.run import RunManifest, RunSpec
from recjobs.manifests.run_store import RunStore
from recjobs.publishing.inputs import read_erasures
from recjobs.publishing.tables import list_tables
from recjobs.runtime.hadoop import configure_filesystems
from recjobs.runtime.preflight import check_task_slots
from recjobs.settings import Settings
from recjobs.sources.versions import pin_versions
from recjobs.storage.delta_conf import TIME_TRAVEL_RETENTION_CHECK, disable_delta_check
from recjobs.storage.output_store import OutputStore
from recjobs.workflows.platform_limits import select_supported_models


@dataclass(frozen=True)
class Flags:
    cold: bool = False
    """Train from scratch, and not from the live run's weights."""
    force: bool = False
    """Proceed although the gate fails."""
    dry_run: bool = False
    """Report the gate's checks, and write no table."""


@contextmanager
def use_session(spark: SparkSession) -> Iterator[None]:
    """The scope of one command."""
    configure_filesystems(spark)
    with disable_delta_check(spark, TIME_TRAVEL_RETENTION_CHECK):
        yield


def start_run(
    spark: SparkSession, settings: Settings, steps: Collection[str], **spec: object
) -> tuple[RunStore, RunManifest]:
    """Check that the platform can run `steps`, check the output, and pin the sources. Nothing is stored yet."""
    select_supported_models(spark, settings, steps)
    check_task_slots(spark, settings.training.workers)
    sources, output = pin_versions(spark, settings.get_source_tables()), OutputStore(spark, settings.output)
    output.initialize(list_tables())
    work_directory = output.resolve_work_directory(settings.work_dir)
    if settings.training.reader == "petastorm":
        check_petastorm(work_directory)
    run_spec = RunSpec.model_validate({"output": output.location, "settings": settings, "sources": sources} | spec)
    erasures = read_erasures(output, run_spec)
    run_spec = run_spec.model_copy(update={"erasure_count": erasures.count, "purge_count": erasures.purge_count} | spec)
    runs = RunStore(OutputStore(spark, output.location, work_directory))
    return runs, RunManifest(directory=f"{work_directory}/{run_spec.run_id}", spec=run_spec)


def start_timer() -> Callable[[], float]:
    """Return a function that gives the seconds since this call."""
    start = time.monotonic()
    return lambda: round(time.monotonic() - start, 2)
