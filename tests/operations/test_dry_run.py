"""A dry run writes no table, and leaves nothing that a later command could publish."""

from types import SimpleNamespace

import pytest

import recjobs
from tests import delta_helpers
from tests.output_capture import run_cli

pytestmark = pytest.mark.xdist_group("dry run")


@pytest.fixture(scope="module")
def dry_runs(published_pipeline):
    """A dry run of each command, with new users, new items and a deleted user in the source."""
    pipeline = published_pipeline.reset()
    observed = SimpleNamespace(versions_before=delta_helpers.get_versions(pipeline.output))
    pipeline.append_events([*range(60), 400], [*range(100, 160), 200], 100)
    pipeline.execute_sql("DELETE FROM EVENTS WHERE user_id = 4")
    observed.run = pipeline.run(dry_run=True)
    pipeline.refresh(dry_run=True)
    observed.promotion = recjobs.publish(pipeline.spark, pipeline.directory / "email", pipeline.output, dry_run=True)
    observed.publish_stdout = run_cli("publish", "--output", pipeline.output).stdout
    observed.versions_after = delta_helpers.get_versions(pipeline.output)
    observed.promoted_versions = delta_helpers.get_versions(pipeline.directory / "email")
    observed.run_directories = {path.name for path in (pipeline.output / "_recjobs").iterdir()}
    return observed


def test_the_gate_checks_the_lists(dry_runs):
    for run in (dry_runs.run, dry_runs.promotion):
        assert run.stage == "trained"
        assert any("sampled users are valid" in check.text for check in run.gate.checks)


def test_a_promotion_under_the_same_rules_has_the_metrics_of_its_origin(published_pipeline, dry_runs):
    assert dry_runs.promotion.get_ndcg().value == pytest.approx(published_pipeline.first_run.get_ndcg().value, rel=0.03)


def test_no_table_is_written(dry_runs):
    assert (dry_runs.versions_after, dry_runs.promoted_versions) == (dry_runs.versions_before, {})


def test_publish_does_not_publish_a_dry_run(published_pipeline, dry_runs):
    assert f"Nothing changed: run {published_pipeline.first_run.run_id}" in dry_runs.publish_stdout


def test_only_the_report_is_kept(published_pipeline, dry_runs):
    assert dry_runs.run_directories == {published_pipeline.first_run.run_id, "reports"}
