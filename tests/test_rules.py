"""Business rules in the scoring path, without Spark."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from recjobs.data.catalog import MAX_FIELDS, ItemRules, compute_relative_factors
from recjobs.data.dataset import Fold
from recjobs.data.histories import Histories
from recjobs.kernels.ragged import Ragged
from recjobs.models.serialization import load_model
from recjobs.rank.blend import SOURCES
from recjobs.rank.lists import RecommendationBatch
from recjobs.rank.ranker import Ranker
from recjobs.rank.rules import BACKFILL, PINNED, VALUE_EXPONENT
from recjobs.rank.scoring_pipeline import build_pipeline
from tests import synthetic_data
from tests.synthetic_data import DAY, START


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    log = synthetic_data.generate_log(group_size=50, events_per_user=25)
    dataset = synthetic_data.write_dataset(tmp_path_factory.mktemp("rules"), log, users_per_item=100)
    for name in ("als", "item_knn", "trending", "cmn"):
        synthetic_data.train_model(dataset, name, **{"training.max_steps": 5})
    synthetic_data.train_model(dataset, "blend", models=["als", "item_knn"])
    return dataset


@pytest.fixture(scope="module")
def users(dataset):
    return dataset.read_shard(0).get_histories(Fold.TEST).take(np.arange(40))


def load_pipeline(dataset, name="als", eligible=True, ranker=None, **rules):
    catalog = dataset.read_catalog(Fold.TEST, neighbors=True)
    catalog = replace(catalog, eligible=catalog.eligible & eligible, rules=ItemRules(**rules))
    ranker = Ranker.load(dataset, Fold.TEST) if name == "blend" else ranker
    models = {key: load_model(key, dataset, Fold.TEST, catalog) for key in (ranker.retrievers if ranker else [name])}
    return build_pipeline(models, catalog, ranker, load_model("trending", dataset, Fold.TEST, catalog))


def create_tokens(values):
    """Return one token of field 0 per row."""
    return Ragged(np.arange(len(values) + 1), np.asarray(values) * MAX_FIELDS)


def create_cap_rules(brands, cap):
    """`brands` is [items], or [items, fields]."""
    brands = brands.reshape(len(brands), -1)
    tokens = Ragged.from_padded(brands * MAX_FIELDS + np.arange(brands.shape[1]))  # a brand of -1 is no value
    return {"capped": tokens, "caps": Ragged(tokens.offsets, np.full(len(tokens.values), cap))}


def select_reference_list(candidates, rules, n):
    counts, items = Counter(), []
    for item in dict.fromkeys(candidates):
        tokens = rules["capped"][item].tolist()
        if all(counts[token] < cap for token, cap in zip(tokens, rules["caps"][item], strict=True)):
            counts.update(tokens)
            items.append(item)
    return items[:n]


CAP_COLUMNS = {
    "many values": lambda rng, items: rng.integers(40, size=len(items)),
    "dominant value": lambda rng, items: np.where(rng.random(len(items)) < 0.95, 0, items % 30),
    "too few values": lambda rng, items: items % 3,
    "missing values": lambda rng, items: np.where(rng.random(len(items)) < 0.05, -1, items % 3),
    "the users' groups": lambda rng, items: items // 50,
    "two columns": lambda rng, items: np.stack([items // 50, rng.integers(7, size=len(items))], 1),
    "nested columns": lambda rng, items: np.stack([items // 50, items // 10, rng.integers(-1, 2, len(items))], 1),
}


@pytest.fixture(scope="module")
def rankings(dataset, users):
    """By model, each user's unseen items in order, without rules."""
    names, n = ("als", "item_knn", "trending"), dataset.item_count
    return {name: synthetic_data.load_recommender(dataset, name).recommend(users, n).items for name in names}


