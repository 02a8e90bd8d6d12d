"""Sources without history: a view over a Parquet table, a Parquet directory, and a Delta table that is recreated.

The scenario stores its intermediate results in files, as on a cluster.
"""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

import recjobs
from recjobs.runtime import session
from recjobs.storage import materialization
from tests import delta_helpers, synthetic_data
from tests.operations.pipeline_fixture import Pipeline
from tests.output_capture import run_cli

pytestmark = pytest.mark.xdist_group("unversioned sources")

EVENTS = synthetic_data.to_events(synthetic_data.generate_log())
NEW_USER, NEW_ITEM, BLOCKED_USER, UNBLOCKED_USER, ERASED_USER = 400, 200, 10, 11, 12


class UnversionedPipeline(Pipeline):
    def write_events(self, rows):
        """Replace the table's files without Spark, as another engine would."""
        shutil.rmtree(self.events, ignore_errors=True)
        self.events.mkdir()
        rows.to_parquet(self.events / f"part-{len(rows)}.parquet", index=False, coerce_timestamps="us")

    def write_blocked(self, user_id, item_ids):
        (self.directory / "blocked").mkdir(exist_ok=True)
        pd.DataFrame({"user_id": user_id, "item_id": item_ids}).to_parquet(self.directory / "blocked/part.parquet")

    def recreate_items(self):
        shutil.rmtree(self.items, ignore_errors=True)
        self.write_items(new_count=1)


@pytest.fixture(scope="module")
def observed(spark, tmp_path_factory):
    pipeline, observed = UnversionedPipeline(spark, tmp_path_factory.mktemp("unversioned")), SimpleNamespace()
    pipeline.write_events(EVENTS)
    pipeline.recreate_items()
    pipeline.write_blocked(UNBLOCKED_USER, range(200))
    spark.sql(f"CREATE TABLE parquet_events USING parquet LOCATION '{pipeline.events}'")
    spark.sql("CREATE VIEW event_view AS SELECT *, map('a', 1) AS properties, NULL AS unused FROM parquet_events")
    pipeline.settings |= {"events": "event_view", "rules.blocked": pipeline.directory / "blocked", "models": "item_knn"}
    del pipeline.settings["training.max_steps"]

    edited = EVENTS.drop(EVENTS.index[EVENTS.user_id == 1][0])
    edited = pd.concat([edited[edited.user_id != 2], EVENTS.tail(2).assign(user_id=[3, NEW_USER], item_id=NEW_ITEM)])
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(materialization, "_has_executor_storage", lambda rows: False)
        monkeypatch.setattr(session, "has_persistent_catalog", lambda spark: True)
        settings = [f"--set={key}={value}" for key, value in pipeline.settings.items()]
        run_cli("prepare", *settings)
        pipeline.write_events(edited)
        pipeline.write_blocked(BLOCKED_USER, range(100))
        pipeline.recreate_items()
        run_cli("train", "--output", pipeline.output)
        run_cli("publish", "--output", pipeline.output)
        observed.run_lists, observed.stale_status = pipeline.read_lists(), pipeline.get_status()
        observed.refresh, observed.refreshed_lists = pipeline.refresh(), pipeline.read_lists()
        observed.seen_items = pipeline.read_histories()["seen_items"]
        observed.expected_seen_items = edited.groupby("user_id").item_id.agg(set).to_dict()
        pipeline.write_events(edited[::-1])
        observed.repeated_refresh, observed.fresh_status = pipeline.refresh(), pipeline.get_status()

        recjobs.erase(spark, pipeline.output, ERASED_USER)
        pipeline.write_events(edited[1:])
        observed.warm_run = pipeline.run()
        recjobs.rollback(spark, pipeline.output)
        observed.restored_lists = pipeline.read_lists()
        pipeline.write_events(edited)
        observed.refresh_after_rollback = pipeline.refresh()
        observed.runs = delta_helpers.read_table(pipeline.output / "runs")
    observed.work_files = [path for path in Path(pipeline.output, "_recjobs").rglob("*") if path.is_file()]
    spark.sql("DROP VIEW event_view")
    spark.sql("DROP TABLE parquet_events")
    return observed


def test_a_run_publishes_the_sources_as_they_were_when_it_was_prepared(observed):
    assert set(observed.run_lists) == set(range(400))
    assert observed.run_lists[UNBLOCKED_USER] == [NEW_ITEM]


def test_a_refresh_rescores_only_the_users_whose_rows_differ(observed):
    assert observed.refresh.users == len({1, 2, 3, NEW_USER, BLOCKED_USER, UNBLOCKED_USER})


def test_a_refresh_updates_the_histories(observed):
    assert observed.seen_items == observed.expected_seen_items


def test_a_refresh_adds_and_removes_users(observed):
    assert set(observed.refreshed_lists) ^ set(observed.run_lists) == {2, NEW_USER}


def test_a_refresh_applies_the_changed_blocklist(observed):
    assert min(observed.refreshed_lists[BLOCKED_USER]) >= 100
    assert len(observed.refreshed_lists[UNBLOCKED_USER]) == 10


def test_rewriting_the_same_rows_in_another_order_is_no_change(observed):
    assert not observed.repeated_refresh.seconds


def test_status_tells_whether_the_source_has_changed(observed):
    assert (observed.stale_status.commits_behind, observed.fresh_status.commits_behind) == (1, 0)


def test_the_next_run_is_warm(observed):
    assert observed.warm_run.warm_start_run_id == observed.refresh.run_id


def test_a_rollback_restores_the_lists_without_an_erased_user(observed):
    assert observed.restored_lists == {
        user: items for user, items in observed.refreshed_lists.items() if user != ERASED_USER
    }


def test_a_refresh_after_a_rollback_rescores_every_user(observed):
    """The events are again those of the restored lists, but `histories` has the later ones."""
    assert observed.refresh_after_rollback.users is None


def test_the_source_version_is_null(observed):
    assert observed.runs.source_version.isna().all()


def test_no_snapshot_or_temporary_file_outlives_its_command(observed):
    assert not [path for path in observed.work_files if {"sources", "temp"} & set(path.parts)]
