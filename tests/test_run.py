"""The batch job end to end, through the Python API."""

import re
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from deltalake import DeltaTable

import recjobs
from recjobs.datasets.histories import to_shard_rows
from recjobs.datasets.history_table import HISTORIES
from recjobs.evaluation import holdout
from recjobs.publishing.tables import list_tables
from recjobs.rank import batch_scoring
from recjobs.rank.model_bundle import ModelReference
from recjobs.storage.output_store import OutputStore
from recjobs.use_cases import get_trained_use_cases
from recjobs.workflows.batch import BatchJob
from recjobs.workflows.training import evaluate_models
from tests import delta_helpers, synthetic_data
from tests.output_capture import capture_output, run_cli
from tests.synthetic_data import DAY, START

EDGE_CASE_IDS = ["007", "7", "5f0c3a1e-9d1b-4c57-8f0e-2b6a7c9d1e3f", "顾客", "o'brien`; --"]
ITEM_IDS = [*EDGE_CASE_IDS, *(f"item {index}" for index in range(len(EDGE_CASE_IDS), 400))]
INELIGIBLE_ITEMS, TRENDING_ITEM, EXPLAINED_USER = ITEM_IDS[30:40], ITEM_IDS[-1], EDGE_CASE_IDS[-1]
TOP_N, ANONYMOUS_EVENT_COUNT = 10, 10_000
OPTIONAL_TABLES = ("erasures", "derived_outputs", *get_trained_use_cases())
TABLES = [spec for spec in list_tables() if spec.name not in OPTIONAL_TABLES]


def generate_events():
    """Return grouped interactions, a user with 300 items, and recent anonymous events on `TRENDING_ITEM`."""
    long_history = pd.DataFrame({"user_id": -1, "item_id": range(300), "time": START + np.arange(300) * 10**9})
    log = pd.concat([synthetic_data.generate_log(user_count=600, group_count=16), long_history])
    user_ids = {-1: "heavy"} | dict(enumerate(EDGE_CASE_IDS))
    log = log.assign(
        user_id=[user_ids.get(user, f"user {user}") for user in log.user_id], item_id=np.take(ITEM_IDS, log.item_id)
    )
    recent_times = START + 100 * DAY - np.arange(ANONYMOUS_EVENT_COUNT) * 10**6
    anonymous = pd.DataFrame({"user_id": None, "item_id": TRENDING_ITEM, "time": recent_times})
    return synthetic_data.to_events(pd.concat([log, anonymous]))


