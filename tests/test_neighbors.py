"""Neighbor sets, `evaluate` and `predict`, through Spark."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import recjobs
from recjobs.data.dataset import Fold
from recjobs.datasets import builder
from recjobs.datasets.profile import SourceProfile
from recjobs.datasets.source_counts import SourceCounts
from tests import delta_helpers, synthetic_data
from tests.event_helpers import build_settings
from tests.output_capture import run_cli
from tests.synthetic_data import DAY, START

POPULAR_ITEM, RARE_ITEM, LATE_ITEM = 900, 901, 950
BOT_USER, SINGLE_EVENT_USER = -1, -2
RARE_ITEM_NEIGHBORS = {902, 903}


@pytest.fixture(scope="module")
def published(spark, tmp_path_factory):
    """Grouped interactions, plus the special ids above. `LATE_ITEM` has events only in the test fold."""
    directory, rng = tmp_path_factory.mktemp("neighbors"), np.random.default_rng(0)
    special_events = [
        {"user_id": range(1000, 6000), "item_id": POPULAR_ITEM, "time": START + rng.integers(70 * DAY, size=5000)},
        {"user_id": BOT_USER, "item_id": range(2000, 5000), "time": START + np.arange(3000)},
        {"user_id": [SINGLE_EVENT_USER, -3, -3, -3], "item_id": [RARE_ITEM, RARE_ITEM, 902, 903], "time": START},
        {"user_id": range(100), "item_id": LATE_ITEM, "time": START + 100 * DAY},
    ]
    log, output = pd.concat([synthetic_data.generate_log(), *map(pd.DataFrame, special_events)]), directory / "output"
    events = delta_helpers.write_table(directory / "events", synthetic_data.to_events(log))
    limits = {"max_events": 100, "users_per_item": 150}
    run = recjobs.run(spark, events=events, output=output, models=["item_knn"], history=limits, top_n=5)
    return SimpleNamespace(log=log, run=run, read_table=lambda name: delta_helpers.read_table(output / name))


def test_item_users_are_limited_per_item_and_per_user(published):
    rows = published.read_table("item_users")
    assert (rows.item_id == POPULAR_ITEM).sum() == 150
    assert (rows.user_id == BOT_USER).sum() == 100


def test_item_users_have_every_pair_within_the_limits(published):
    stored_pairs, source_pairs = (
        set(zip(rows.user_id, rows.item_id, strict=True))
        for rows in (published.read_table("item_users"), published.log)
    )
    assert stored_pairs < source_pairs
    assert all(item == POPULAR_ITEM or user == BOT_USER for user, item in source_pairs - stored_pairs)


def test_item_neighbors_are_in_the_same_group(published):
    rows = published.read_table("item_neighbors")
    rows = rows[(rows.item_id < 200) & (rows.neighbor_id != LATE_ITEM)]
    assert (rows.item_id // 25 == rows.neighbor_id // 25).all()


def test_user_neighbors_are_other_users_of_the_same_group(published):
    rows, log = published.read_table("user_neighbors"), published.log
    groups = log[log.item_id < 200].groupby("user_id").item_id.first() // 25
    rows = rows[rows.user_id.isin(groups.index) & (rows["rank"] <= 5)]
    assert len(rows) == 400 * 5
    assert (rows.user_id != rows.neighbor_id).all()
    assert (rows.user_id.map(groups) == rows.neighbor_id.map(groups)).all()


def test_similar_items_are_the_item_neighbors(published):
    rows = published.read_table("similar_items")
    assert set(rows.similar_item_id[rows.item_id == RARE_ITEM]) == RARE_ITEM_NEIGHBORS


def test_every_list_is_full(published):
    assert all(len(items) == 5 for items in delta_helpers.to_lists(published.read_table("recommendations")).values())


def test_a_list_with_too_few_neighbors_is_backfilled(published):
    rows = published.read_table("recommendations")
    rows = rows[rows.user_id == SINGLE_EVENT_USER].sort_values("rank")
    assert set(rows.item_id[:2]) == RARE_ITEM_NEIGHBORS
    assert rows.source.tolist() == ["item_knn"] * 2 + ["trending_backfill"] * 3


@pytest.mark.parametrize(("last_fold", "is_known"), [(Fold.VALIDATION, False), (Fold.TEST, True)])
def test_test_fold_events_are_only_in_the_test_catalog(published, last_fold, is_known):
    catalog = published.run.dataset.read_catalog(last_fold, neighbors=True)
    index = catalog.ids.to_pylist().index(LATE_ITEM)
    statistics = [catalog.counts[index], catalog.trends[:, index].sum(), len(catalog.item_users.users[index])]
    assert [value > 0 for value in statistics] == [is_known] * 3
    assert (index in catalog.item_neighbors.indices) == is_known


@pytest.fixture(scope="module")
def evaluation(spark, tmp_path_factory):
    directory = tmp_path_factory.mktemp("evaluate")
    log = synthetic_data.add_ratings(synthetic_data.generate_log(events_per_user=20), 0.5, 10)
    events, output = (
        delta_helpers.write_table(directory / "events", synthetic_data.to_events(log)),
        directory / "output",
    )
    overrides = ["models=[rbm,user_knn,als]", "evaluation.split=random", "columns.rating=rating"]
    overrides += ["rbm.learning_rate=0.05", "training.max_steps=200"]
    result = run_cli("evaluate", "--events", events, "--output", output, *(f"--set={pair}" for pair in overrides))
    metrics = delta_helpers.read_table(output / "metrics").set_index(["metric", "model"])
    return SimpleNamespace(stdout=result.stdout, output=output, metrics=metrics)


def test_evaluate_publishes_nothing(evaluation):
    assert set(delta_helpers.get_versions(evaluation.output)) == {"runs", "metrics"}


def test_evaluate_deletes_its_run_directory(evaluation):
    assert [path.name for path in (evaluation.output / "_recjobs").iterdir()] == ["reports"]


def test_evaluate_reports_rating_errors(evaluation):
    values = evaluation.metrics.value
    assert "RMSE" in evaluation.stdout
    assert values["mae", "rbm"] < values["rmse", "rbm"] < 2  # predicting the mean gives 4.75


@pytest.mark.parametrize("model", ["als", "user_knn"])
def test_evaluate_separates_a_model_from_trending(evaluation, model):
    assert evaluation.metrics.low["ndcg", model] > evaluation.metrics.high["ndcg", "trending"]


def test_evaluate_records_each_models_duration(evaluation):
    assert (evaluation.metrics.seconds > 0).all()


@pytest.fixture(scope="module")
def predictions(spark, tmp_path_factory):
    """For one held-out pair per user, and for an unknown user and an unknown item, whose `rating` is null."""
    directory = tmp_path_factory.mktemp("predict")
    log = synthetic_data.add_ratings(synthetic_data.generate_log(events_per_user=20))
    held_out, output = log.groupby("user_id").head(1), directory / "output"
    events = delta_helpers.write_table(directory / "events", synthetic_data.to_events(log.drop(held_out.index)))
    settings = {"models": "rbm", "rbm": {"form": "ratings", "learning_rate": 0.05}, "columns": {"rating": "rating"}}
    recjobs.run(spark, events=events, output=output, training={"max_steps": 200}, **settings)
    unknown_pairs = pd.DataFrame({"user_id": [9999, 1], "item_id": [1, 9999], "time": 0})
    pairs = delta_helpers.write_table(directory / "pairs", pd.concat([held_out, unknown_pairs]))
    run_cli("predict", "--output", output, "--pairs", pairs, "--into", directory / "predictions")
    return delta_helpers.read_table(directory / "predictions")


def test_predict_returns_every_pair(predictions):
    assert len(predictions) == 402


def test_a_prediction_is_null_only_for_an_unknown_id(predictions):
    assert (predictions.predicted_rating.isna() == predictions.rating.isna()).all()


def test_predictions_are_close_to_held_out_ratings(predictions):
    assert (predictions.predicted_rating - predictions.rating).abs().mean() < 0.7


def test_a_requested_model_over_its_user_limit_is_rejected(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "MAX_STORED_USERS", 399)
    events = delta_helpers.write_table(tmp_path / "events", synthetic_data.to_events(synthetic_data.generate_log()))
    with pytest.raises(recjobs.InputError, match="cmn holds every user in memory, and is limited to 399 users"):
        recjobs.run(spark, events=events, output=tmp_path / "output", models=["cmn"])


def test_a_default_model_over_its_user_limit_is_skipped():
    counts = SourceCounts(events=400, users=builder.MAX_STORED_USERS + 1, items=400)
    settings = build_settings()
    spec = builder.plan_dataset("-", None, SourceProfile.model_construct(counts=counts), settings, settings.models)
    assert set(settings.models) - set(spec.model_names) == {"als"}
