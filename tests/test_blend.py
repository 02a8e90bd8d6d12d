"""The blend and its ranker, on synthetic logs and without Spark."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from recjobs.data.catalog import MAX_FIELDS, ItemRules
from recjobs.data.dataset import Fold
from recjobs.data.histories import Histories
from recjobs.data.history_tensors import HistoryTensors
from recjobs.errors import InputError
from recjobs.migrations.keys import FORMAT
from recjobs.migrations.ranker import upgrade_ranker
from recjobs.models import MODELS
from recjobs.models.serialization import load_model
from recjobs.rank.blend import SOURCES
from recjobs.rank.conditional_logit import ConditionalLogit
from recjobs.rank.features import OPTIONAL_FEATURES, list_feature_names
from recjobs.rank.ranker import Ranker, Tree
from recjobs.rank.rules import BACKFILL
from recjobs.rank.scoring_pipeline import build_pipeline
from recjobs.runtime.worker import CPU
from tests import synthetic_data
from tests.synthetic_data import DAY, START, get_first_item_groups, load_recommender, measure_ndcg

RETRIEVERS = ("als", "item_knn", "trending")
FORMAT_1_FEATURES = [  # every name that format 1 can store, apart from the models', in the order of computation
    *("trend 0.0625", "trend 0.25", "trend 1", "trend 4", "trend 16", "popularity", "rise", "slow rise"),
    *("item age", "item idle", "item weight", "item rating", "history", "user idle", "activity", "span"),
    *("taste for novelty", "usual popularity", "usual slow rise", "usual item age", "met", "met lately"),
    *("popularity gap", "age gap", "age at last visit", "launched since"),
    *("user idle x trend", "history x trend", "novelty x age"),
    *("like the history", "like the last visit", "like the recent", "like the disliked", "affinity", "new"),
]


def train_blend(directory, log, retrievers=RETRIEVERS, **options):
    dataset = synthetic_data.write_dataset(directory, log, users_per_item=1000, **options)
    for name in retrievers:
        synthetic_data.train_model(dataset, name, **{"training.max_steps": 60})
    return dataset, synthetic_data.train_model(dataset, "blend", models=list(retrievers))


def read_users(dataset):
    return dataset.read_shard(0).get_histories(Fold.TEST)


def keep_positive(users):
    return HistoryTensors.from_histories(users, CPU).keep_positive()


def is_seen(users, items):
    return users.seen.contains(np.arange(len(users))[:, None], items)


@pytest.fixture(scope="module")
def news_run(tmp_path_factory):
    """Four sections publish two items a day, read for a few days. Prediction needs both preference and trend."""
    rng, event_count = np.random.default_rng(0), 30_000
    users, days = rng.integers(1500, size=event_count), rng.uniform(0, 100, event_count)
    publication_days = (days - rng.exponential(12, event_count)).clip(0).astype(int)
    items = publication_days * 8 + users % 4 * 2 + rng.integers(2, size=event_count)
    log = pd.DataFrame({"user_id": users, "item_id": items, "time": START + (days * DAY).astype(int)})
    return train_blend(tmp_path_factory.mktemp("news"), log, ("mind", *RETRIEVERS))


@pytest.fixture(scope="module")
def news_pipeline(news_run):
    return load_recommender(news_run[0], "blend")


@pytest.fixture(scope="module")
def news_users(news_run):
    return read_users(news_run[0])


@pytest.fixture(scope="module")
def news_lists(news_pipeline, news_users):
    return news_pipeline.recommend(news_users, 70)


def test_blend_outperforms_every_retriever(news_run):
    dataset, result = news_run
    assert "ranker fitted" in result.choice
    assert measure_ndcg(dataset, "blend") > 1.05 * max(measure_ndcg(dataset, name) for name in result.retrievers)


def test_training_reports_the_latency_of_each_retriever(news_run):
    assert all(contribution.milliseconds > 0 for contribution in news_run[1].retrievers.values())


def test_list_is_independent_of_the_batch(news_pipeline, news_users):
    batch = news_pipeline.recommend(news_users, 20)
    for row in range(0, len(news_users), 50):
        single = news_pipeline.recommend(news_users.take(np.array([row])), 20)
        for name in ("items", "scores", "sources"):
            assert getattr(single, name)[0].tolist() == getattr(batch, name)[row].tolist()


def test_seen_items_are_excluded(news_users, news_lists):
    assert not is_seen(news_users, news_lists.items).any()


def test_sources_are_retrievers_of_the_ranker(news_run, news_lists):
    sources = {SOURCES[index] for index in np.unique(news_lists.sources)}
    assert sources <= set(Ranker.load(news_run[0], Fold.TEST).retrievers)


def test_reasons_are_history_items_except_for_trending(news_pipeline, news_users, news_lists):
    reasons = news_pipeline.find_reasons(news_users, news_lists)
    is_trending = news_lists.sources == SOURCES.index("trending")
    assert (is_seen(news_users, reasons) == (reasons >= 0)).all()
    assert (reasons[is_trending] < 0).all()
    assert (reasons[~is_trending] >= 0).mean() > 0.8


def test_new_user_gets_a_personalized_list(news_pipeline):
    items = news_pipeline.recommend(Histories.for_anonymous_user([722, 731, 5000]), 5).items
    assert (items % 8 // 2 == 1).mean() >= 0.8


@pytest.mark.parametrize("history", [[], [5000]])
def test_user_without_known_items_gets_the_backfill(news_pipeline, history):
    assert (news_pipeline.recommend(Histories.for_anonymous_user(history), 5).sources == BACKFILL).all()


def test_test_fold_affects_only_the_published_ranker(tmp_path):
    log = synthetic_data.generate_log(user_count=600)
    modified_log = log.assign(item_id=log.item_id.where(log.time < START + 90 * DAY, (log.item_id + 1) % 200))
    original, _ = train_blend(tmp_path / "original", log)
    modified, _ = train_blend(tmp_path / "modified", modified_log)
    assert Ranker.load(original, Fold.VALIDATION).tree_ensemble.trees
    assert Ranker.load(original, Fold.VALIDATION) == Ranker.load(modified, Fold.VALIDATION)
    assert Ranker.load(original, Fold.TEST) != Ranker.load(modified, Fold.TEST)


def test_retriever_without_gain_is_dropped(tmp_path):
    dataset, result = train_blend(tmp_path, synthetic_data.generate_log(user_count=3000), ("item_knn", "trending"))
    is_used = {name: contribution.used for name, contribution in result.retrievers.items()}
    assert is_used == {"item_knn": True, "trending": False}
    assert result.retrievers["trending"].describe("trending") in result.describe()
    assert Ranker.load(dataset, Fold.TEST).retrievers == ["item_knn"]


def test_ranker_worse_than_a_retriever_is_replaced_by_it(tmp_path, monkeypatch):
    compute_weights = ConditionalLogit.compute_weights

    def negate_weights(logit, excluded=None):
        """Retriever selection, which passes `excluded`, gets the true weights."""
        sign = -1 if excluded is None else 1
        return {name: sign * weight for name, weight in compute_weights(logit, excluded).items()}

    monkeypatch.setattr(ConditionalLogit, "compute_weights", negate_weights)
    dataset, result = train_blend(tmp_path, synthetic_data.generate_log(user_count=600))
    (best_model,) = Ranker.load(dataset, Fold.VALIDATION).retrievers
    assert "beat the ranker" in result.choice
    assert measure_ndcg(dataset, "blend") == measure_ndcg(dataset, best_model) > 3 * measure_ndcg(dataset, "trending")


def test_small_log_falls_back_to_rank_fusion(tmp_path):
    dataset, result = train_blend(tmp_path, synthetic_data.generate_log(user_count=50, group_count=3))
    users = read_users(dataset)
    assert "fused" in result.choice
    items = load_recommender(dataset, "blend").recommend(users, 5).items
    assert (items // 25 == get_first_item_groups(users)).mean() > 0.95


@pytest.fixture(scope="module", params=[60, 600])
def cold_start(request, tmp_path_factory):
    """Items 100 to 103 have no events and the attribute of one group each. No fold has an item launch."""
    dataset, _ = train_blend(
        tmp_path_factory.mktemp("cold_start"),
        synthetic_data.generate_log(user_count=request.param, group_count=4),
        item_tokens=lambda item: [MAX_FIELDS * (item // 25 if item < 100 else item % 100)],
        new_items=4,
    )
    pipeline, users = load_recommender(dataset, "blend"), read_users(dataset)
    return pipeline, users, pipeline.recommend(users, 15)


def test_new_item_is_recommended_to_users_of_its_group(cold_start):
    _, users, batch = cold_start
    is_new = batch.items >= 100
    assert is_new.any(1).mean() > 0.9
    assert (batch.items - 100 == get_first_item_groups(users))[is_new].all()


def test_new_item_has_the_source_new_items(cold_start):
    _, _, batch = cold_start
    assert ((batch.items >= 100) == (batch.sources == SOURCES.index("new_items"))).all()


def test_reason_for_a_new_item_shares_its_attribute(cold_start):
    pipeline, users, batch = cold_start
    reasons = pipeline.find_reasons(users, batch)
    assert (reasons // 25 == get_first_item_groups(users))[batch.items >= 100].all()


def test_new_items_rank_first_where_users_prefer_them(tmp_path):
    """Every ten days each of four groups gets five items, and only those have events. The next 20 are in `items`."""
    rng, event_count = np.random.default_rng(0), 8000
    user_ids, days = rng.integers(600, size=event_count), rng.uniform(0, 100, event_count)
    item_ids = days.astype(int) // 10 * 20 + user_ids % 4 * 5 + rng.integers(5, size=event_count)
    log = pd.DataFrame({"user_id": user_ids, "item_id": item_ids, "time": START + (days * DAY).astype(int)})
    dataset, _ = train_blend(tmp_path, log, item_tokens=lambda item: [MAX_FIELDS * (item % 20 // 5)], new_items=20)
    users = read_users(dataset)
    items = load_recommender(dataset, "blend").recommend(users, 5).items
    assert (items // 5 == 40 + users.users[:, None] % 4).mean() > 0.9


def test_launches_of_the_validation_fold_alone_train_the_published_ranker(tmp_path):
    log = synthetic_data.generate_log(user_count=600, group_count=4)
    log = log[(log.item_id % 25 > 3) | (log.time > START + 80 * DAY)]
    dataset, _ = train_blend(tmp_path, log, item_tokens=lambda item: [MAX_FIELDS * (item // 25)])
    assert Ranker.load(dataset, Fold.TEST).ranks_new_items


def generate_weighted_log(weight):
    """Each user has 6 events of weight 1 in one group, and 9 events of `weight` in another."""
    primary, secondary = (
        synthetic_data.generate_log(events_per_user=6),
        synthetic_data.generate_log(events_per_user=9, seed=1),
    )
    primary_groups = primary.groupby("user_id").item_id.first() // 25
    secondary = secondary[secondary.item_id // 25 != secondary.user_id.map(primary_groups)]
    return pd.concat([primary.assign(weight=1.0), secondary.assign(weight=weight)])


@pytest.mark.parametrize("name", ["blend", "als", "item_knn", "mind", "sasrec", "rbm"])
@pytest.mark.parametrize("weight", [-1, 0.1])
def test_low_and_negative_weights_do_not_dominate(tmp_path, name, weight):
    if name == "blend":
        dataset, _ = train_blend(tmp_path, generate_weighted_log(weight))
    else:
        dataset = synthetic_data.write_dataset(tmp_path, generate_weighted_log(weight), users_per_item=1000)
        synthetic_data.train_model(dataset, name, **{"training.max_steps": 100})
    users = read_users(dataset)
    items = load_recommender(dataset, name).recommend(users, 5).items
    assert (items // 25 == get_first_item_groups(users.where(users.weights == 1))).mean() > 0.85
    assert not is_seen(users, items).any()


def test_negative_events_are_not_ground_truth(tmp_path):
    dataset = synthetic_data.write_dataset(tmp_path, generate_weighted_log(-1))
    _, truth = dataset.read_shard(0).build_eval_queries(Fold.TEST)
    assert truth.values.size < 0.6 * (read_users(dataset).folds == Fold.TEST).sum()


def test_negative_event_cancels_earlier_positives_of_its_item():
    user = replace(Histories.for_anonymous_user([1, 2, 1, 3, 2, 3]), weights=np.array([4, -1, -1, 4, 1, 0], np.float32))
    assert keep_positive(user).items.values.tolist() == [3, 2]


def test_view_after_a_return_does_not_restore_the_purchase():
    user = replace(Histories.for_anonymous_user([1, 1, 1]), weights=np.array([4, -1, 0.5], np.float32))
    assert keep_positive(user).weights.tolist() == [0.5]


@pytest.mark.parametrize(
    ("weights_by_day", "expected_targets", "expected_input"),
    [
        pytest.param({81: 4, 82: -1}, [], False, id="returned in the fold"),
        pytest.param({81: 4, 91: -1}, [1], True, id="returned in a later fold"),
        pytest.param({81: 4, 82: -1, 83: 4}, [1], True, id="purchased again"),
    ],
)
def test_return_cancels_a_purchase_as_of_its_fold(tmp_path, weights_by_day, expected_targets, expected_input):
    rows = [(0, 0, START, 1.0), *((0, 1, START + day * DAY, weight) for day, weight in weights_by_day.items())]
    log = pd.DataFrame(rows, columns=["user_id", "item_id", "time", "weight"])
    shard = synthetic_data.write_dataset(tmp_path, log, shards=1).read_shard(0)
    assert shard.build_eval_queries(Fold.VALIDATION)[1].values.tolist() == expected_targets
    assert (1 in keep_positive(shard.get_histories(Fold.VALIDATION)).items.values) == expected_input


def create_format_1_ranker(retrievers):
    model_features = [f"{model}: {name}" for model in retrievers for name in ("place", "score", "lead", "share")]
    return {
        "members": retrievers,
        "depth": 50,
        "weights": {name: float(i) for i, name in enumerate(FORMAT_1_FEATURES + model_features)},
        "forest": {"trees": [{"splits": [[1, 0.5, 2**32 - 2]], "leaves": [-1.0, 1.0]}]},
        "ranks_new": True,
    }


@pytest.fixture(scope="module")
def full_dataset(tmp_path_factory):
    """Has ratings and item attributes."""
    log, directory = (
        synthetic_data.add_ratings(synthetic_data.generate_log(user_count=60)),
        tmp_path_factory.mktemp("full"),
    )
    dataset = synthetic_data.write_dataset(directory, log, item_tokens=lambda item: [0], users_per_item=100)
    synthetic_data.train_model(dataset, "item_knn")
    return dataset


def load_document(dataset, document):
    Path(dataset.get_model_path("blend", Fold.TEST, "json")).write_text(json.dumps(document))
    return Ranker.load(dataset, Fold.TEST)


def test_every_format_1_feature_migrates_to_a_distinct_known_feature():
    document = create_format_1_ranker(list(MODELS))
    weights = upgrade_ranker(document)["weights"]
    assert set(weights) == list_feature_names(list(MODELS)) - {"profile_similarity", "log_profile_similarity"}
    assert list(weights.values()) == list(document["weights"].values())


def test_migrated_features_are_the_collected_features_in_order(full_dataset):
    ranker = load_document(full_dataset, create_format_1_ranker(["item_knn"]))
    model = load_model("item_knn", full_dataset, Fold.TEST)
    catalog = replace(model.catalog, rules=ItemRules(spans=np.full(full_dataset.item_count, 86_400)))
    pipeline = build_pipeline({"item_knn": model}, catalog, ranker)
    _, features = pipeline.scorer.collect_candidates(pipeline.upload(read_users(full_dataset)), 10)
    assert list(features) == list(ranker.weights)


def test_format_1_fields_are_converted_on_load(full_dataset):
    ranker = load_document(full_dataset, create_format_1_ranker(["als"]))
    assert (ranker.format, ranker.retrievers, ranker.depth, ranker.ranks_new_items) == (FORMAT, ["als"], 50, True)
    assert ranker.tree_ensemble.trees == [Tree(splits=[(1, 0.5, 2**32 - 2)], leaves=[-1, 1])]


def test_saved_ranker_loads_unchanged(full_dataset):
    ranker = Ranker(retrievers=["als"], depth=5, weights={"als.rank": 0.1, "trend_1": -1e-9})
    ranker.save(full_dataset, Fold.TEST)
    assert Ranker.load(full_dataset, Fold.TEST) == ranker


@pytest.mark.parametrize("name", ["item_price", "als.price", "mind.rank", "als: place"])
def test_unknown_feature_is_rejected_on_load(full_dataset, name):
    with pytest.raises(InputError, match=f"unknown features: {name}.*recjobs run"):
        load_document(full_dataset, {"format": FORMAT, "retrievers": ["als"], "depth": 5, "weights": {name: 1}})


def test_newer_format_is_rejected_on_load(full_dataset):
    with pytest.raises(InputError, match=f"format {FORMAT + 1}.*Upgrade"):
        load_document(full_dataset, {"format": FORMAT + 1})


def score_popularities(ranker, *values):
    mask = torch.ones(len(values), dtype=torch.bool)
    return ranker.build_score_function(CPU)({"popularity": torch.tensor(values)}, mask).tolist()


def test_missing_optional_features_are_zero():
    ranker = Ranker(retrievers=[], depth=5, weights={"popularity": 2} | dict.fromkeys(OPTIONAL_FEATURES, 1))
    assert score_popularities(ranker, 1, 3) == [2, 6]


def test_missing_required_feature_is_an_error():
    with pytest.raises(KeyError, match="item_age"):
        score_popularities(Ranker(retrievers=[], depth=5, weights={"item_age": 1}), 1)
