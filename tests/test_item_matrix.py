"""`ease` and `covisitation` against their equations, and the hedge of `trending`."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from recjobs.data.dataset import Fold
from recjobs.data.histories import Histories
from recjobs.evaluation.validation import Validator
from recjobs.models.ease import solve_ease
from recjobs.models.serialization import load_model
from recjobs.models.trending import Trending
from recjobs.runtime.worker import CPU
from tests import synthetic_data
from tests.synthetic_data import DAY, START


def test_ease_equals_a_ridge_regression_of_each_item_on_the_others():
    matrix = (np.random.default_rng(0).random((80, 6)) < 0.4).astype(np.float32)
    weights = solve_ease(matrix.T @ matrix, 5, 1)
    for item in range(6):
        others = np.delete(matrix, item, 1)
        expected = np.linalg.solve(others.T @ others + 5 * np.eye(5), others.T @ matrix[:, item])
        np.testing.assert_allclose(weights[:, item], np.insert(expected, item, 0), atol=1e-3)


def test_covisitation_follows_first_interactions_that_are_recent(tmp_path):
    """Users of item 0 tried item 1 long ago and repeat it now, tried item 2 long ago, and now try item 3."""
    events = [(0, 10), (1, 20), (2, 30), (1, 99), (3, 99)]
    rows = [(user, item, START + day * DAY) for user in range(5) for item, day in events]
    dataset = synthetic_data.write_dataset(
        tmp_path, pd.DataFrame(rows, columns=["user_id", "item_id", "time"]), users_per_item=9
    )
    synthetic_data.train_model(dataset, "covisitation")
    pipeline = synthetic_data.load_recommender(dataset, "covisitation")
    assert pipeline.recommend(Histories.for_anonymous_user([0]), 3).items.tolist() == [[3, -1, -1]]


@pytest.mark.parametrize("name", ["ease", "covisitation"])
def test_warm_start_without_events_keeps_the_lists_in_a_larger_catalog(tmp_path, name):
    log = synthetic_data.generate_log()
    old, new = (synthetic_data.write_dataset(tmp_path / str(n), log, users_per_item=99, new_items=n) for n in (0, 5))
    synthetic_data.train_model(old, name)
    spec = replace(synthetic_data.create_spec(new, name), warm_start=old, has_new_events=False)
    synthetic_data.train_with_validation(spec, CPU)
    users = old.read_shard(0).get_histories(Fold.TEST)
    expected, actual = (synthetic_data.load_recommender(one, name).recommend(users, 5).items for one in (old, new))
    assert (actual == expected).all()


@pytest.mark.parametrize(("hedge", "expected"), [(False, 0), (True, 1)])
def test_hedge_prefers_a_steady_best_seller_to_a_spike(tmp_path, hedge, expected):
    catalog = synthetic_data.write_dataset(tmp_path, synthetic_data.generate_log(9)).read_catalog(Fold.TEST)
    trends = np.zeros_like(catalog.trends)
    trends[:2, :2] = [[6, 4], [8, 16]]
    model = Trending(Trending.Options(hedge=hedge), replace(catalog, trends=trends))
    assert model.compute_item_scores().argmax() == expected


@pytest.mark.parametrize(("is_blend_member", "expected"), [(False, [1, 3]), (True, [1, 1])])
def test_published_choice_rests_on_both_windows_outside_a_blend(tmp_path, monkeypatch, is_blend_member, expected):
    scores = iter([[0, 3, 0, 2, 0], [0, 0, 0, 2, 3]])
    monkeypatch.setattr(Validator, "score_choices", lambda *_: next(scores))
    dataset = synthetic_data.write_dataset(tmp_path, synthetic_data.generate_log(20))
    spec = replace(synthetic_data.create_spec(dataset, "trending"), is_blend_member=is_blend_member)
    synthetic_data.train_with_validation(spec, CPU)
    assert [load_model("trending", dataset, fold).choice for fold in (Fold.VALIDATION, Fold.TEST)] == expected