@pytest.mark.parametrize("name", ["als", "item_knn"])
@pytest.mark.parametrize("columns", CAP_COLUMNS)
@pytest.mark.parametrize("market_count", [1, 8])
def test_capped_lists_match_a_reference_implementation(dataset, users, rankings, name, columns, market_count):
    rng, items = np.random.default_rng(0), np.arange(dataset.item_count)
    markets, user_markets = (rng.integers(market_count, size=size) for size in (len(items), len(users)))
    rules = create_cap_rules(CAP_COLUMNS[columns](rng, items), 2) | {"pins": (items == 7) + 2 * (items == 57)}
    pipeline = load_pipeline(dataset, name, **rules, matched=create_tokens(markets))

    batch = pipeline.recommend(replace(users, segment=create_tokens(user_markets)), 12)

    for row in range(len(users)):
        candidates = [7, 57, *rankings[name][row], *rankings["trending"][row]]
        allowed = [i for i in candidates if i >= 0 and markets[i] == user_markets[row] and i not in users.seen[row]]
        assert batch.items[row][batch.items[row] >= 0].tolist() == select_reference_list(allowed, rules, 12)
        assert (np.diff(batch.scores[row][batch.items[row] >= 0]) <= 0).all()


@pytest.mark.parametrize("name", ["blend", "cmn"])
@pytest.mark.parametrize("columns", CAP_COLUMNS)
def test_reranked_lists_are_within_the_caps_and_cannot_be_extended(dataset, users, name, columns):
    rng, items = np.random.default_rng(0), np.arange(dataset.item_count)
    rules = create_cap_rules(CAP_COLUMNS[columns](rng, items), 2) | {"boosts": rng.choice([0.5, 1, 10], len(items))}
    pipeline = load_pipeline(dataset, name, **rules, matched=create_tokens(items % 2))

    batch = pipeline.recommend(replace(users, segment=create_tokens(np.arange(len(users)) % 2)), 12)

    for row in range(len(users)):
        actual, allowed = batch.items[row][batch.items[row] >= 0], np.setdiff1d(items[row % 2 :: 2], users.seen[row])
        assert np.isin(actual, allowed).all()
        assert actual.tolist() == select_reference_list([*actual, *allowed], rules, 12)


@pytest.mark.parametrize("name", ["als", "item_knn"])
@pytest.mark.parametrize(("boost", "share"), [(10, 0.02), (10, 0.5), (0.1, 0.3), (0.1, 0.95)])
def test_boost_divides_the_rank(dataset, users, rankings, name, boost, share):
    boosts = np.where(np.random.default_rng(0).random(dataset.item_count) < share, boost, 1.0)
    batch = load_pipeline(dataset, name, boosts=boosts).recommend(users, 10)
    for actual, ranking in zip(batch.items, rankings[name], strict=True):
        ranking = ranking[ranking >= 0]
        expected = ranking[np.argsort(np.arange(1, len(ranking) + 1) / boosts[ranking], kind="stable")[:10]]
        assert actual[: len(expected)].tolist() == expected.tolist()


def test_boost_reaches_beyond_the_blends_candidates(dataset, users):
    """A blend of one retriever's ranks has that retriever's ranking."""
    boosts = np.where(np.arange(dataset.item_count) % 30, 1.0, 10.0)
    ranker = Ranker(retrievers=["als"], depth=20, weights={"als.rank": 1})
    blend, als = (load_pipeline(dataset, boosts=boosts, ranker=value) for value in (ranker, None))
    assert blend.recommend(users, 10).items.tolist() == als.recommend(users, 10).items.tolist()


@pytest.mark.parametrize("name", ["als", "item_knn", "blend"])
@pytest.mark.parametrize(("eligible", "user_count"), [(False, 3), (True, 0)])
def test_rules_accept_an_empty_catalog_or_batch(dataset, users, name, eligible, user_count):
    items = np.arange(dataset.item_count)
    rules = create_cap_rules(items % 3, 2) | {"boosts": 1.0 + items % 2, "pins": items == 1}
    pipeline = load_pipeline(dataset, name, eligible, **rules, matched=create_tokens(items % 2))
    users = replace(users.take(np.arange(user_count)), segment=create_tokens(np.ones(user_count, int)))
    batch = pipeline.recommend(users, 5)
    assert batch.items.tolist() == pipeline.find_reasons(users, batch).tolist() == [[-1] * 5] * user_count


