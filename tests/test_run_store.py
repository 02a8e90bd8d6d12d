"""Which run directories a publication deletes. Without Spark."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from recjobs.manifests.run import PublishResult, RunManifest, RunSpec
from recjobs.manifests.run_store import RunStore
from recjobs.runtime import filesystem
from recjobs.storage.lease import JOB_LEASE
from recjobs.storage.output_store import OutputStore
from tests.event_helpers import build_settings


@pytest.fixture
def runs(tmp_path):
    return RunStore(OutputStore(None, str(tmp_path)))


def store_run(runs, age, lease_age=None, **fields):
    """`age` is the time since the run started, and `lease_age` the time since its job's lease expired."""
    now = datetime.now(UTC)
    spec = RunSpec(output=runs.output.location, settings=build_settings(), sources={}, started_at=now - age, **fields)
    run = RunManifest(directory=f"{runs.output.default_work_directory}/{spec.run_id}", spec=spec).save(spec=spec)
    if lease_age is not None:
        filesystem.write_bytes(f"{run.directory}/{JOB_LEASE}", str((now - lease_age).timestamp()).encode())
    return run


@pytest.mark.parametrize(
    ("mode", "age_hours", "lease_age_hours", "expected"),
    [
        pytest.param("evaluate", 1, None, True, id="tune that has just started"),
        pytest.param("evaluate", 48, -1, True, id="tune that has run for days"),
        pytest.param("dry run", 48, 1, True, id="dry run that is suspended"),
        pytest.param("evaluate", 48, 47, False, id="tune that was killed"),
        pytest.param("publish", 1, -1, True, id="older run in progress"),
        pytest.param("publish", 1, 0.5, False, id="older run that was killed"),
    ],
)
def test_a_publication_keeps_the_directory_of_a_running_job(runs, mode, age_hours, lease_age_hours, expected):
    other = store_run(runs, timedelta(hours=age_hours), lease_age_hours and timedelta(hours=lease_age_hours), mode=mode)
    live = store_run(runs, timedelta()).save(result=PublishResult(counts={}))
    runs.delete_expired_runs(live, live)
    assert Path(other.directory).exists() == expected


def test_an_evaluation_does_not_displace_the_prepared_run(runs):
    prepared, _ = store_run(runs, timedelta(hours=2)), store_run(runs, timedelta(hours=1), mode="evaluate")
    runs.delete_expired_runs(store_run(runs, timedelta(), mode="evaluate"), None)
    assert Path(prepared.directory).exists()
