"""Log cleanup, RESTORE, CLONE and moving the output lose no state."""

import json
import shutil
from types import SimpleNamespace

import pytest

import recjobs
from recjobs.datasets.history_table import HISTORIES
from recjobs.publishing import retention
from recjobs.storage import vacuum
from recjobs.storage.output_store import OutputStore
from recjobs.workflows.batch import BatchJob
from tests import delta_helpers

pytestmark = pytest.mark.xdist_group("maintenance")


@pytest.fixture(scope="module")
def history(published_pipeline):
    """Versions 0, 1 and 2 of `recommendations`: the first run, a second run, and a refresh."""
    pipeline = published_pipeline.reset()
    first_lists = pipeline.read_lists()
    pipeline.append_events(range(60), range(100, 160), 100)
    second_run = pipeline.run()
    pipeline.append_events([1, 2], [198, 199], 100.5)
    pipeline.refresh()
    pipeline.save_state("refreshed")
    return SimpleNamespace(first_id=pipeline.first_run.run_id, second_id=second_run.run_id, first_lists=first_lists)


@pytest.fixture
def pipeline(published_pipeline, history):
    return published_pipeline.reset("refreshed")


def expire_logs(pipeline):
    for name in ("recommendations", "histories", "user_ids", "user_interests"):
        delta_helpers.expire_log(pipeline.spark, pipeline.output / name)


def test_status_survives_log_cleanup(pipeline, history):
    expire_logs(pipeline)
    status = pipeline.get_status()
    assert (status.run_id, status.published_by, status.source_version) == (history.second_id, "refresh", 2)
    assert status.restorable == [history.first_id]


def test_a_refresh_after_log_cleanup_rescores_only_the_changed_users(pipeline):
    expire_logs(pipeline)
    pipeline.append_events([400], [1], 101)
    assert pipeline.refresh().users == 1
    assert 400 in pipeline.read_lists()
    pipeline.assert_histories_match_source()
    assert not pipeline.refresh().seconds


def test_a_rollback_after_log_cleanup_rescores_with_the_earlier_model(pipeline, history):
    expire_logs(pipeline)
    recjobs.rollback(pipeline.spark, pipeline.output)
    assert set(pipeline.read_table().run_id) == {history.first_id}
    assert len(pipeline.read_lists()) == 400


def test_a_rollback_is_still_known_after_log_cleanup(pipeline, history):
    recjobs.rollback(pipeline.spark, pipeline.output)
    expire_logs(pipeline)
    status = pipeline.get_status()
    assert (status.run_id, status.published_by, status.restorable) == (
        history.first_id,
        "rollback",
        [history.second_id],
    )


@pytest.mark.parametrize(("version", "run", "source_version"), [(0, "first_id", 0), (1, "second_id", 1)])
def test_restore_makes_the_restored_publication_live(pipeline, history, version, run, source_version):
    pipeline.execute_sql(f"RESTORE TABLE RECOMMENDATIONS TO VERSION AS OF {version}")
    status = pipeline.get_status()
    assert (status.run_id, status.source_version) == (getattr(history, run), source_version)


def test_a_refresh_after_restore_brings_every_table_to_the_restored_run(pipeline, history):
    pipeline.execute_sql("RESTORE TABLE RECOMMENDATIONS TO VERSION AS OF 0")
    assert pipeline.refresh().users == 60
    for name in ("recommendations", "user_interests", "item_vectors", "item_neighbors"):
        assert set(pipeline.read_table(name).run_id) == {history.first_id}
    pipeline.assert_histories_match_source()


def test_a_clone_is_refreshed_independently_of_the_original(spark, pipeline, history):
    clone, original_lists = pipeline.directory / "clone", pipeline.read_lists()
    for name in ("recommendations", "histories", "user_ids", "item_ids"):
        spark.sql(f"CREATE TABLE delta.`{clone / name}` SHALLOW CLONE delta.`{pipeline.output / name}`")
    pipeline.append_events([400], [1], 101)
    result = recjobs.refresh(spark, clone)
    assert (result.run_id, result.users) == (history.second_id, 1)
    assert spark.read.format("delta").load(str(clone / "recommendations")).where("user_id = 400").count() == 10
    assert (pipeline.read_lists(), pipeline.get_status().source_version) == (original_lists, 2)