def test_user_whose_value_no_item_has_gets_no_list(dataset, users):
    pipeline = load_pipeline(dataset, matched=create_tokens(np.zeros(dataset.item_count, int)))
    assert (pipeline.recommend(replace(users, segment=create_tokens([5] * len(users))), 5).items < 0).all()


@pytest.mark.parametrize("seed", range(5))
def test_combined_rules_match_a_reference_implementation(dataset, users, seed):
    rng, item_count = np.random.default_rng(seed), dataset.item_count
    brands, markets = rng.integers(9, size=item_count), rng.integers(3, size=item_count)
    boosts, user_markets = rng.choice([0.5, 1, 3], item_count), rng.integers(3, size=len(users))
    pins, pinned_items = np.zeros(item_count, int), rng.choice(item_count, 4, replace=False)
    pins[pinned_items] = 1, 2, 3, 4
    blocked = Ragged.from_padded(np.sort(rng.integers(item_count, size=(len(users), 50))))
    rules = create_cap_rules(brands, 2) | {"matched": create_tokens(markets), "boosts": boosts, "pins": pins}
    restricted_users = replace(users, blocked=blocked, segment=create_tokens(user_markets))

    batch = load_pipeline(dataset, **rules).recommend(restricted_users, 12)

    for row, ranked in enumerate(synthetic_data.load_recommender(dataset, "als").recommend(users, item_count).items):
        allowed = [i for i in ranked[ranked >= 0] if markets[i] == user_markets[row] and i not in blocked[row]]
        boosted, expected = sorted(allowed, key=lambda item: (allowed.index(item) + 1) / boosts[item]), []
        for item in [*(item for item in pinned_items if item in allowed), *boosted]:
            if item not in expected and sum(brands[expected] == brands[item]) < 2:
                expected.append(item)
        assert batch.items[row].tolist() == expected[:12]
    assert ((batch.sources == PINNED) == np.isin(batch.items, pinned_items)).all()
    assert (np.diff(batch.scores) <= 0).all()


@pytest.mark.parametrize("name", ["als", "item_knn", "blend"])
def test_cap_also_applies_to_the_backfill(dataset, name):
    """All items that are relevant to the user have the same brand."""
    brands = np.where(np.arange(dataset.item_count) < 300, 0, np.arange(dataset.item_count) % 20 + 1)
    pipeline = load_pipeline(dataset, name, **create_cap_rules(brands, 2))
    batch = pipeline.recommend(Histories.for_anonymous_user([1, 2, 3]), 20)
    assert len(set(batch.items[0]) - {-1}) == 20
    assert np.bincount(brands[batch.items[0]]).max() == 2
    assert (batch.items[0, :2] < 50).all()
    assert (batch.sources[0] == BACKFILL).any() or name != "item_knn"


def test_list_is_as_long_as_the_caps_allow(dataset, users):
    batch = load_pipeline(dataset, **create_cap_rules(np.arange(dataset.item_count) % 3, 2)).recommend(users, 10)
    assert ((batch.items >= 0).sum(1) == 6).all()


