"""The parts of the placements' models, without Spark."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.special import expit

from recjobs.data.baskets import Baskets
from recjobs.data.dataset import Fold
from recjobs.data.purchases import END_OF_TIME_US, Purchases
from recjobs.errors import InputError
from recjobs.kernels.ragged import Ragged
from recjobs.metrics import compute_revenue_metrics
from recjobs.placements.basket_features import BasketIndex
from recjobs.placements.classifier import PRIOR, Classifier, Examples
from recjobs.placements.item_regression import ItemRegression
from recjobs.placements.repurchase_features import ItemStatistics, PurchaseSummary, compute_features
from recjobs.runtime.top_rows import keep_top_rows
from tests import synthetic_data
from tests.synthetic_data import DAY


def create_purchases(*users):
    """Each user is a list of (item index, day, is_negative)."""
    event_type = pa.struct({"item_index": pa.int32(), "time_us": pa.int64(), "is_negative": pa.bool_()})
    rows = [[(item, day * DAY, bool(is_negative)) for item, day, is_negative in sorted(user)] for user in users]
    return Purchases.from_arrow(pa.array(rows, pa.list_(event_type)))


def compute_purchase_features(purchases, now_day=100):
    summary, statistics = PurchaseSummary(purchases, now_day * DAY, 10 * DAY), ItemStatistics.create_empty(3)
    statistics.add_purchases(summary)
    return compute_features(summary, statistics)


def create_ragged(rows):
    return Ragged.from_arrow(pa.array(rows, pa.list_(pa.int32())))


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return synthetic_data.write_dataset(tmp_path_factory.mktemp("placements"), synthetic_data.generate_log())


def create_basket_index(dataset, item_lists):
    zeros, catalog = np.zeros(len(item_lists), np.int64), dataset.read_catalog(Fold.TEST)
    return BasketIndex(Baskets(create_ragged(item_lists), zeros, np.arange(len(zeros)), zeros), catalog, 0)


@pytest.mark.parametrize(("end_day", "expected"), [(2, [0, 1]), (3, []), (4, [1])])
def test_a_return_cancels_purchases_only_once_it_has_happened(end_day, expected):
    purchases = create_purchases([(0, 1, 0), (0, 2, 1), (1, 1, 0), (1, 2, 1), (1, 3, 0)])
    assert purchases.select_period(None, end_day * DAY).pairs.values.tolist() == expected


def test_one_purchase_takes_the_interval_of_the_items_other_buyers():
    regular = [(item, day, 0) for item, interval in [(0, 5), (1, 30)] for day in range(0, 100, interval)]
    features = compute_purchase_features(create_purchases(*[regular] * 200, [(0, 90, 0), (1, 90, 0)]))
    assert 10 * np.exp(features["interval"][-2:]) == pytest.approx([5, 30], rel=0.03)


def test_a_users_own_interval_overrides_the_items():
    users = [[(0, day, 0) for day in range(0, 100, interval)] for interval in [3] * 50 + [20]]
    assert 10 * np.exp(compute_purchase_features(create_purchases(*users))["interval"][-1]) == pytest.approx(
        20, rel=0.03
    )


@pytest.mark.parametrize("users", [[[]], [[], [(2, 100, 0)], []]], ids=["no purchase", "one purchase"])
def test_purchase_features_are_finite_for_nearly_empty_batches(users):
    features = compute_purchase_features(create_purchases(*users).select_period(None, END_OF_TIME_US))
    assert {len(values) for values in features.values()} == {sum(map(len, users))}
    assert all(np.isfinite(values).all() for values in features.values())


def test_sampling_negatives_keeps_the_probabilities_calibrated():
    rng = np.random.default_rng(0)
    features = {PRIOR: rng.normal(size=200_000), "other": rng.normal(size=200_000)}
    expected = expit(features[PRIOR] - 4 + 1.5 * (abs(features["other"]) > 1))
    examples = Examples.sample(features, rng.random(len(expected)) < expected, np.ones(1), 0.1, rng)
    classifier = Classifier.model_validate_json(Classifier.fit(examples, 60, seed=0).model_dump_json())
    probabilities, is_high = classifier.predict_probabilities(features), abs(features["other"]) > 1
    assert probabilities.mean() == pytest.approx(expected.mean(), rel=0.05)
    assert probabilities[is_high].mean() > 1.5 * probabilities[~is_high].mean()  # which only the trees can learn


def test_the_prior_ranks_when_positives_are_few():
    features = {PRIOR: np.linspace(-2, 2, 50), "other": np.ones(50)}
    classifier = Classifier.fit(Examples(features, np.arange(50) < 5, np.ones(50)), 10, seed=0)
    assert classifier.predict_probabilities(features) == pytest.approx(expit(features[PRIOR]))


def test_an_unknown_feature_is_an_error():
    with pytest.raises(InputError, match="unknown features: renamed"):
        Classifier(weights={"renamed": 1}).predict_probabilities({PRIOR: np.zeros(1)})


def test_small_baskets_outweigh_more_huge_ones(dataset):
    index = create_basket_index(dataset, [[0, 1]] * 5 + [[0, *range(2, 200)]] * 8 + [[100, 101]] * 5 + [[102, 103]] * 5)
    candidates = index.generate_candidates(anchors := np.array([0]), 30)
    assert candidates[0, index.compute_features(anchors, candidates)[PRIOR].argmax()] == 1


def test_the_popular_items_of_a_tiny_catalog_are_not_ubiquitous(dataset):
    assert not create_basket_index(dataset, [[0, 1], [0, 2], [1, 2]] * 50).is_ubiquitous.any()


def test_basket_features_are_finite_without_baskets(dataset):
    index = create_basket_index(dataset, [])
    features = index.compute_features(anchors := np.arange(3), index.generate_candidates(anchors, 5))
    assert all(np.isfinite(values).all() for values in features.values())


def test_the_item_regression_relates_the_items_of_a_group(dataset):
    regression = ItemRegression.fit(dataset.iterate_histories(Fold.TEST), dataset.read_catalog(Fold.TEST))
    weights = regression.select_weights(np.array([0, 100, 9999]))
    assert (weights[:, :2].argmax(0) // 25).tolist() == [0, 4]
    assert not weights[:, 2].any()


@pytest.mark.parametrize("batch_size", [7, 500, 5000])
def test_the_top_rows_of_a_stream_are_those_of_a_sort(batch_size):
    rng = np.random.default_rng(0)
    columns = {
        "group": rng.integers(5, size=3000),
        "user_index": rng.permutation(3000),
        "score": rng.integers(30, size=3000),
    }
    rows = pd.DataFrame(columns | {"is_hit": rng.random(3000) < 0.01})
    kept = pa.Table.from_batches(keep_top_rows(iter(pa.table(rows).to_batches(batch_size)), 10))
    top = rows.sort_values(["score", "user_index"], ascending=[False, True]).groupby("group").head(10)
    assert set(kept["user_index"].to_pylist()) == {*top.user_index, *rows[rows.is_hit].user_index}


def test_revenue_counts_only_the_hits():
    metrics = compute_revenue_metrics(
        np.array([[5, 7], [3, -1]]), create_ragged([[5, 6], [4]]), np.array([30.0, 10, 8])
    )
    assert {name: values.tolist() for name, values in metrics.items()} == {
        "revenue": [30, 0],
        "revenue_recall": [0.75, 0],
    }