def test_a_moved_output_can_be_rolled_back(spark, pipeline, history):
    moved = shutil.move(pipeline.output, pipeline.directory / "moved")
    assert recjobs.status(spark, moved).restorable == [history.first_id]
    recjobs.rollback(spark, moved)
    assert delta_helpers.to_lists(delta_helpers.read_table(moved / "recommendations")) == history.first_lists


def test_a_vacuum_deletes_replaced_lists_but_not_those_that_a_rollback_restores(pipeline, history, monkeypatch):
    for module in (vacuum, retention):
        monkeypatch.setattr(module, "RETAINED_VERSION_COUNT", 1)
    pipeline.append_events([400], [1], 101)
    pipeline.refresh()
    assert len(list((pipeline.output / "recommendations").glob("part-*.parquet"))) == 2
    assert len(list((pipeline.output / "histories").glob("part-*.parquet"))) == 1
    recjobs.rollback(pipeline.spark, pipeline.output)
    assert pipeline.read_lists() == history.first_lists


def test_a_run_that_restore_reverted_stays_restorable(pipeline, history):
    pipeline.execute_sql("RESTORE TABLE RECOMMENDATIONS TO VERSION AS OF 0")
    assert pipeline.get_status().restorable == [history.second_id]


def test_the_report_of_a_clone_is_the_originals(spark, pipeline):
    original, clone = recjobs.report(spark, pipeline.output), pipeline.directory / "clone"
    spark.sql(f"CREATE TABLE delta.`{clone}/recommendations` SHALLOW CLONE delta.`{pipeline.output}/recommendations`")
    assert recjobs.report(spark, clone) == original


def test_a_refresh_without_the_id_maps_is_refused(pipeline):
    shutil.rmtree(pipeline.output / "item_ids")
    pipeline.append_events([400], [1], 101)
    with pytest.raises(recjobs.InputError, match="id maps"):
        pipeline.refresh()
    assert not (pipeline.output / "item_ids").exists()


def test_no_run_is_resumed_after_the_tables_were_dropped(spark, pipeline):
    shutil.rmtree(pipeline.output / "histories")
    with pytest.raises(recjobs.InputError, match="Nothing is prepared"):
        BatchJob.resume(spark, str(pipeline.output))


def test_a_run_is_found_through_the_runs_table(spark, pipeline, history):
    """As for a format 1 run in a custom `work_dir`, which no table property lists."""
    moved = shutil.move(pipeline.output / "_recjobs", pipeline.directory / "work")
    spark.sql(f"UPDATE delta.`{pipeline.output}/runs` SET settings = '{json.dumps({'work_dir': str(moved)})}'")
    assert pipeline.get_status().run_id == history.second_id


def test_erasure_redacts_the_reports_of_every_work_directory(spark, pipeline, history):
    other = pipeline.directory / "earlier work"
    shutil.copytree(pipeline.output / "_recjobs/reports", other / "reports")
    OutputStore(spark, str(pipeline.output), str(other)).record_properties(HISTORIES)
    path = other / f"reports/{history.second_id}.json"
    user_hash = json.loads(path.read_text())["samples"][0]["user_hash"]
    pipeline.execute_sql(f"DELETE FROM EVENTS WHERE xxhash64(user_id) = {user_hash}")
    pipeline.refresh()
    assert str(user_hash) not in path.read_text()


def test_a_refresh_continues_after_a_catalog_upgrades_the_tables(pipeline):
    """Unity Catalog can enable these features on a managed table by itself."""
    features = {"enableDeletionVectors": "true", "checkpointPolicy": "v2", "columnMapping.mode": "name"}
    tables = {name: f"delta.`{pipeline.output / name}`" for name in ("recommendations", "histories", "user_ids")}
    properties = ", ".join(f"'delta.{key}' = '{value}'" for key, value in features.items())
    for table in tables.values():
        pipeline.spark.sql(f"ALTER TABLE {table} SET TBLPROPERTIES ({properties})")
    pipeline.append_events([400], [1], 100)
    assert pipeline.refresh().users == 1
    assert pipeline.spark.table(tables["recommendations"]).where("rank = 1").count() == 401
