"""Items that have only a title, `rules.new_item_share` and `rules.diversity`, without Spark."""

from dataclasses import replace

import numpy as np
import pytest

from recjobs.data.catalog import MAX_FIELDS, ItemRules
from recjobs.data.content import ItemContent
from recjobs.data.dataset import Fold
from recjobs.data.histories import Histories
from recjobs.kernels.ragged import Ragged
from recjobs.models.serialization import load_model
from recjobs.rank.new_item_slots import NEW
from recjobs.rank.ranker import Ranker
from recjobs.rank.rules import PINNED
from recjobs.rank.scoring_pipeline import build_pipeline
from recjobs.retrieve.retrievers import EmbeddingRetriever
from tests import synthetic_data

KNOWN_COUNT, NEW_COUNT = 200, 32
ITEMS = np.arange(KNOWN_COUNT + NEW_COUNT)
IS_NEW = ITEMS >= KNOWN_COUNT
GROUPS = np.where(IS_NEW, ITEMS % 8, ITEMS // 25)
NOUNS = ["teapot", "lantern", "cushion", "bicycle", "notebook", "hammock", "umbrella", "whisk"]
COLORS = ["red", "green", "blue", "yellow", "white"]
SCORERS = ["blend", "als", "item_knn"]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Each user prefers two groups. A title is a color and its group's noun."""
    log = synthetic_data.generate_log(user_count=900, groups_per_user=2, events_per_user=16)
    dataset = synthetic_data.write_dataset(
        tmp_path_factory.mktemp("new_items"),
        log,
        users_per_item=1000,
        new_items=NEW_COUNT,
        item_text=lambda item: f"{COLORS[item % 5]} {NOUNS[GROUPS[item]]}",
    )
    for name in ("als", "item_knn", "trending"):
        synthetic_data.train_model(dataset, name)
    synthetic_data.train_model(dataset, "blend", models=["als", "item_knn"])
    return dataset


@pytest.fixture(scope="module")
def users(dataset):
    return dataset.read_shard(0).get_histories(Fold.TEST)


def load_pipeline(dataset, name, eligible=True, has_content=True, **rules):
    catalog = dataset.read_catalog(Fold.TEST, neighbors=name != "als")
    catalog = replace(catalog, eligible=catalog.eligible & eligible, rules=ItemRules(**rules))
    catalog = catalog if has_content else replace(catalog, content=ItemContent(Ragged.empty(len(catalog))))
    ranker = Ranker.load(dataset, Fold.TEST) if name == "blend" else None
    models = {key: load_model(key, dataset, Fold.TEST, catalog) for key in (ranker.retrievers if ranker else [name])}
    return build_pipeline(models, catalog, ranker, load_model("trending", dataset, Fold.TEST, catalog))


def is_preferred(users, items):
    groups = Ragged.empty(len(users)).union(Ragged(users.items.offsets, GROUPS[users.items.values]))
    return groups.contains(np.arange(len(users))[:, None], GROUPS[items])


def assert_valid_lists(users, batch):
    assert (batch.items >= 0).all()
    assert (np.diff(np.sort(batch.items)) > 0).all()
    assert (np.diff(batch.scores) <= 0).all()
    assert not users.seen.contains(np.arange(len(users))[:, None], batch.items).any()


def test_ranker_learns_weights_from_hidden_items(dataset):
    weights = Ranker.load(dataset, Fold.TEST).new_item_weights
    assert weights["log_profile_similarity"] + weights["log_long_term_similarity"] > 0


@pytest.mark.parametrize("name", SCORERS)
def test_only_new_items_are_ranked_by_their_text(dataset, users, name):
    batch = load_pipeline(dataset, name, IS_NEW).recommend(users, 20)
    assert_valid_lists(users, batch)
    assert IS_NEW[batch.items].all()
    assert is_preferred(users, batch.items[:, :4]).mean() > 0.97
    assert (batch.sources[:, :4] == NEW).all()


@pytest.mark.parametrize("name", SCORERS)
@pytest.mark.parametrize("share", [0.03, 0.25])
def test_share_of_slots_goes_to_suitable_new_items(dataset, users, name, share):
    batch = load_pipeline(dataset, name, new_item_share=share).recommend(users, 10, with_reasons=True)
    is_new = IS_NEW[batch.items]
    assert_valid_lists(users, batch)
    assert ((batch.sources == NEW) == is_new).all()
    assert (is_new.cumsum(1) >= np.floor(share * np.arange(1, 11))).all()
    assert is_new.mean() == pytest.approx(share, abs=0.01) or (name == "blend" and is_new.mean() > share)
    assert is_preferred(users, batch.items)[is_new].mean() > 0.97
    assert (GROUPS[batch.reasons] == GROUPS[batch.items])[is_new].mean() > 0.97


def test_reserved_slots_keep_the_order_of_the_other_items(dataset, users):
    plain, reserved = (load_pipeline(dataset, "als", new_item_share=x).recommend(users, 10).items for x in (0, 0.3))
    assert (reserved[~IS_NEW[reserved]].reshape(-1, 7) == plain[:, :7]).all()


def test_reserved_slots_obey_pins_caps_and_blocks(dataset, users):
    tokens = Ragged.from_padded(GROUPS[:, None] * MAX_FIELDS)
    rules = {"capped": tokens, "caps": Ragged(tokens.offsets, np.full(len(ITEMS), 2)), "pins": ITEMS == 201}
    users = replace(users, blocked=Ragged.from_padded(np.tile(np.int32([208, 209]), (len(users), 1))))
    batch = load_pipeline(dataset, "blend", new_item_share=0.3, **rules).recommend(users, 10)
    assert_valid_lists(users, batch)
    assert (batch.sources[:, 0] == PINNED).all()
    assert ((batch.sources == NEW).sum(1) >= 3).all()
    assert not np.isin(batch.items, [208, 209]).any()
    assert max(np.bincount(groups).max() for groups in GROUPS[batch.items]) == 2


def test_user_without_events_gets_no_reserved_slots(dataset):
    batch = load_pipeline(dataset, "blend", new_item_share=0.5).recommend(Histories.for_anonymous_user(), 10)
    assert not IS_NEW[batch.items].any()


def test_list_under_both_rules_is_independent_of_the_batch(dataset, users):
    pipeline = load_pipeline(dataset, "blend", new_item_share=0.15, diversity=0.3)
    batch = pipeline.recommend(users, 10)
    for row in range(0, len(users), 60):
        single = pipeline.recommend(users.take(np.array([row])), 10)
        np.testing.assert_equal(vars(single), vars(batch.take(np.array([row]))))


def test_predicted_vector_is_nearest_to_items_of_its_group(dataset):
    pipeline = load_pipeline(dataset, "als")
    retriever = pipeline.get_retriever(EmbeddingRetriever)
    vectors = retriever.predict_vectors(pipeline.catalog.content, ITEMS[IS_NEW])
    assert (GROUPS[(vectors @ retriever.item_vectors[~IS_NEW].T).argmax(1)] == GROUPS[IS_NEW]).all()


def test_similar_items_of_a_new_item_are_eligible_others_of_its_group(dataset):
    items, _ = load_pipeline(dataset, "als", ITEMS % 3 > 0).content.find_similar_items(ITEMS[IS_NEW], 5)
    assert (GROUPS[items] == GROUPS[IS_NEW, None]).all()
    assert ((items % 3 > 0) & (items != ITEMS[IS_NEW, None])).all()


@pytest.mark.parametrize("name", SCORERS)
@pytest.mark.parametrize("has_content", [True, False])
def test_diversity_reduces_the_largest_group_and_keeps_the_first_item(dataset, users, name, has_content):
    batches = [load_pipeline(dataset, name, ~IS_NEW, has_content, diversity=x).recommend(users, 8) for x in (0, 0.3, 1)]
    largest_groups = [np.mean([np.bincount(row).max() for row in GROUPS[batch.items]]) for batch in batches]
    assert largest_groups[0] > 1.2 * largest_groups[1] > 1.2 * largest_groups[2]
    for batch in batches:
        assert_valid_lists(users, batch)
        assert (batch.items[:, 0] == batches[0].items[:, 0]).all()


def test_training_ignores_an_eligibility_that_no_item_with_events_meets(dataset):
    catalog = dataset.read_catalog(Fold.TEST)
    assert replace(catalog, eligible=IS_NEW).for_training().eligible.all()
    assert (replace(catalog, eligible=ITEMS < 50).for_training().eligible == (ITEMS < 50)).all()


def test_diversity_orders_the_backfill_like_trending(dataset):
    lists = [
        load_pipeline(dataset, name, diversity=0.8).recommend(Histories.for_anonymous_user(), 8).items[0]
        for name in ("blend", "trending")
    ]
    assert lists[0].tolist() == lists[1].tolist()
    assert len(set(GROUPS[lists[0]])) == 8
