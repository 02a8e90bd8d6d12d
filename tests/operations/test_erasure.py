"""`erase` removes users from an output and its derived outputs for good, although the source still has their events."""

import time
from types import SimpleNamespace

import pandas as pd
import pytest

import recjobs
from recjobs.settings import load_settings
from recjobs.workflows import batch
from tests import delta_helpers
from tests.output_capture import capture_output, run_cli, run_failing_cli
from tests.synthetic_data import DAY, START

ERASED_USERS, RETURNING_USER, DELETED_USER = [0, 3], 3, 9


def find_files_with_users(directory, user_ids):
    """Search every Parquet data file, including those of old versions and of runs."""
    paths = [path for path in directory.rglob("*.parquet") if "_delta_log" not in path.parts]
    return [path for path in paths if pd.read_parquet(path).filter(["user_id"]).isin(user_ids).any(axis=None)]


@pytest.fixture(scope="module")
def erasure(published_pipeline):
    """`erase` on an output with a derived one, and a refresh after a RESTORE, new events and a deletion."""
    pipeline, observed = published_pipeline.reset(), SimpleNamespace()
    spark, derived = pipeline.spark, pipeline.directory / "derived"
    recjobs.publish(spark, derived, pipeline.output)

    def find_tables(user_id):
        return pipeline.find_tables_with_user(user_id) | pipeline.find_tables_with_user(user_id, derived)

    observed.invalid_id = run_failing_cli("erase", "--output", pipeline.output, "--user", 1, "one")
    observed.source_versions = [delta_helpers.get_versions(pipeline.directory)]
    observed.stdout = run_cli("erase", "--output", pipeline.output, "--user", *ERASED_USERS).stdout
    observed.source_versions.append(delta_helpers.get_versions(pipeline.directory))
    observed.tables_after_erase, observed.erasures = (
        set().union(*map(find_tables, ERASED_USERS)),
        pipeline.read_table("erasures"),
    )

    pipeline.execute_sql("RESTORE TABLE RECOMMENDATIONS TO VERSION AS OF 0")
    pipeline.append_events([0], [150], 100)
    pipeline.append_events([RETURNING_USER], [151], (time.time() * 1e6 - START) / DAY)
    pipeline.execute_sql(f"DELETE FROM EVENTS WHERE user_id = {DELETED_USER}")
    pipeline.refresh()
    observed.tables_after_refresh, observed.tables_with_deleted_user = find_tables(0), find_tables(DELETED_USER)
    observed.histories = pipeline.read_histories()
    return observed


@pytest.fixture(scope="module")
def purge(published_pipeline):
    """`erase --purge`, and the next run, which has the published lists as its blocklist."""
    pipeline, observed = published_pipeline.reset(), SimpleNamespace()
    observed.result = recjobs.erase(pipeline.spark, pipeline.output, ERASED_USERS, purge=True)
    observed.files, observed.lists = find_files_with_users(pipeline.output, ERASED_USERS), pipeline.read_lists()
    with capture_output() as observed.run_output:
        observed.run = pipeline.run(rules={"blocked": pipeline.output / "recommendations"})
    observed.lists_after_run, observed.refresh_result = pipeline.read_lists(), pipeline.refresh()
    observed.tables_after_run = pipeline.find_tables_with_user(0)
    observed.run_directories = {path.name for path in (pipeline.output / "_recjobs").iterdir()}
    return observed


@pytest.mark.xdist_group("erasure")
class TestErase:
    def test_an_id_of_another_type_is_refused(self, erasure):
        assert erasure.invalid_id.exit_status == 2
        assert "'one' is not a user id of type bigint" in erasure.invalid_id.stderr

    def test_the_users_leave_every_table_of_both_outputs(self, erasure):
        assert not erasure.tables_after_erase

    def test_the_source_is_not_written(self, erasure):
        assert erasure.source_versions[0] == erasure.source_versions[1]

    def test_each_user_is_recorded_with_a_salt_of_their_own(self, erasure):
        assert erasure.erasures.salt.nunique() == erasure.erasures.user_hash.nunique() == len(ERASED_USERS)

    @pytest.mark.parametrize(
        "location", ["events", "output/user_ids", "derived/histories", "output/histories/_delta_log"]
    )
    def test_the_result_says_where_the_ids_remain(self, erasure, location):
        assert f"/{location}: " in erasure.stdout

    def test_neither_restore_nor_a_late_event_brings_a_user_back(self, erasure):
        assert not erasure.tables_after_refresh

    def test_a_returning_user_has_only_the_events_after_the_erasure(self, erasure):
        assert erasure.histories["seen_items"][RETURNING_USER] == {151}

    def test_a_deletion_from_the_source_reaches_the_derived_output(self, erasure):
        assert not erasure.tables_with_deleted_user


@pytest.mark.xdist_group("purge")
class TestPurge:
    def test_no_data_file_has_the_ids_after_a_purge(self, purge):
        assert purge.files == []

    def test_a_purge_reports_only_the_source_the_logs_and_the_live_models(self, published_pipeline, purge):
        locations = {residue.location for residue in purge.result.remains}
        assert {location for location in locations if not location.endswith(("_delta_log", "_recjobs"))} == {
            str(published_pipeline.events)
        }

    def test_a_purge_keeps_the_other_lists(self, purge):
        assert set(purge.lists) == set(range(400)) - set(ERASED_USERS)

    def test_the_run_after_a_purge_is_cold_and_ignores_the_users(self, purge):
        assert "This is a cold run: users were purged" in purge.run_output.stderr
        assert not purge.tables_after_run

    def test_the_previous_lists_can_be_the_blocklist(self, purge):
        assert not any(set(items) & set(purge.lists[user]) for user, items in purge.lists_after_run.items())

    def test_a_refresh_does_not_block_the_lists_that_the_run_published(self, purge):
        assert not purge.refresh_result.seconds

    def test_lists_from_after_the_cutoff_do_not_change_the_metrics(self, published_pipeline, purge):
        assert purge.run.get_ndcg().value == pytest.approx(published_pipeline.first_run.get_ndcg().value, rel=0.2)

    def test_the_run_after_a_purge_deletes_the_model_that_learned_from_the_users(self, purge):
        assert purge.run_directories == {purge.run.run_id, "reports"}


def test_a_purge_during_prepare_neither_fails_the_run_nor_is_undone(pipeline, monkeypatch):
    def erase_user(*_):
        recjobs.erase(pipeline.spark, pipeline.output, 11, purge=True)

    monkeypatch.setattr(batch, "plan_warm_start", erase_user)
    job = batch.BatchJob.start(pipeline.spark, load_settings(None, pipeline.settings | {"models": "trending"}))
    job.execute("prepare")
    assert not pipeline.find_tables_with_user(11)
    assert job.runs.find_prepared().run_id == job.run.run_id
