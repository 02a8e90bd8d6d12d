"""The notebooks, the SQL queries, the report and MLflow, on one output schema.

The fixtures modify that schema in the order of this file, so the tests of deletion and expiry come last.
"""

import json
import re
import shutil
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import duckdb
import mlflow
import pandas as pd
import pyarrow as pa
import pytest

import recjobs
from recjobs.runtime import arrow_batches, session
from tests import delta_helpers, synthetic_data
from tests.operations.notebook_runner import ROOT, execute_notebook
from tests.operations.shop_fixture import PLACEMENT_QUERIES
from tests.output_capture import run_cli

QUERIES = {path.stem: path for path in sorted(ROOT.glob("sql/*.sql")) if path.stem not in PLACEMENT_QUERIES}
SCHEMA, TITLE_TEMPLATE = "examples", "<script>alert({})</script> & co"
USER_ID_OFFSET, USER_ID, CLICK_COUNT = 9_900_000, 9_900_003, 14
pytestmark = pytest.mark.xdist_group("examples")


def to_pairs(rows):
    return set(zip(rows.user_id, rows.item_id, strict=True))


@pytest.fixture(scope="module")
def published(spark, tmp_path_factory):
    """A run by the quick start notebook, clicks on its recommendations, and a second run that logs to MLflow."""
    directory = tmp_path_factory.mktemp("examples")
    items = pd.DataFrame({"item_id": range(200), "title": map(TITLE_TEMPLATE.format, range(200))})
    events = synthetic_data.to_events(synthetic_data.generate_log())
    events["user_id"] += USER_ID_OFFSET
    (directory / "config.toml").write_text('models = ["mind"]\ntop_n = 5\narchive = "30d"\ntraining.max_steps = 60\n')
    settings = {
        "events": delta_helpers.write_table(directory / "events", events, feed=True),
        "items": delta_helpers.write_table(directory / "items", items),
        "output": SCHEMA,
        "work_dir": str(directory / "work"),
        "config": str(directory / "config.toml"),
    }
    observed = SimpleNamespace(directory=directory, settings=settings, tracking_uri=f"sqlite:///{directory}/mlflow.db")
    observed.displayed_rows, observed.first_html = execute_notebook(spark, "1_quick_start.py", **settings)
    observed.first_rows = spark.table(f"{SCHEMA}.recommendations").toPandas()
    clicks = observed.first_rows.query("rank <= 2").head(CLICK_COUNT)[["user_id", "item_id"]]
    delta_helpers.write_table(directory / "events", clicks.assign(timestamp=datetime.now(UTC)), "append")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("MLFLOW_TRACKING_URI", observed.tracking_uri)
        patch.setattr(arrow_batches, "ROWS_PER_TASK", 100)  # the 400 users then need four files, like a large log
        observed.run = recjobs.run(spark, **settings)
    observed.rows = spark.table(f"{SCHEMA}.recommendations").toPandas()
    observed.html = recjobs.report(spark, SCHEMA, observed.run.run_id).html
    return observed


@pytest.fixture(scope="module")
def comparison_outputs(spark, published):
    return execute_notebook(spark, "2_compare_models.py", **published.settings, models="item_knn")


def test_quick_start_notebook_shows_lists_and_the_report(published):
    assert len(published.displayed_rows) == 100
    assert "Published" in published.first_html


def test_comparison_notebook_shows_metrics_and_the_report(comparison_outputs):
    metrics, html = comparison_outputs
    assert metrics.model.tolist() == ["item_knn", "trending"]
    assert "Evaluated" in html


@pytest.mark.usefixtures("published")
def test_interests_notebook_shows_interests_and_their_nearest_items(spark):
    explanation, nearest_items = execute_notebook(spark, "3_user_interests.py", output=SCHEMA, user=str(USER_ID))
    assert "\nInterests" in explanation
    assert nearest_items["rank"].tolist()[:5] == [1, 2, 3, 4, 5]


@pytest.mark.usefixtures("comparison_outputs")
def test_operations_notebook_shows_the_status_and_the_runs(spark, published):
    status, runs, _ = execute_notebook(spark, "4_operations.py", output=SCHEMA, action="refresh")
    assert f"live          run {published.run.run_id}" in status
    assert runs.outcome.tolist() == ["evaluated", "published", "published"]


@pytest.fixture(scope="module")
def query_results(spark, published):
    """Each query's Arrow table from Spark and from DuckDB, for `USER_ID` and the most recommended item."""
    output_tables = ("recommendations", "similar_items", "archive", "runs", "metrics")
    tables = {name: spark.table(f"{SCHEMA}.{name}") for name in output_tables}
    tables |= {name: spark.read.format("delta").load(published.settings[name]) for name in ("events", "items")}
    results = SimpleNamespace(item_id=int(published.rows.item_id.mode()[0]), spark={}, duckdb={})
    try:
        with duckdb.connect() as connection:
            for name, rows in tables.items():
                rows.createTempView(name)
                connection.register(name, rows.toArrow())
            for name, path in QUERIES.items():
                query = path.read_text().replace("17850", str(USER_ID)).replace("22423", str(results.item_id))
                results.spark[name], results.duckdb[name] = spark.sql(query).toArrow(), pa.table(connection.sql(query))
    finally:
        for name in tables:
            spark.catalog.dropTempView(name)
    return results


