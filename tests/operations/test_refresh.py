"""Refreshes, warm runs and rollbacks keep the output consistent with its sources.

Each fixture executes one scenario and records observations. The class after it holds that scenario's tests.
"""

import json
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from deltalake import DeltaTable

import recjobs
from recjobs.publishing import quality_gate
from recjobs.use_cases.base import CheckResult
from tests import delta_helpers
from tests.operations.pipeline_fixture import TOP_N
from tests.output_capture import capture_output, run_cli, run_failing_cli

TABLES_WITH_USER_IDS = {"recommendations", "histories", "user_ids", "user_interests", "item_users", "user_neighbors"}
UNKNOWN_ITEM, BOT = 999, 9999


class RandomEditor:
    """Modifies the event table with every kind of edit, in a random order, and tracks the changed users."""

    def __init__(self, pipeline):
        self._pipeline, self._rng, self._day = pipeline, np.random.default_rng(3), 100
        self.changed_users = set()
        edits = [
            lambda: self._append_events([*self._rng.integers(405, size=12), None, *[7] * 4], self._day),
            lambda: self._append_events(self._rng.integers(405, size=8), self._rng.integers(100)),
            lambda: self._modify_events("DELETE FROM EVENTS"),
            lambda: self._modify_events("UPDATE EVENTS SET item_id = 199 - item_id"),
            lambda: pipeline.execute_sql(f"DELETE FROM EVENTS WHERE user_id = {self._rng.integers(400)}"),
            lambda: DeltaTable(pipeline.events).optimize.compact(),
        ]
        self._edits = iter([edits[index] for _ in range(3) for index in self._rng.permutation(len(edits))])

    def apply_edits(self, count):
        for _ in range(count):
            next(self._edits)()
            self._day += 0.2

    def _append_events(self, user_ids, day):
        self._pipeline.append_events(user_ids, self._rng.integers(203, size=len(user_ids)), day)
        self.changed_users.update(user for user in user_ids if user is not None)

    def _modify_events(self, statement):
        user = self._rng.integers(400)
        self._pipeline.execute_sql(f"{statement} WHERE user_id = {user} AND item_id % 2 = 0")
        self.changed_users.add(user)


@pytest.fixture(scope="module")
def random_edits(published_pipeline):
    """Two runs, three refreshes and a rollback, each after three edits."""
    pipeline = published_pipeline.reset()
    editor, observed = RandomEditor(pipeline), SimpleNamespace(steps={"run": [], "refresh": []})
    for command in ["refresh", "run", "refresh", "rollback", "refresh", "run"]:
        editor.apply_edits(3)
        if command == "rollback":
            observed.restored_run_id = recjobs.rollback(pipeline.spark, pipeline.output).run_id
            continue
        previous_lists, previous_run_id = pipeline.read_lists(), pipeline.get_live().run.run_id
        result = getattr(pipeline, command)()
        snapshot = pipeline.take_snapshot(
            result=result,
            previous_lists=previous_lists,
            previous_run_id=previous_run_id,
            changed_users=set(editor.changed_users),
            expected_lists=pipeline.score_all_users(),
            interest_run_ids=set(pipeline.read_table("user_interests").run_id),
        )
        observed.steps[command].append(snapshot)
        editor.changed_users.clear()
    observed.metric_splits = set(pipeline.read_table("metrics").split)
    return observed


@pytest.mark.xdist_group("random edits")
class TestRandomEdits:
    @pytest.mark.parametrize("command", ["run", "refresh"])
    def test_histories_match_the_source(self, random_edits, command):
        for step in random_edits.steps[command]:
            assert step.histories == step.expected_histories

    @pytest.mark.parametrize("command", ["run", "refresh"])
    def test_tables_hold_rows_of_one_run(self, random_edits, command):
        for step in random_edits.steps[command]:
            assert set(step.rows.run_id) == step.interest_run_ids == {step.result.run_id}

    def test_a_run_starts_from_the_live_run(self, random_edits):
        for step in random_edits.steps["run"]:
            assert step.result.warm_start_run_id == step.previous_run_id

    def test_a_run_equals_a_full_rescoring(self, random_edits):
        for step in random_edits.steps["run"]:
            assert step.lists == step.expected_lists

    def test_a_warm_run_evaluates_the_previous_publication(self, random_edits):
        assert random_edits.metric_splits == {"time", "previous_publication"}

    def test_a_refresh_equals_a_full_rescoring_for_the_changed_users(self, random_edits):
        for step in random_edits.steps["refresh"]:
            assert set(step.lists) == set(step.expected_lists)
            assert all(step.lists[user] == step.expected_lists[user] for user in step.changed_users & set(step.lists))

    def test_a_refresh_rescores_only_the_changed_users(self, random_edits):
        for step in random_edits.steps["refresh"]:
            changed_count = sum(items != step.previous_lists.get(user) for user, items in step.lists.items())
            assert changed_count <= step.result.users < 60

    def test_a_rollback_restores_the_previous_run(self, published_pipeline, random_edits):
        assert random_edits.restored_run_id == published_pipeline.first_run.run_id


