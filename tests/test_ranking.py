"""Metrics, the backfill, and evaluation through the scoring path."""

from dataclasses import replace

import numpy as np
import pytest
import pytrec_eval

from recjobs.data.catalog import ItemRules
from recjobs.data.dataset import Fold
from recjobs.data.histories import Histories
from recjobs.errors import GateError
from recjobs.evaluation.holdout import evaluate_lists
from recjobs.evaluation.validation import Validator
from recjobs.kernels.ragged import Ragged
from recjobs.metrics import compute_ndcg, compute_user_metrics
from recjobs.models.als import Als
from recjobs.models.serialization import load_model
from recjobs.models.trending import Trending
from recjobs.rank.lists import RecommendationBatch
from recjobs.rank.model_bundle import ModelReference
from recjobs.rank.ranker import Ranker
from recjobs.rank.rules import BACKFILL
from recjobs.rank.scoring_pipeline import ScoringPipeline, build_pipeline
from recjobs.train.distributed import SINGLE_WORKER
from tests import synthetic_data


def create_ragged(*rows):
    return Ragged.from_lengths(np.array([len(row) for row in rows]), np.concatenate(rows).astype(np.int32))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Its blend reverses the order of item_knn's candidates, so the head of a list depends on the list length."""
    directory = tmp_path_factory.mktemp("ranking")
    dataset = synthetic_data.write_dataset(directory, synthetic_data.generate_log(), shards=1, users_per_item=100)
    for name in ("item_knn", "trending"):
        synthetic_data.train_model(dataset, name)
    Ranker(retrievers=["item_knn"], depth=2, weights={"item_knn.rank": -1}).save(dataset, Fold.VALIDATION)
    return dataset


def test_empty_list_counts_as_zero():
    metrics = compute_user_metrics(np.array([[4, 5], [-1, -1]]), create_ragged([4, 5], [4]))
    assert {name: values.mean() for name, values in metrics.items()} == dict.fromkeys(metrics, 0.5)


def test_duplicate_ground_truth_counts_once():
    metrics = compute_user_metrics(np.array([[7, 1, 2]]), create_ragged([7, 7, 7]))
    assert {name: values[0] for name, values in metrics.items()} == dict.fromkeys(metrics, 1)


def test_metrics_match_their_formulas():
    metrics = compute_user_metrics(np.array([[9, 1, 8, 2]]), create_ragged([1, 2, 3]))
    ndcg = (1 / np.log2(3) + 1 / np.log2(5)) / (1 + 1 / np.log2(3) + 1 / 2)
    expected = {"ndcg": ndcg, "recall": 2 / 3, "hit_rate": 1, "mrr": 1 / 2, "map": (1 / 2 + 2 / 4) / 3}
    assert {name: values[0] for name, values in metrics.items()} == pytest.approx(expected)


def test_metrics_match_trec_eval():
    rng = np.random.default_rng(0)
    lists = np.array([rng.permutation(40)[:10] for _ in range(200)])
    truth = [np.sort(rng.permutation(40)[: rng.integers(1, 16)]) for _ in lists]
    names = {"ndcg": "ndcg_cut_10", "recall": "recall_10", "hit_rate": "success_10", "mrr": "recip_rank", "map": "map"}
    relevant = {str(user): {str(item): 1 for item in items} for user, items in enumerate(truth)}
    ranked = {str(user): {str(item): -float(rank) for rank, item in enumerate(row)} for user, row in enumerate(lists)}
    expected = pytrec_eval.RelevanceEvaluator(relevant, set(names.values())).evaluate(ranked)

    actual = compute_user_metrics(lists, create_ragged(*truth))
    actual["map"] *= [min(len(items), 10) / len(items) for items in truth]  # trec_eval divides by len(truth)
    for name, trec_name in names.items():
        assert actual[name].tolist() == pytest.approx([expected[str(user)][trec_name] for user in range(200)])


def test_ndcg_is_the_same_for_dense_and_flat_inputs():
    gains, relevant_counts = np.array([[0, 2, 0, 1], [0, 0, 0, 0], [1, 0, 0.5, 0]]), np.array([2, 1, 5])
    rows, columns = np.nonzero(gains)
    dense = compute_ndcg(gains, np.arange(1, 5), relevant_counts, 3)
    assert dense[:2] == pytest.approx([2 / np.log2(3) / (1 + 1 / np.log2(3)), 0])
    assert compute_ndcg(gains[rows, columns], columns + 1, relevant_counts, 3, rows) == pytest.approx(dense)


