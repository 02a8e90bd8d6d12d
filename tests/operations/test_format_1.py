"""Outputs that the release of format 1 wrote give what that release gives. `format_1/generate.py` describes them."""

import json
import os
import tarfile
from datetime import datetime
from pathlib import Path

import pytest

import recjobs
from recjobs import cli
from recjobs.manifests.run_store import RunStore
from recjobs.publishing.lineage import list_derived_outputs
from recjobs.storage.output_store import OutputStore
from tests import delta_helpers

FIXTURE_DIRECTORY = Path(__file__).with_name("format_1")
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
FIRST_RUN_ID, SECOND_RUN_ID = EXPECTED["run_ids"]
INELIGIBLE_ITEM = 7
pytestmark = pytest.mark.xdist_group("format 1")


@pytest.fixture
def lake(tmp_path):
    """The fixture's files, with the absolute paths in them pointing at this copy."""
    with tarfile.open(FIXTURE_DIRECTORY / "lake.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for path in tmp_path.rglob("*.json"):
        modified_at = path.stat().st_mtime  # Delta's commit time
        path.write_text(path.read_text().replace(EXPECTED["root"], str(tmp_path)))
        os.utime(path, (modified_at, modified_at))
    return tmp_path


def assert_rows_equal(output, expected):
    rows = (
        delta_helpers.read_table(output / "recommendations").query("user_id % 10 == 0").sort_values(["user_id", "rank"])
    )
    actual = json.loads(rows[["user_id", "rank", "item_id", "source", "because_of"]].to_json(orient="values"))
    assert [row[:4] for row in actual] == [row[:4] for row in expected]
    # Format 1 could name the item itself, an ineligible item or a dissimilar one as the reason.
    reasons = [
        (row[4], old[4]) for row, old in zip(actual, expected, strict=True) if old[4] not in (old[2], INELIGIBLE_ITEM)
    ]
    assert all(reason in (old_reason, None) for reason, old_reason in reasons)
    assert sum(reason == old_reason for reason, old_reason in reasons) > 0.9 * len(reasons)
    assert rows.score.tolist() == pytest.approx([row[-1] for row in expected], abs=2e-3)


def test_status_is_unchanged(spark, lake):
    status, expected = recjobs.status(spark, lake / "main"), EXPECTED["status"] | {"source": str(lake / "events")}
    clock_fields = {"newest_event_age_seconds", "source_idle_seconds", "lag_seconds", "published_at"}
    assert status.model_dump(mode="json", exclude=clock_fields) == {
        key: expected[key] for key in expected.keys() - clock_fields
    }
    assert abs(status.published_at - datetime.fromisoformat(expected["published_at"])).total_seconds() < 5


def test_explain_shows_the_same_items(spark, lake):
    def get_item_lines(text):
        return [line.partition(", because of")[0] for line in text.splitlines() if line.startswith(" ")]

    assert get_item_lines(recjobs.explain(spark, lake / "main", 10)) == get_item_lines(EXPECTED["explain"])


@pytest.mark.parametrize("run_id", EXPECTED["run_ids"])
def test_a_stored_report_is_rendered(spark, lake, run_id):
    page = recjobs.report(spark, lake / "main", run_id).html
    assert run_id in page
    assert "ranker fitted on" in page
    assert (page.count("<article"), "Product " in page) == (4, True)


@pytest.mark.parametrize("output", ["main", "email"])
def test_a_refresh_gives_the_same_rows(spark, lake, output):
    expected = EXPECTED[f"refresh_{output}"]
    assert recjobs.refresh(spark, lake / output).users == expected["users"]
    assert_rows_equal(lake / output, expected["rows"])


def test_a_rollback_gives_the_same_rows(spark, lake):
    assert recjobs.rollback(spark, lake / "main").run_id == FIRST_RUN_ID
    assert_rows_equal(lake / "main", EXPECTED["rollback"])
    assert recjobs.status(spark, lake / "main").restorable == [SECOND_RUN_ID]


def test_a_run_with_the_old_defaults_is_warm_and_keeps_the_rollback_history(spark, lake):
    settings = EXPECTED["settings"] | {
        "models": ["mind", "sasrec", "als", "item_knn", "trending"],
        "attributes.text": [],
    }
    settings |= {"mind.loss": "next_event", "trending.hedge": False}
    run = recjobs.run(spark, events=lake / "events", items=lake / "items", output=lake / "main", **settings)
    assert (run.warm_start_run_id, run.model) == (SECOND_RUN_ID, "blend")
    assert recjobs.status(spark, lake / "main").restorable == [SECOND_RUN_ID, FIRST_RUN_ID]


def test_the_gate_compares_with_the_stored_counts(spark, lake):
    spark.sql(f"UPDATE delta.`{lake}/items` SET in_stock = false WHERE item_id >= 10")
    with pytest.raises(recjobs.GateError, match=r"rules\.eligible .* fell from 121 to \d\b"):
        recjobs.refresh(spark, lake / "main")


def test_a_promoted_output_is_found_although_its_origin_has_no_record_of_it(spark, lake):
    runs = RunStore(OutputStore(spark, str(lake / "main")))
    assert list_derived_outputs(runs.output, runs.load(SECOND_RUN_ID)) == {str(lake / "email")}


def test_an_output_whose_log_expired_is_recovered(spark, lake):
    delta_helpers.expire_log(spark, lake / "main/recommendations")
    status = recjobs.status(spark, lake / "main")
    assert (status.run_id, status.restorable) == (SECOND_RUN_ID, [FIRST_RUN_ID])


def test_an_interrupted_run_resumes_from_its_checkpoints(spark, lake, capsys):
    for step in ("train", "publish"):
        cli.main([step, "--output", str(lake / "interrupted")])
    assert capsys.readouterr().err.count("from the checkpoint") == 2
    rows = delta_helpers.read_table(lake / "interrupted/recommendations")
    pairs, expected = set(zip(rows.user_id, rows.item_id, strict=True)), EXPECTED["interrupted"]
    # Training is not bit-exact across CPUs and torch releases.
    assert sum((row[0], row[2]) in pairs for row in expected) > 0.9 * len(expected)