@pytest.fixture(scope="module")
def catalog_changes(published_pipeline):
    """Three refreshes: after a change to the items table, after its reversal, and after events on an unknown item."""
    pipeline = published_pipeline.reset()
    observed = SimpleNamespace(
        initial_lists=pipeline.read_lists(), removed_item=pipeline.read_table().item_id.mode()[0]
    )
    pipeline.write_items(out_of_stock=[observed.removed_item], new_count=8)
    pipeline.refresh()
    observed.tables = {
        name: pipeline.read_table(name) for name in ("recommendations", "similar_items", "popular_items")
    }

    pipeline.write_items()
    pipeline.refresh()
    observed.reverted_lists = pipeline.read_lists()

    pipeline.append_events([0] * 197, [item for item in range(200) if item not in (1, 2, 3)], 100)
    pipeline.append_events([None] * 300, UNKNOWN_ITEM, 100.1)
    new_item = pd.DataFrame({"item_id": [UNKNOWN_ITEM], "aisle": 9, "brand": 0, "in_stock": True})
    delta_helpers.write_table(pipeline.items, new_item, "append")
    pipeline.refresh()
    observed.final_lists, observed.final_popular_items = pipeline.read_lists(), pipeline.read_table("popular_items")
    return observed


@pytest.mark.xdist_group("catalog changes")
class TestCatalogChanges:
    @pytest.mark.parametrize(
        ("table", "column"),
        [("recommendations", "item_id"), ("similar_items", "similar_item_id"), ("popular_items", "item_id")],
    )
    def test_an_ineligible_item_is_removed(self, catalog_changes, table, column):
        assert catalog_changes.removed_item not in set(catalog_changes.tables[table][column])

    def test_lists_stay_full_after_a_removal(self, catalog_changes):
        assert (catalog_changes.tables["recommendations"].groupby("user_id").size() == TOP_N).all()

    def test_new_items_are_recommended(self, catalog_changes):
        rows = catalog_changes.tables["recommendations"]
        assert set(rows.item_id[rows.source.isin(["new_items", "trending"])]) == set(range(200, 208))

    def test_reverting_the_items_table_restores_the_lists(self, catalog_changes):
        assert catalog_changes.reverted_lists == catalog_changes.initial_lists

    def test_a_list_shrinks_to_the_unseen_items(self, catalog_changes):
        assert set(catalog_changes.final_lists[0]) <= {1, 2, 3, UNKNOWN_ITEM}

    def test_an_item_that_trends_after_training_is_recommended(self, catalog_changes):
        assert UNKNOWN_ITEM in catalog_changes.final_lists[0]
        assert catalog_changes.final_popular_items.set_index("rank").item_id[1] == UNKNOWN_ITEM