def test_short_list_is_backfilled_and_labeled(dataset):
    """Only two items are eligible for the model, and one of them is also the first backfill item."""
    catalog = dataset.read_catalog(Fold.TEST)
    popular = np.argsort(-catalog.trends[0])
    model = Trending(
        Trending.Options(hedge=False), replace(catalog, eligible=np.isin(np.arange(len(catalog)), popular[[0, 50]]))
    )
    pipeline = build_pipeline({"trending": model}, catalog, backfill=Trending(Trending.Options(hedge=False), catalog))

    batch = pipeline.recommend(Histories.for_anonymous_user([popular[1]]), 5)

    assert batch.items[0].tolist() == popular[[0, 50, 2, 3, 4]].tolist()
    assert (batch.sources[0] == BACKFILL).tolist() == [False, False, True, True, True]
    assert (np.diff(batch.scores[0]) <= 0).all()


def test_backfill_omits_an_item_with_no_events_and_no_attributes(tmp_path):
    """Item 200 is in the items table. Item 201 is only in the id map, as one that has left the sources is."""
    options = {"new_items": 2, "item_tokens": lambda item: [0] if item == 200 else []}
    catalog = synthetic_data.write_dataset(tmp_path, synthetic_data.generate_log(), **options).read_catalog(Fold.TEST)
    pipeline = build_pipeline(
        {"trending": Trending(Trending.Options(), catalog)}, catalog, backfill=Trending(Trending.Options(), catalog)
    )
    assert pipeline.recommend(Histories.for_anonymous_user(range(199)), 3).items.tolist() == [[199, 200, -1]]


def test_trending_has_a_half_life_of_one_window_without_validation_users(tmp_path):
    log = synthetic_data.generate_log()
    dataset = synthetic_data.write_dataset(tmp_path, log[log.time < synthetic_data.START + 80 * synthetic_data.DAY])
    synthetic_data.train_model(dataset, "trending")
    model = load_model("trending", dataset, Fold.TEST)
    assert model.list_choices()[int(model.choice)] == "half-life 10 days"


def test_non_finite_score_fails_the_gate(dataset, monkeypatch):
    batch = RecommendationBatch(np.array([[1]]), np.array([[np.nan]]), np.array([[0]]))
    monkeypatch.setattr(ScoringPipeline, "recommend", lambda *_: batch)
    with pytest.raises(GateError, match=r"trending.*NaN"):
        ModelReference("trending", dataset).recommend(Histories.for_anonymous_user(), 1)


def test_validation_ignores_pins_and_boosts(dataset):
    spec, catalog = synthetic_data.create_spec(dataset, "trending"), dataset.read_catalog(Fold.TRAIN)
    indices, model = np.arange(len(catalog)), Trending(Trending.Options(hedge=False), catalog)
    with_rules = replace(catalog, rules=ItemRules(pins=indices * (indices < 20), boosts=1.0 + indices % 3))
    expected = Validator(spec, SINGLE_WORKER, catalog).compute_ndcg(model)
    assert Validator(spec, SINGLE_WORKER, with_rules).compute_ndcg(model) == expected > 0


def test_validation_encodes_users_once_for_all_choices(dataset, monkeypatch):
    calls, compute_user_vectors = [], Als.compute_user_vectors
    monkeypatch.setattr(
        Als, "compute_user_vectors", lambda *arguments: calls.append(1) or compute_user_vectors(*arguments)
    )
    model = Als(Als.Options(), dataset.read_catalog(Fold.TRAIN))
    assert Validator(synthetic_data.create_spec(dataset, "als"), SINGLE_WORKER, model.catalog).score_choices(model)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("list_length", "expected_lengths"),
    [(1, {2: 6, 4: 6, 6: 6}), (3, {2: 3, 4: 6, 6: 6}), (12, {2: 12, 4: 12, 6: 12})],
)
def test_evaluation_measures_lists_of_the_published_length(spark, dataset, list_length, expected_lengths):
    model = ModelReference("blend", dataset, Fold.VALIDATION)
    users, truth = dataset.read_shard(0).build_eval_queries(Fold.TEST)
    lists = {k: model.recommend(users, n).items[:, :k] for k, n in expected_lengths.items()}
    expected = {(name, k): mean.mean() for k in lists for name, mean in compute_user_metrics(lists[k], truth).items()}
    expected["coverage", 2] = len(np.unique(lists[2])) / 200
    assert (lists[2] != model.recommend(users, 2).items).any()

    shards = spark.read.parquet(f"{dataset.directory}/shards/shard=0")
    metrics = evaluate_lists(shards, model, [2, 4, 6], 200, list_length)

    assert {(metric.metric, metric.k): metric.value for metric in metrics} == pytest.approx(expected)
