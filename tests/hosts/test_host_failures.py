"""The nightly job and a refresh, once on a healthy cluster and once while hosts are killed."""

import os
import re
from types import SimpleNamespace

import pytest

from tests import delta_helpers, synthetic_data
from tests.hosts import network
from tests.hosts.cluster import EXECUTOR_CORE_COUNT, SECRET_KEY, run_cluster
from tests.hosts.faults import ID_ASSIGNMENT, RANK_0_TRAINING, RANK_1_TRAINING, SCORING

EVENTS = synthetic_data.to_events(synthetic_data.generate_log())
NEW_EVENTS = synthetic_data.to_events(synthetic_data.generate_log(user_count=20, seed=1)).eval(
    "user_id = user_id + 390"
)
SETTINGS = ['models=["mind"]', "top_n=5", "training.workers=2", "training.max_steps=30"]
SETTINGS += ["training.checkpoint_every=0.001s"]
IMMEDIATELY, NEVER = "", None
NIGHTLY_FAULTS = {ID_ASSIGNMENT: IMMEDIATELY, RANK_0_TRAINING: "was interrupted", RANK_1_TRAINING: NEVER}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if os.geteuid():
        pytest.fail("tests/hosts creates network namespaces, which requires root", pytrace=False)
    with run_cluster(tmp_path_factory.mktemp("hosts")) as running_cluster:
        yield running_cluster


@pytest.fixture(scope="module")
def append_events(cluster, tmp_path_factory):
    """A function that commits rows to the source table, which only the S3 server shares."""
    directory = tmp_path_factory.mktemp("events")

    def append(rows):
        old_paths = set(directory.rglob("*"))
        delta_helpers.write_table(directory, rows, mode="append")
        for path in [*directory.glob("*.parquet"), *directory.glob("_delta_log/*.json")]:  # the commit comes last
            if path not in old_paths:
                cluster.s3.put_file(path, f"lake/events/{path.relative_to(directory)}")

    return append


@pytest.fixture(scope="module")
def read_outcome(cluster, tmp_path_factory):
    """A function that returns a driver's log, and the current rows of its output's tables."""

    def read_table(output, name):
        cluster.s3.get(f"lake/{output}/{name}", str(path := tmp_path_factory.mktemp(output) / name), recursive=True)
        return delta_helpers.read_table(path)

    def read(output, driver, reports):
        driver.kill_processes()  # so that the master frees the executors of `refresh --follow`
        lists = delta_helpers.to_lists(rows := read_table(output, "recommendations"))
        scores = rows.set_index(["user_id", "item_id"]).score.to_dict()
        indices = [sorted(read_table(output, f"{kind}_ids").to_numpy().tolist()) for kind in ("user", "item")]
        return SimpleNamespace(log=driver.read_log(), reports=reports, lists=lists, scores=scores, indices=indices)

    return read


@pytest.fixture(scope="module")
def nightly(cluster, append_events, read_outcome):
    def run_job(output, faults):
        flags = ["--events=s3a://lake/events", f"--output=s3a://lake/{output}", *(f"--set={one}" for one in SETTINGS)]
        driver = cluster.submit(f"run-{output}", "jobs/nightly.py", *flags, "--debug")
        return read_outcome(output, driver, cluster.wait_for_driver(driver, faults=faults))

    append_events(EVENTS)
    return SimpleNamespace(healthy=run_job("healthy", {}), faulty=run_job("faulty", NIGHTLY_FAULTS))


@pytest.fixture(scope="module")
def refresh(cluster, append_events, read_outcome, nightly):
    cluster.start_workers()
    driver = cluster.submit("follow-faulty", "jobs/refresh.py", "--output=s3a://lake/faulty", "--follow", "--debug")
    cluster.wait_for_driver(driver, "Following the source")
    append_events(NEW_EVENTS)
    faulty = read_outcome("faulty", driver, cluster.wait_for_driver(driver, "Refreshed", {SCORING: IMMEDIATELY}))
    driver = cluster.submit("refresh-healthy", "jobs/refresh.py", "--output=s3a://lake/healthy", "--debug")
    return SimpleNamespace(healthy=read_outcome("healthy", driver, cluster.wait_for_driver(driver)), faulty=faulty)


def count_training_hosts(outcome):
    """Return the number of different hosts in each attempt to train."""
    return [len(set(hosts)) for hosts in re.findall(r"Training mind on (\S+) cpu and (\S+) cpu", outcome.log)]


def test_every_user_gets_a_full_list(nightly):
    assert {user: len(items) for user, items in nightly.healthy.lists.items()} == dict.fromkeys(range(400), 5)


def test_the_training_workers_run_on_different_hosts(nightly):
    assert count_training_hosts(nightly.healthy) == [2]


def test_a_host_is_killed_in_id_assignment_and_under_each_training_rank(nightly):
    assert list(nightly.faulty.reports) == list(NIGHTLY_FAULTS)


def test_tasks_can_write_to_neither_a_home_directory_nor_the_installation(nightly):
    reports = nightly.faulty.reports.values()
    assert {(report["uid"], *report["writable_paths"]) for report in reports} == {(network.UID,)}


def test_a_training_task_has_a_thread_for_each_core_of_its_executor(nightly):
    assert nightly.faulty.reports[RANK_0_TRAINING]["thread_count"] == EXECUTOR_CORE_COUNT


def test_training_waits_for_a_replacement_host_and_finishes_on_one_if_none_comes(nightly):
    assert count_training_hosts(nightly.faulty) == [2, 2, 1]


def test_training_resumes_from_the_last_checkpoint(nightly):
    steps = re.findall(r"resuming from the checkpoint at step (\d+)", nightly.faulty.log)
    assert list(map(int, steps)) == pytest.approx([10, 20], abs=1)


def test_host_failures_do_not_change_the_id_maps(nightly):
    assert nightly.faulty.indices == nightly.healthy.indices


def test_host_failures_do_not_change_the_lists_or_their_scores(nightly):
    assert (nightly.faulty.lists, nightly.faulty.scores) == (nightly.healthy.lists, nightly.healthy.scores)


def test_the_secret_key_is_not_logged(nightly):
    assert SECRET_KEY not in nightly.healthy.log + nightly.faulty.log


def test_a_refresh_changes_the_lists_of_the_users_with_new_events(nightly, refresh):
    changed_users = {user for user, items in refresh.healthy.lists.items() if items != nightly.healthy.lists.get(user)}
    assert set(range(400, 410)) < changed_users <= set(NEW_EVENTS.user_id)


def test_a_host_is_killed_while_a_refresh_scores(refresh):
    assert list(refresh.faulty.reports) == [SCORING]


def test_a_host_failure_does_not_change_the_refreshed_lists_or_their_scores(refresh):
    assert (refresh.faulty.lists, refresh.faulty.scores) == (refresh.healthy.lists, refresh.healthy.scores)