@pytest.fixture(scope="module")
def without_feed(published_pipeline):
    """The event table is recreated without a change feed and without user 5, then appended to, then deleted from."""
    pipeline, observed = published_pipeline.reset(), SimpleNamespace()

    def refresh_and_take_snapshot():
        with capture_output() as captured:
            result = pipeline.refresh()
        return pipeline.take_snapshot(user_count=result.users, stderr=captured.stderr)

    events = delta_helpers.read_table(pipeline.events)
    shutil.rmtree(pipeline.events)
    delta_helpers.write_table(pipeline.events, events[events.user_id != 5])
    pipeline.append_events([6], [150], 100)
    observed.recreation = refresh_and_take_snapshot()
    observed.tables_with_missing_user = pipeline.find_tables_with_user(5)

    pipeline.append_events([6, 400], [151, 151], 100)
    DeltaTable(pipeline.events).optimize.compact()
    observed.append = refresh_and_take_snapshot()

    observed.changed_users = set(delta_helpers.read_table(pipeline.events).query("item_id == 151").user_id)
    pipeline.execute_sql("DELETE FROM EVENTS WHERE user_id = 400 OR item_id = 151")
    DeltaTable(pipeline.events).vacuum(0, dry_run=False, enforce_retention_duration=False)
    observed.source_version_before = DeltaTable(pipeline.events).version()
    observed.deletion, observed.expected_lists = refresh_and_take_snapshot(), pipeline.score_all_users()
    observed.repeated_result = pipeline.refresh()
    observed.source_version_after = DeltaTable(pipeline.events).version()
    return observed


@pytest.mark.xdist_group("without change feed")
class TestWithoutChangeFeed:
    def test_a_recreated_table_rescores_only_the_changed_users(self, without_feed):
        assert without_feed.recreation.user_count == len({5, 6})

    def test_a_user_missing_from_a_recreated_table_is_erased(self, without_feed):
        assert not without_feed.tables_with_missing_user

    def test_an_append_and_a_compaction_rescore_only_the_changed_users(self, without_feed):
        assert without_feed.append.user_count == 2

    def test_a_deletion_rescores_only_the_changed_users(self, without_feed):
        assert without_feed.deletion.user_count == len(without_feed.changed_users)
        assert "no change feed" in without_feed.deletion.stderr
        for user in without_feed.changed_users:
            assert without_feed.deletion.lists.get(user) == without_feed.expected_lists.get(user)

    @pytest.mark.parametrize("change", ["recreation", "append", "deletion"])
    def test_histories_match_the_source(self, without_feed, change):
        snapshot = getattr(without_feed, change)
        assert snapshot.histories == snapshot.expected_histories

    def test_a_repeated_refresh_does_nothing(self, without_feed):
        assert not without_feed.repeated_result.seconds

    def test_a_refresh_does_not_write_to_the_source(self, without_feed):
        assert without_feed.source_version_after == without_feed.source_version_before


@pytest.fixture(scope="module")
def data_loss(published_pipeline):
    """One commit deletes user 3, and the next deletes 300 of the 400 users."""
    pipeline = published_pipeline.reset()
    observed = SimpleNamespace(initial_lists=pipeline.read_lists(), initial_tables=pipeline.find_tables_with_user(3))
    pipeline.execute_sql("DELETE FROM EVENTS WHERE user_id = 3")
    pipeline.execute_sql("DELETE FROM EVENTS WHERE user_id >= 100")
    observed.refusal = run_failing_cli("refresh", "--output", pipeline.output)
    observed.lists, observed.tables = pipeline.read_lists(), pipeline.find_tables_with_user(3)
    with pytest.raises(recjobs.GateError) as exception_info:
        pipeline.run(dry_run=True)
    observed.dry_run_message = str(exception_info.value)
    observed.status = json.loads(run_cli("status", "--output", pipeline.output, "--json").stdout)

    pipeline.refresh(force=True)
    observed.forced_lists, observed.forced_status = pipeline.read_lists(), str(pipeline.get_status())
    return observed


@pytest.mark.xdist_group("data loss")
class TestDataLoss:
    def test_a_refresh_exits_with_status_3(self, data_loss):
        assert data_loss.refusal.exit_status == 3
        assert "The users fell from 400 to" in data_loss.refusal.stderr

    def test_a_refused_refresh_keeps_the_other_lists(self, data_loss):
        assert data_loss.lists == {user: items for user, items in data_loss.initial_lists.items() if user != 3}

    def test_a_refused_refresh_erases_an_individually_deleted_user(self, data_loss):
        assert (data_loss.initial_tables, data_loss.tables) == (TABLES_WITH_USER_IDS, set())

    def test_a_dry_run_fails_the_gate(self, data_loss):
        assert "The users fell" in data_loss.dry_run_message

    def test_status_reports_the_refusal(self, data_loss):
        assert data_loss.status["last_outcome"] == "refresh refused"
        assert "The users fell" in data_loss.status["last_message"]

    def test_status_reports_the_lag_of_the_live_run(self, published_pipeline, data_loss):
        status = data_loss.status
        assert (status["run_id"], status["commits_behind"]) == (published_pipeline.first_run.run_id, 2)
        assert status["newest_event_age_seconds"] > 300 * 86_400 > status["lag_seconds"] > 0

    def test_a_forced_refresh_applies_the_loss(self, data_loss):
        assert len(data_loss.forced_lists) == 99
        assert "lag           none" in data_loss.forced_status