@pytest.fixture(scope="module")
def published(spark, tmp_path_factory):
    """One run of the default blend. Each output table is an attribute."""
    directory, events = tmp_path_factory.mktemp("run") / "with space", generate_events()
    in_stock, output = ~np.isin(ITEM_IDS, INELIGIBLE_ITEMS), directory / "output"
    items = pd.DataFrame({"item_id": ITEM_IDS, "aisle": np.arange(400) // 25, "in_stock": in_stock})
    items["Title"] = items.item_id.str.upper()
    users = pd.DataFrame({"user_id": ["newcomer", "007", "7"], "country": "NL"})
    settings = {
        "events": delta_helpers.write_table(directory / "events", events),
        "items": delta_helpers.write_table(directory / "items", items),
        "users": delta_helpers.write_table(directory / "users", users),
        "output": output,
        "top_n": TOP_N,
        "archive": "30d",
        "rules": {"eligible": "in_stock"},
        "history": {"max_events": 50},
        "training": {"max_steps": 150},
    }
    initial_conf = spark.conf.getAll
    run = recjobs.run(spark, **settings)
    tables = {spec.name: delta_helpers.read_table(output / spec.name) for spec in TABLES}
    return SimpleNamespace(
        events=events,
        settings=settings,
        run=run,
        output=output,
        lists=delta_helpers.to_lists(tables["recommendations"]),
        changed_conf_keys={key for key, _ in spark.conf.getAll.items() ^ initial_conf.items()},
        **tables,
    )


def read_histories(spark, output):
    return OutputStore(spark, str(output))[HISTORIES].read()


def score_users(run, model_name, histories):
    model, item_type = ModelReference(model_name, run.dataset), histories.schema["user_id"].dataType
    return batch_scoring.score_recommendations(histories, model, item_type, TOP_N).toArrow().to_pandas()


def compute_lists(run, histories):
    return delta_helpers.to_lists(score_users(run, "blend", histories))


def test_a_run_does_not_reconfigure_the_session(published):
    set_by_delta = ("spark.databricks.delta.lastCommitVersionInSession", "spark.sql.parquet.fieldId.")
    assert all(key.startswith(set_by_delta) for key in published.changed_conf_keys)


def test_every_user_id_gets_its_own_list(published):
    assert set(published.lists) == {*published.events.user_id.dropna(), "newcomer"} > set(EDGE_CASE_IDS)


def test_every_list_has_top_n_eligible_unseen_items(published):
    seen_items = published.events.groupby("user_id").item_id.agg(set)
    for user, items in published.lists.items():
        assert len(items) == TOP_N
        assert set(items) <= set(ITEM_IDS) - set(INELIGIBLE_ITEMS) - seen_items.get(user, set())


def test_a_truncated_history_keeps_every_seen_item(published):
    history = published.histories.set_index("user_id").loc["heavy"]
    assert (history.item_ids, len(history.seen_indices)) == (ITEM_IDS[250:300], 300)


def test_only_a_user_without_events_gets_the_backfill(published):
    rows = published.recommendations
    assert set(rows.source[rows.user_id == "newcomer"]) == {"trending_backfill"}
    assert set(rows.source[rows.user_id != "newcomer"]) <= set(published.run.data.model_names)


def test_a_user_without_events_gets_the_popular_items(published):
    assert published.lists["newcomer"] == published.popular_items.sort_values("rank").item_id.tolist()[:TOP_N]


def test_anonymous_events_count_toward_popularity(published):
    assert published.popular_items.set_index("rank").item_id[1] == TRENDING_ITEM


def test_popular_items_are_eligible(published):
    assert not published.popular_items.item_id.isin(INELIGIBLE_ITEMS).any()


def test_published_vectors_reproduce_mind_scores(spark, published):
    item_vectors, interests = published.item_vectors.set_index("item_id").vector, published.user_interests
    scores = score_users(published.run, "mind", read_histories(spark, published.output))
    for user in EDGE_CASE_IDS:
        user_vectors, rows = np.stack(interests.vector[interests.user_id == user]), scores[scores.user_id == user]
        actual = (user_vectors @ np.stack(item_vectors[rows.item_id]).T).max(0)
        np.testing.assert_allclose(actual, rows.score, rtol=1e-5)


def test_trending_rows_have_no_reason_and_most_others_have_one(published):
    rows = published.recommendations
    is_trending = rows.source.str.startswith("trending")
    assert rows.because_of[is_trending].isna().all()
    assert rows.because_of[~is_trending].notna().mean() > 0.8


def test_a_reason_is_an_item_of_the_users_history(published):
    rows, events = published.recommendations.dropna(subset="because_of"), published.events
    reasons = set(zip(rows.user_id, rows.because_of, strict=True))
    assert reasons < set(zip(events.user_id, events.item_id, strict=True))


@pytest.fixture(scope="module")
def sections(published):
    """The output of `recjobs explain` for `EXPLAINED_USER`, by section."""
    text = run_cli("explain", "--output", published.output, "--user", EXPLAINED_USER).stdout
    return dict(zip(("history", "interests", "list"), re.split(r"Interests.*|List:", text), strict=True))


class TestExplain:
    def test_history_shows_every_item_with_its_title(self, published, sections):
        for item in published.events.item_id[published.events.user_id == EXPLAINED_USER]:
            assert f"{item.upper()} ({item})" in sections["history"]

    def test_interests_are_numbered(self, sections):
        assert "  1. " in sections["interests"] or "  2. " in sections["interests"]

    def test_list_is_the_published_one_with_reasons(self, published, sections):
        assert re.findall(r"\((.*?)\): from", sections["list"]) == published.lists[EXPLAINED_USER]
        assert "because of" in sections["list"]

    def test_a_user_without_events_is_explained(self, spark, published):
        assert "No events" in recjobs.explain(spark, published.output, "newcomer")

    def test_an_unknown_user_is_rejected(self, spark, published):
        with pytest.raises(recjobs.InputError, match="has no user nobody"):
            recjobs.explain(spark, published.output, "nobody")


def test_similar_items_exclude_the_item_itself_and_ineligible_items(published):
    rows = published.similar_items
    assert (rows.item_id != rows.similar_item_id).all()
    assert not rows.similar_item_id.isin(INELIGIBLE_ITEMS).any()


def test_similar_items_are_in_the_same_group(published):
    rows, groups = published.similar_items, {item: index // 25 for index, item in enumerate(ITEM_IDS)}
    assert (rows.item_id.map(groups) == rows.similar_item_id.map(groups)).mean() > 0.95


def test_the_runs_table_records_the_run(published):
    (row,) = published.runs.itertuples()
    assert (row.run_id, row.outcome, row.model, row.source_version) == (published.run.run_id, "published", "blend", 0)
    assert dict(row.counts)["anonymous events"] == ANONYMOUS_EVENT_COUNT


def test_the_metrics_table_records_every_metric(published):
    values = published.metrics.pivot(index="model", columns="metric", values="value")
    assert set(values.columns) == {"ndcg", "recall", "hit_rate", "mrr", "map", "coverage"}
    assert values.ndcg["mind"] == pytest.approx(published.run.metrics[0].value)


def test_the_blend_outperforms_trending_on_every_metric(published):
    values = published.metrics.pivot(index="model", columns="metric", values="value")
    assert (values.loc["blend"] > 4 * values.loc["trending"]).all()


def test_evaluation_requests_lists_of_top_n_above_blend_candidates(spark, published, monkeypatch):
    run, list_lengths = published.run, {}
    top_n = run.settings.blend.candidates + 1
    run = run.add(spec=run.spec.model_copy(update={"settings": run.settings.model_copy(update={"top_n": top_n})}))

    def record_list_length(shards, model, cutoffs, eligible_count, list_length, with_revenue):
        list_lengths[model.name] = list_length
        return []

    shards = to_shard_rows(read_histories(spark, published.output), run.dataset.split)  # publishing deleted the files
    monkeypatch.setattr(holdout, "evaluate_lists", record_list_length)
    evaluate_models(OutputStore(spark, str(published.output)), run, None, shards)
    assert list_lengths["blend"] == top_n


def test_each_stage_stores_its_record(published):
    names = {path.stem for path in (published.output / "_recjobs" / published.run.run_id).glob("*.json")}
    assert names == {"run", "data", "models", "evaluation", "gate", "result"}


@pytest.mark.parametrize("spec", TABLES, ids=lambda spec: spec.name)
class TestTableMetadata:
    def test_requires_no_reader_feature(self, published, spec):
        assert DeltaTable(published.output / spec.name).protocol().min_reader_version == 1

    def test_has_the_format_property(self, published, spec):
        assert DeltaTable(published.output / spec.name).metadata().configuration["recjobs.format"] == "2"

    def test_has_column_comments(self, published, spec):
        fields = DeltaTable(published.output / spec.name).schema().fields
        expected = {name: comment for name, comment in spec.columns.items() if name not in spec.optional_columns}
        assert {field.name: field.metadata["comment"] for field in fields} == expected


def test_the_publishing_commit_names_the_run(published):
    commit = next(iter(DeltaTable(published.output / "recommendations").history()))
    assert published.run.run_id in commit["userMetadata"]


def test_repeating_a_run_commits_nothing(spark, published, capsys):
    versions = delta_helpers.get_versions(published.output)
    assert recjobs.run(spark, **published.settings).run_id == published.run.run_id
    assert "Nothing changed" in capsys.readouterr().out
    assert delta_helpers.get_versions(published.output) == versions


def test_duplicate_and_reordered_events_give_the_same_lists(spark, published, tmp_path):
    events = published.events
    shuffled = pd.concat([events, events[events.timestamp.dt.day == 3]]).sample(frac=1, random_state=0)
    for start in range(3):
        delta_helpers.write_table(tmp_path / "events", shuffled[start::3], "append")
    recjobs.run(spark, **published.settings | {"events": tmp_path / "events", "output": tmp_path / "output"})
    assert delta_helpers.to_lists(delta_helpers.read_table(tmp_path / "output/recommendations")) == published.lists


def test_lists_are_independent_of_partitioning(spark, published):
    assert compute_lists(published.run, read_histories(spark, published.output).repartition(7)) == published.lists


def test_a_list_is_independent_of_other_users(spark, published):
    history = read_histories(spark, published.output).where("user_id = '007'")
    assert compute_lists(published.run, history) == {"007": published.lists["007"]}


def test_a_rule_that_matches_no_item_is_rejected(spark, published):
    versions = delta_helpers.get_versions(published.output)
    with pytest.raises(recjobs.InputError, match=r"rules\.eligible"):
        recjobs.run(spark, **published.settings | {"rules": {"eligible": "aisle = 99"}})
    assert delta_helpers.get_versions(published.output) == versions


@pytest.fixture(scope="module")
def copy_settings(published, tmp_path_factory):
    """Settings for a copy of the output, and for a copy of the events that has new user and item ids.

    The copy has no `_recjobs` directory, so it finds the original's run through `recjobs.workDirectories`.
    """
    directory = tmp_path_factory.mktemp("copy")
    events = shutil.copytree(published.settings["events"], directory / "events")
    new_events = pd.DataFrame({"user_id": [f"!{index}" for index in range(900)], "item_id": "!", "time": START + DAY})
    delta_helpers.write_table(events, synthetic_data.to_events(new_events), "append")
    output = shutil.copytree(published.output, directory / "output", ignore=shutil.ignore_patterns("_recjobs"))
    return published.settings | {"events": events, "output": output}


@pytest.fixture(scope="module")
def failed_run(spark, published, copy_settings):
    """The state of the copy after a run whose training diverged."""
    output = copy_settings["output"]
    with capture_output() as captured, pytest.raises(recjobs.InputError) as exception_info:
        recjobs.run(spark, **copy_settings, models="mind", mind={"learning_rate": 1e4})
    return SimpleNamespace(
        message=str(exception_info.value),
        stderr=captured.stderr,
        versions=delta_helpers.get_versions(output),
        tables={name: delta_helpers.read_table(output / name) for name in ("runs", "user_ids", "item_ids")},
        live_run_id=recjobs.status(spark, output).run_id,
        live_model_lists=compute_lists(published.run, read_histories(spark, output)),
    )


@pytest.fixture(scope="module")
def refused_run(spark, copy_settings, failed_run):
    """The state of the copy after a run that would give every user the trending items."""
    with pytest.raises(recjobs.GateError) as exception_info:
        recjobs.run(spark, **copy_settings, models="trending")
    return SimpleNamespace(
        message=str(exception_info.value),
        versions=delta_helpers.get_versions(copy_settings["output"]),
        html=recjobs.report(spark, copy_settings["output"]).html,
    )


@pytest.fixture(scope="module")
def forced_run(spark, copy_settings, refused_run):
    """The refused run, repeated with `force`. It is the last change to the copy."""
    with capture_output() as captured:
        run = recjobs.run(spark, **copy_settings, models="trending", force=True)
    return SimpleNamespace(run_id=run.run_id, stderr=captured.stderr, output=copy_settings["output"])


class TestFailedRun:
    def test_reports_the_divergence(self, failed_run):
        assert "diverged" in failed_run.message

    def test_logs_the_changed_setting(self, failed_run):
        assert "mind.learning_rate is 10000.0; in the last run it was" in failed_run.stderr

    def test_leaves_the_original_run_live(self, published, failed_run):
        assert (failed_run.versions["recommendations"], failed_run.live_run_id) == (0, published.run.run_id)

    def test_is_recorded(self, failed_run):
        assert sorted(failed_run.tables["runs"].outcome) == ["failed", "published"]

    @pytest.mark.parametrize("table", ["user_ids", "item_ids"])
    def test_appends_new_ids_and_keeps_existing_indices(self, published, failed_run, table):
        before, after = (dict(rows.to_numpy()) for rows in (getattr(published, table), failed_run.tables[table]))
        assert before.items() < after.items()
        assert sorted(after.values()) == list(range(len(after)))

    def test_does_not_change_the_live_models_lists_for_existing_users(self, published, failed_run):
        assert failed_run.live_model_lists.items() > published.lists.items()


class TestRefusedRun:
    def test_names_the_quality_and_coverage_checks(self, refused_run):
        assert re.search(r"earlier it was .* Coverage", refused_run.message)

    def test_leaves_recommendations_unchanged(self, refused_run):
        assert refused_run.versions["recommendations"] == 0

    def test_has_a_report_with_the_failed_check_and_sample_users(self, refused_run):
        assert re.search(r"Refused.*failed</b> Coverage.*Sample users", refused_run.html, re.DOTALL)


class TestForcedRun:
    def test_resumes_the_refused_run(self, forced_run):
        assert f"Resuming run {forced_run.run_id}" in forced_run.stderr

    def test_is_recorded_as_forced(self, forced_run):
        runs = delta_helpers.read_table(forced_run.output / "runs").set_index(["run_id", "outcome"])
        assert runs.message[forced_run.run_id, "published"].startswith("Forced")

    def test_rewrites_derived_tables(self, forced_run):
        assert set(delta_helpers.read_table(forced_run.output / "popular_items").run_id) == {forced_run.run_id}

    def test_empties_the_tables_of_a_removed_model(self, forced_run):
        assert delta_helpers.read_table(forced_run.output / "user_interests").empty

    def test_deletes_the_directory_of_the_failed_run(self, forced_run):
        assert {path.name for path in (forced_run.output / "_recjobs").iterdir()} == {forced_run.run_id, "reports"}

    def test_is_stored_as_published(self, spark, forced_run):
        assert BatchJob.resume(spark, str(forced_run.output)).run.stage == "published"