def test_blend_ranks_within_the_segment(dataset, users):
    markets = np.arange(dataset.item_count) % 2
    pipeline = load_pipeline(dataset, "blend", matched=create_tokens(markets))
    batch = pipeline.recommend(replace(users, segment=create_tokens([1] * len(users))), 5)
    assert (markets[batch.items] == 1).all()
    assert (batch.items // 50 == synthetic_data.get_first_item_groups(users, 50)).mean() > 0.9


def find_reason(pipeline, user, item, source):
    batch = RecommendationBatch(np.array([[item]]), np.zeros((1, 1)), np.array([[SOURCES.index(source)]]))
    return pipeline.find_reasons(user, batch)[0, 0]


@pytest.mark.parametrize("name", ["als", "item_knn"])
class TestReasons:
    """Items 1 to 3 are in one group, and item 399 is in another."""

    def test_reason_is_a_similar_history_item(self, dataset, name):
        assert find_reason(load_pipeline(dataset, name), Histories.for_anonymous_user([2, 399]), 1, name) == 2

    def test_reason_is_not_the_item_itself(self, dataset, name):
        assert find_reason(load_pipeline(dataset, name), Histories.for_anonymous_user([1, 2, 1]), 1, name) == 2

    def test_dissimilar_item_is_no_reason(self, dataset, name):
        assert find_reason(load_pipeline(dataset, name), Histories.for_anonymous_user([399]), 1, name) == -1

    @pytest.mark.parametrize("source", ["pinned", "trending_backfill"])
    def test_row_that_no_model_chose_has_no_reason(self, dataset, name, source):
        assert find_reason(load_pipeline(dataset, name), Histories.for_anonymous_user([2]), 1, source) == -1

    @pytest.mark.parametrize("item", [2, 3])
    @pytest.mark.parametrize("cause", ["ineligible", "blocked", "mismatched", "returned", "viewed after a dislike"])
    def test_unfit_item_is_replaced_by_the_next_best(self, dataset, name, cause, item):
        is_unfit, user = np.arange(dataset.item_count) == item, Histories.for_anonymous_user([2, 3, item])
        rules, user_fields = {
            "ineligible": ({"eligible": ~is_unfit}, {}),
            "blocked": ({}, {"blocked": Ragged.from_padded(np.array([[item]]))}),
            "mismatched": ({"matched": create_tokens(is_unfit)}, {"segment": create_tokens([0])}),
            "returned": ({}, {"weights": np.float32([4, 4, -1])}),
            "viewed after a dislike": ({}, {"weights": np.float32([*np.where(is_unfit[2:4], -1, 1), 1])}),
        }[cause]
        assert find_reason(load_pipeline(dataset, name, **rules), replace(user, **user_fields), 1, name) == 5 - item


@pytest.fixture(scope="module")
def repeat_dataset(tmp_path_factory):
    """One user. The validation fold starts at day 80."""
    days_by_item = {0: [40, 85], 1: [75, 85], 2: [85], 3: [10]}
    rows = [(0, item, START + day * DAY) for item, days in days_by_item.items() for day in days]
    log = pd.DataFrame(rows, columns=["user_id", "item_id", "time"])
    return synthetic_data.write_dataset(tmp_path_factory.mktemp("repeats"), log, shards=1)


def test_expired_item_is_unseen_and_counts_as_ground_truth(repeat_dataset):
    rules = ItemRules(spans=np.array([30, 30, 30, np.inf]) * 86_400)
    catalog = replace(repeat_dataset.read_catalog(Fold.TRAIN), rules=rules)
    users, truth = repeat_dataset.read_shard(0).build_eval_queries(Fold.VALIDATION, catalog=catalog)
    assert (users.seen[0].tolist(), truth[0].tolist()) == ([1, 3], [0, 2])


def test_repeat_is_not_ground_truth_by_default(repeat_dataset):
    _, truth = repeat_dataset.read_shard(0).build_eval_queries(Fold.VALIDATION)
    assert truth[0].tolist() == [2]


@pytest.mark.parametrize("name", ["als", "blend"])
def test_the_value_objective_divides_ranks_by_a_power_of_the_value(dataset, users, name):
    values = np.random.default_rng(0).lognormal(0, 0.3, dataset.item_count)
    ranking = load_pipeline(dataset, name).recommend(users, 50).items
    order = np.argsort(np.arange(1, 51) / values[ranking] ** VALUE_EXPONENT, kind="stable")
    batch = load_pipeline(dataset, name, values=values).recommend(users, 5)
    assert np.array_equal(batch.items, np.take_along_axis(ranking, order, 1)[:, :5])
    assert (np.diff(batch.scores) <= 0).all()


def test_relative_factors_are_bounded_and_neutral_for_a_missing_value():
    factors = compute_relative_factors(np.array([20, 40, 9000, -3, np.nan]), np.array([100, 1, 1, 1, 1]))
    assert factors.tolist() == [1, 2, 10, 0.1, 1]