@pytest.fixture(scope="module")
def growth_and_loss(published_pipeline):
    """A refresh adds 600 users and a bot. The bot is deleted and a third of the items withdrawn; then the users."""
    pipeline, observed = published_pipeline.reset(), SimpleNamespace()
    pipeline.append_events([*range(400, 1000), *[BOT] * 20_000], np.arange(20_600) % 200, 50)
    pipeline.refresh()
    pipeline.execute_sql(f"DELETE FROM EVENTS WHERE user_id = {BOT}")
    pipeline.write_items(out_of_stock=range(70))
    pipeline.refresh()
    observed.rows = pipeline.read_table()
    pipeline.execute_sql("DELETE FROM EVENTS WHERE user_id >= 400")
    observed.refusal, observed.final_rows = (
        run_failing_cli("refresh", "--output", pipeline.output),
        pipeline.read_table(),
    )
    return observed


@pytest.mark.xdist_group("growth and loss")
class TestGrowthAndLoss:
    def test_deleting_a_bot_passes_the_gate(self, growth_and_loss):
        assert set(growth_and_loss.rows.user_id) == set(range(1000))

    def test_a_large_withdrawal_reaches_the_lists(self, growth_and_loss):
        assert growth_and_loss.rows.item_id.min() == 70

    def test_losing_the_users_that_a_refresh_added_is_refused(self, growth_and_loss):
        assert growth_and_loss.refusal.exit_status == 3
        assert growth_and_loss.final_rows.user_id.nunique() == 1000


@pytest.fixture(scope="module")
def rollback(published_pipeline):
    """User 4 is deleted before a second run. User 3 is deleted, and an item made ineligible, before its rollback."""
    pipeline = published_pipeline.reset()
    observed = SimpleNamespace(first_run_id=pipeline.first_run.run_id, initial_lists=pipeline.read_lists())
    pipeline.append_events(range(60), range(100, 160), 100)
    pipeline.execute_sql("DELETE FROM EVENTS WHERE user_id = 4")
    observed.second_run_id, observed.tables_with_user_4 = pipeline.run().run_id, pipeline.find_tables_with_user(4)

    pipeline.execute_sql("DELETE FROM EVENTS WHERE user_id = 3")
    observed.removed_item = observed.initial_lists[0][0]
    pipeline.write_items(out_of_stock=[observed.removed_item])
    with pytest.raises(recjobs.InputError) as exception_info:
        recjobs.rollback(pipeline.spark, pipeline.output, "yesterday")
    observed.unknown_run_message = str(exception_info.value)

    run_cli("rollback", "--output", pipeline.output)
    observed.lists, observed.tables_with_user_3 = pipeline.read_lists(), pipeline.find_tables_with_user(3)
    observed.run_ids = {name: set(pipeline.read_table(name).run_id) for name in ("recommendations", "item_vectors")}
    observed.restorable = pipeline.get_status().restorable
    return observed


@pytest.mark.xdist_group("rollback")
class TestRollback:
    def test_a_run_erases_deleted_users(self, rollback):
        assert not rollback.tables_with_user_4

    def test_an_unknown_run_id_is_rejected(self, rollback):
        assert f"Give --to one of {rollback.first_run_id}" in rollback.unknown_run_message

    def test_deleted_users_are_not_restored(self, rollback):
        assert not rollback.tables_with_user_3
        assert 4 not in rollback.lists

    def test_an_ineligible_item_is_replaced(self, rollback):
        assert all(len(items) == TOP_N and rollback.removed_item not in items for items in rollback.lists.values())

    def test_the_other_lists_are_restored_unchanged(self, rollback):
        for user, items in rollback.lists.items():
            assert items == rollback.initial_lists[user] or rollback.removed_item in rollback.initial_lists[user]

    @pytest.mark.parametrize("table", ["recommendations", "item_vectors"])
    def test_tables_hold_rows_of_the_restored_run(self, rollback, table):
        assert rollback.run_ids[table] == {rollback.first_run_id}

    def test_the_replaced_run_is_restorable(self, rollback):
        assert rollback.restorable == [rollback.second_run_id]