@pytest.mark.parametrize("name", QUERIES)
def test_a_query_gives_the_same_rows_in_spark_and_duckdb(query_results, name):
    assert query_results.duckdb[name].to_pylist() == query_results.spark[name].to_pylist()


def test_user_list_query_returns_titles_in_rank_order(published, query_results):
    expected = list(map(TITLE_TEMPLATE.format, delta_helpers.to_lists(published.rows)[USER_ID]))
    assert query_results.spark["user_list"]["title"].to_pylist() == expected


def test_similar_items_query_returns_top_n_complete_rows(query_results):
    assert len(query_results.spark["similar_items"].drop_null()) == 5


def test_audience_query_returns_the_users_of_an_item(published, query_results):
    expected = set(published.rows.user_id[published.rows.item_id == query_results.item_id])
    assert set(query_results.spark["audience"]["user_id"].to_pylist()) == expected


def test_changes_query_returns_the_pairs_that_entered(published, query_results):
    entered = to_pairs(query_results.spark["changes"].to_pandas().query("what == 'entered'"))
    assert entered == to_pairs(published.rows) - to_pairs(published.first_rows) != set()


def test_quality_query_compares_ndcg_with_trending(query_results):
    first_run = query_results.spark["quality"].to_pylist()[0]
    assert first_run["ndcg"] > first_run["trending"]


def test_clicked_query_attributes_clicks_to_the_live_run(query_results):
    rows = query_results.spark["clicked"].to_pylist()
    assert [(row["recommended"], row["clicked"]) for row in rows] == [(2000, CLICK_COUNT), (2000, 0)]


@pytest.mark.usefixtures("published")
def test_a_user_lookup_reads_one_file(spark):
    rows = spark.table(f"{SCHEMA}.recommendations")
    assert (len(rows.inputFiles()), len(rows.where(f"user_id = {USER_ID}").inputFiles())) == (4, 1)


def test_the_report_escapes_item_titles(published):
    assert "&lt;script&gt;alert(" in published.html


@pytest.mark.parametrize("pattern", [r"<script|<link|src=", r"99000\d\d\b"], ids=["external resource", "user id"])
def test_the_report_omits_external_resources_and_user_ids(published, pattern):
    assert not re.search(pattern, re.sub("<svg.*?</svg>", "", published.html, flags=re.DOTALL))


def test_the_report_shows_sample_users_with_their_interests(published):
    assert published.html.count("<article") == 4
    assert "Interest " in published.html


def test_the_report_shows_the_change_in_event_count(published):
    assert f"+{CLICK_COUNT}" in published.html


def test_the_report_of_a_cold_run_has_every_chart(published):
    assert published.first_html.count("<svg") == 4


def test_a_deleted_report_is_rendered_again(published, tmp_path, monkeypatch):
    monkeypatch.setattr(session, "has_persistent_catalog", lambda _: True)
    shutil.rmtree(published.directory / "work/reports")
    run_cli("report", "--output", SCHEMA, "--into", tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text()
    assert html.partition("Sample users")[2] == published.html.partition("Sample users")[2]


@pytest.fixture(scope="module")
def mlflow_run(published):
    (run,) = mlflow.MlflowClient(published.tracking_uri).search_runs(["0"])
    return run


def test_mlflow_has_the_run_id_and_the_settings(published, mlflow_run):
    assert (mlflow_run.info.run_name, mlflow_run.data.params["top_n"]) == (published.run.run_id, "5")


def test_mlflow_has_the_counts_and_the_metrics(published, mlflow_run):
    assert mlflow_run.data.metrics["count.events"] == published.run.counts["events"]
    assert any(name.endswith("mind.ndcg_at_10") for name in mlflow_run.data.metrics)


def test_mlflow_has_the_report_without_sample_users(published):
    (path,) = published.directory.rglob("artifacts/report.html")
    assert "Published" in path.read_text()
    assert "Sample users" not in path.read_text()


@pytest.fixture(scope="module")
def erasure(spark, published):
    """The state after a refresh that follows the deletion of one of the report's sample users."""
    html_path = Path(recjobs.report(spark, SCHEMA, published.run.run_id).path)
    user_hash = json.loads(html_path.with_suffix(".json").read_text())["samples"][0]["user_hash"]
    user_id = spark.table(f"{SCHEMA}.histories").where(f"xxhash64(user_id) = {user_hash}").first().user_id
    spark.sql(f"DELETE FROM delta.`{published.settings['events']}` WHERE user_id = {user_id}")
    recjobs.refresh(spark, SCHEMA)
    return SimpleNamespace(
        user_hash=user_hash,
        archive_row_count=spark.table(f"{SCHEMA}.archive").count(),
        html=html_path.read_text(),
        content=html_path.with_suffix(".json").read_text(),
    )


def test_erasure_removes_the_user_from_the_archive(erasure):
    assert erasure.archive_row_count == 2 * 399 * 5


def test_erasure_removes_the_user_from_the_report(erasure):
    assert erasure.html.count("<article") == 3
    assert str(erasure.user_hash) not in erasure.content


@pytest.mark.usefixtures("erasure")
def test_archived_lists_expire(spark, published):
    run = recjobs.run(spark, **published.settings, archive="1s")
    assert set(spark.table(f"{SCHEMA}.archive").toPandas().run_id) == {run.run_id}
