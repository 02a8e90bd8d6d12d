"""The scripts in `jobs/`, through spark-submit with `spark-conf/local.conf`."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests import delta_helpers, synthetic_data
from tests.cluster.launch import ROOT

BIN_DIRECTORY = Path(sys.executable).parent
EVENTS = synthetic_data.to_events(synthetic_data.generate_log())


def submit_job(directory, script):
    """Return the published lists. Both scripts accept the same flags."""
    command = [BIN_DIRECTORY / "spark-submit", "--properties-file", ROOT / "spark-conf/local.conf"]
    command += [ROOT / "jobs" / script, "--events", directory / "events", "--output", "output", "--set=models=trending"]
    env = os.environ | {"PATH": f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}", "SPARK_LOCAL_IP": "127.0.0.1"}
    process = subprocess.run(command, env=env, cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return delta_helpers.to_lists(delta_helpers.read_table(directory / "output/recommendations"))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    directory = tmp_path_factory.mktemp("local")
    delta_helpers.write_table(directory / "events", EVENTS)
    return SimpleNamespace(directory=directory, lists=submit_job(directory, "nightly.py"))


def test_the_nightly_job_publishes_a_list_for_every_user(published):
    assert len(published.lists) == 400


def test_the_refresh_job_adds_a_list_for_a_new_user(published):
    delta_helpers.write_table(published.directory / "events", EVENTS.head(1).assign(user_id=400), "append")
    assert len(submit_job(published.directory, "refresh.py")) == 401
