"""A command that crashes after any one of its commits, and is then repeated, gives the same output."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event, Lock
from types import SimpleNamespace

import pytest

from recjobs.storage.delta_table import DeltaTable
from tests.operations.pipeline_fixture import TOP_N

COMMITTED_TABLES = {
    "refresh": {"recommendations", "histories", "user_ids", "item_ids", "user_interests", "popular_items"},
    "run": {"recommendations", "histories", "user_ids", "item_ids", "similar_items", "metrics", "runs"},
}


class SimulatedCrash(BaseException):
    """Not an `Exception`, so that no error handler runs."""


def crash_after_each_commit(execute_command):
    """Repeat the command until it succeeds, and return the names of the tables at which it crashed.

    Each attempt crashes after its first commit whose table and method have not caused a crash yet.
    """
    crash_points, lock, crashed = set(), Lock(), Event()

    def inject_crash(commit):
        def commit_and_crash(table, *arguments):
            with lock:  # no concurrent commit may follow the crash
                if not crashed.is_set():
                    commit(table, *arguments)
                    if (crash_point := (table.location.rsplit("/", 1)[1], commit.__name__)) not in crash_points:
                        crash_points.add(crash_point)
                        crashed.set()
                if crashed.is_set():
                    raise SimulatedCrash

        return commit_and_crash

    with pytest.MonkeyPatch.context() as patch:
        for name in ("_write", "_merge"):
            patch.setattr(DeltaTable, name, inject_crash(getattr(DeltaTable, name)))
        while True:
            try:
                execute_command()
                return {table for table, _ in crash_points}
            except SimulatedCrash:
                crashed.clear()


def poll_recommendations(pipeline, stop):
    """Return a summary of each read of the table, until `stop` is set."""
    reads = []
    while not stop.wait(0.5):
        rows = pipeline.read_table()
        is_complete = (rows.groupby("user_id")["rank"].agg(["size", "nunique", "max"]) == TOP_N).all(axis=None)
        run_count, user_count = rows.run_id.nunique(), rows.user_id.nunique()
        reads.append(SimpleNamespace(has_full_lists=is_complete, run_count=run_count, user_count=user_count))
    return reads


def modify_events(pipeline, command):
    pipeline.append_events([*range(60), 400, 401], [*range(100, 160), 200, 201], 100)
    if command == "refresh":
        pipeline.execute_sql("DELETE FROM EVENTS WHERE user_id = 70")


def take_snapshot(pipeline):
    return pipeline.take_snapshot(
        interests=pipeline.read_table("user_interests").sort_values(["user_id", "interest"]).vector.tolist(),
        audit_row_counts={name: len(pipeline.read_table(name)) for name in ("runs", "metrics")},
    )


@pytest.fixture(
    scope="module",
    params=[pytest.param(command, marks=pytest.mark.xdist_group(f"{command} faults")) for command in COMMITTED_TABLES],
)
def recovery(request, published_pipeline):
    """The output after an uninterrupted command (`expected`), and after the same command with crashes (`actual`)."""
    pipeline, command, stop = published_pipeline.reset(), request.param, Event()
    execute_command = getattr(pipeline, command)
    modify_events(pipeline, command)
    execute_command()
    expected = take_snapshot(pipeline)

    modify_events(pipeline.reset(), command)
    with ThreadPoolExecutor() as pool:
        reader = pool.submit(poll_recommendations, pipeline, stop)
        try:
            crash_tables = crash_after_each_commit(execute_command)
        finally:
            stop.set()
    actual, reads = take_snapshot(pipeline), reader.result()
    return SimpleNamespace(command=command, expected=expected, actual=actual, crash_tables=crash_tables, reads=reads)


def test_a_crash_is_injected_at_every_table(recovery):
    assert recovery.crash_tables >= COMMITTED_TABLES[recovery.command]


def test_a_reader_sees_full_lists_of_one_run(recovery):
    assert {(read.has_full_lists, read.run_count) for read in recovery.reads} == {(True, 1)}


def test_a_reader_sees_every_user(recovery):
    """399 users remain between the erasure and the commit."""
    assert {read.user_count for read in recovery.reads} <= {400, 399, len(recovery.expected.lists)}


@pytest.mark.parametrize("field", ["lists", "interests", "audit_row_counts"])
def test_recovery_equals_an_uninterrupted_command(recovery, field):
    assert getattr(recovery.actual, field) == getattr(recovery.expected, field)


def test_recovered_histories_match_the_source(recovery):
    assert recovery.actual.histories == recovery.actual.expected_histories