def wait_until(condition, background_task, timeout=200):
    deadline = time.monotonic() + timeout
    while not condition():
        assert not background_task.done(), background_task.result()
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.5)


@pytest.fixture(scope="module")
def follower(published_pipeline):
    """`refresh --follow`, concurrent with appended events a run that enables deletion vectors, and a recreation."""
    pipeline, stop = published_pipeline.reset(), Event()
    with ThreadPoolExecutor() as pool:
        refresh_task = pool.submit(pipeline.refresh, follow=True, until=stop)
        try:
            pipeline.append_events([400], [1], 100)
            run_task = pool.submit(pipeline.run, deletion_vectors=True)
            pipeline.append_events([401], [1], 100)
            run = run_task.result()
            pipeline.append_events([402, 9], [1, 1], 100)
            wait_until(lambda: 402 in pipeline.read_lists(), refresh_task)

            events = delta_helpers.read_table(pipeline.events)
            with capture_output():
                shutil.rmtree(pipeline.events)
                delta_helpers.write_table(pipeline.events, events.head(0))
                wait_until(lambda: "Waiting up to" in sys.stderr.getvalue(), refresh_task)
            delta_helpers.write_table(
                pipeline.events, pd.concat([events, events.tail(1).assign(user_id=403)]), "append"
            )
            wait_until(lambda: 403 in pipeline.read_lists(), refresh_task)
        finally:
            stop.set()
        refresh_task.result()
    return pipeline.take_snapshot(
        run_id=run.run_id,
        expected_lists=pipeline.score_all_users(),
        last_operation=pipeline.get_live().head.operation,
        conf_keys=list(pipeline.spark.conf.getAll),
    )


@pytest.mark.xdist_group("follower")
class TestFollower:
    def test_switches_to_the_new_model(self, follower):
        assert set(follower.rows.run_id) == {follower.run_id}

    def test_histories_match_the_source(self, follower):
        assert follower.histories == follower.expected_histories

    def test_equals_a_full_rescoring_for_the_changed_users(self, follower):
        lists, expected = follower.lists, follower.expected_lists
        assert (set(lists), lists[402], lists[9]) == (set(expected), expected[402], expected[9])

    def test_merges_once_deletion_vectors_are_enabled(self, follower):
        assert follower.last_operation == "MERGE"

    def test_leaves_no_transaction_settings_in_the_session(self, follower):
        assert not [key for key in follower.conf_keys if "txn" in key or "userMetadata" in key]


@pytest.fixture(scope="module")
def refused_warm_run(published_pipeline):
    """A warm run whose quality check is mocked to fail, and the run after it."""
    pipeline = published_pipeline.reset()
    observed = SimpleNamespace(initial_lists=pipeline.read_lists())
    pipeline.append_events(range(60), range(100, 160), 100)
    with pytest.MonkeyPatch.context() as patch, capture_output() as observed.output:
        patch.setattr(quality_gate, "check_quality", lambda *_: [CheckResult(passed=False, text="NDCG is too low.")])
        with pytest.raises(recjobs.GateError, match="NDCG is too low"):
            pipeline.run()
    observed.lists = pipeline.read_lists()

    pipeline.append_events([1], [199], 100.5)
    with capture_output() as observed.next_output:
        observed.next_run = pipeline.run()
    return observed


@pytest.mark.xdist_group("refused warm run")
class TestRefusedWarmRun:
    def test_keeps_the_published_lists(self, refused_warm_run):
        assert "Starting from the weights" in refused_warm_run.output.stderr
        assert refused_warm_run.lists == refused_warm_run.initial_lists

    def test_makes_the_next_run_cold(self, refused_warm_run):
        assert refused_warm_run.next_run.warm_start_run_id is None
        assert "the gate refused the last warm run" in refused_warm_run.next_output.stderr
