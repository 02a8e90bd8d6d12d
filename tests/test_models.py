"""Contract tests for every model."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from recjobs.data.dataset import Fold
from recjobs.data.histories import Histories
from recjobs.kernels.ragged import Ragged
from recjobs.models import MODELS
from recjobs.models.serialization import load_model
from recjobs.rank.scoring_pipeline import build_pipeline
from recjobs.retrieve.retrievers import PairScoringRetriever
from tests import synthetic_data

VARIANTS = {name: {} for name in MODELS} | {
    "mind paper": {"mind.form": "paper"},
    "mind next event": {"mind.loss": "next_event"},
    "attrec paper": {"attrec.form": "paper"},
    "cmn paper": {"cmn.form": "paper", "cmn.learning_rate": 0.01},
    "rbm user-based": {"rbm.form": "ratings", "columns.rating": "rating", "rbm.learning_rate": 0.05},
    "rbm item-based": {"rbm.form": "ratings", "columns.rating": "rating", "rbm.based": "item"},
}
RATING_VARIANTS = ["rbm user-based", "rbm item-based"]


def train_variant(directory, variant):
    log = synthetic_data.add_ratings(synthetic_data.generate_log())
    dataset = synthetic_data.write_dataset(directory, log, users_per_item=1000)
    synthetic_data.train_model(dataset, variant.split()[0], **{"training.max_steps": 120} | VARIANTS[variant])
    return dataset


def is_personalized_ranker(variant):
    return variant not in ["trending", *RATING_VARIANTS]


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request):
    return request.param


@pytest.fixture(scope="module")
def name(variant):
    return variant.split()[0]


@pytest.fixture(scope="module")
def dataset(variant, tmp_path_factory):
    return train_variant(tmp_path_factory.mktemp("model"), variant)


@pytest.fixture(scope="module")
def pipeline(dataset, name):
    return synthetic_data.load_recommender(dataset, name)


@pytest.fixture
def users(dataset):
    return dataset.read_shard(0).get_histories(Fold.TEST)


def test_lists_are_full_and_exclude_seen_items(pipeline, users):
    items = pipeline.recommend(users, 5).items
    assert (items >= 0).all()
    assert not users.seen.contains(np.arange(len(users))[:, None], items).any()


def test_model_learns_the_synthetic_preferences(variant, pipeline, users):
    groups = synthetic_data.get_first_item_groups(users)
    if variant in RATING_VARIANTS:
        group_items = Ragged.from_padded(25 * groups + np.arange(25))
        unseen = group_items.where(~users.seen.contains(group_items.row_indices, group_items.values))
        is_rated_high = pipeline.get_retriever(PairScoringRetriever).score_pairs(users, unseen) > 3
        assert (is_rated_high == ((unseen.values + users.users[unseen.row_indices]) % 2 == 0)).mean() > 0.9
    elif is_personalized_ranker(variant):
        assert (pipeline.recommend(users, 5).items // 25 == groups).mean() > 0.9


def test_new_user_gets_a_personalized_list_without_training(variant, pipeline):
    """The history has two known items of group 2 and one unknown item."""
    user = replace(Histories.for_anonymous_user([50, 52, 5000]), users=np.array([9999]), ratings=np.full(3, 5.0))
    items = pipeline.recommend(user, 5).items[0]
    assert (items >= 0).all()
    assert not set(items) & {50, 52}
    assert (items // 25 == 2).mean() >= 0.8 or not is_personalized_ranker(variant)


def test_empty_history_is_left_to_the_backfill(variant, pipeline):
    items = pipeline.recommend(Histories.for_anonymous_user(), 5).items
    assert (items == -1).all() or not is_personalized_ranker(variant)


def test_batch_without_users_has_no_results(variant, pipeline, users):
    users = users.take(np.zeros(0, int))
    assert pipeline.recommend(users, 5).items.shape == (0, 5)
    if variant in RATING_VARIANTS:
        assert pipeline.get_retriever(PairScoringRetriever).score_pairs(users, Ragged.empty(0)).shape == (0,)


def test_ineligible_items_are_masked_before_truncation(name, dataset, users):
    model = load_model(name, dataset, Fold.TEST)
    model.set_catalog(replace(model.catalog, eligible=np.arange(200) % 2 == 0))
    items = build_pipeline({name: model}, model.catalog).recommend(users, 2).items
    assert (items % 2 == 0).mean() > 0.95
    assert (items[items >= 0] % 2 == 0).all()


def test_same_seed_stores_identical_files(variant, dataset, tmp_path):
    train_variant(tmp_path, variant)
    paths = sorted(Path(dataset.directory, "models").iterdir())
    assert {path.suffix for path in paths} == {".json", ".safetensors"}
    for path in paths:
        assert path.read_bytes() == (tmp_path / "models" / path.name).read_bytes()


def test_list_is_independent_of_the_batch(name, dataset, pipeline, users):
    users = users.where(users.items.positions <= users.items.row_indices % 12)
    batch = synthetic_data.load_recommender(dataset, name).recommend(users, 20)
    for row in range(0, len(users), 7):
        single = pipeline.recommend(users.take(np.array([row])), 20)
        assert single.items[0].tolist() == batch.items[row].tolist()
        assert single.scores[0].tolist() == batch.scores[row].tolist()


def test_item_indexed_after_training_is_ignored(pipeline, users):
    """Item 5000 is unknown to the model, and is appended as each user's newest event."""
    row_ends = users.items.offsets[1:]

    def append_item(rows):
        return Ragged.from_lengths(rows.lengths + 1, np.insert(rows.values, rows.offsets[1:], 5000))

    extended = replace(
        users,
        items=append_item(users.items),
        seen=append_item(users.seen),
        times=np.insert(users.times, row_ends, users.times.max()),
        ratings=np.insert(users.ratings, row_ends, np.nan),
        weights=np.insert(users.weights, row_ends, 1),
        folds=np.insert(users.folds, row_ends, 2),
        spans=np.insert(users.spans, row_ends, np.inf),
    )
    assert (pipeline.recommend(extended, 10).items == pipeline.recommend(users, 10).items).all()
