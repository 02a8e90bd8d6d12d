"""Samples of users must include new users, who have the highest indices."""

import numpy as np
import pytest

from recjobs.data.dataset import Dataset, Fold, hash_index
from recjobs.evaluation import validation
from recjobs.models.serialization import load_model
from recjobs.rank import ranker_dataset
from recjobs.rank.ranker import Ranker
from recjobs.rank.scoring_pipeline import build_pipeline
from recjobs.train.distributed import SINGLE_WORKER
from tests import synthetic_data

USER_COUNT, SAMPLE_SIZE = 1200, 100


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    log = synthetic_data.add_ratings(synthetic_data.generate_log(user_count=USER_COUNT, group_count=2))
    return synthetic_data.write_dataset(tmp_path_factory.mktemp("sampling"), log, users_per_item=50)


def assert_uniform(fractions):
    assert np.histogram(fractions, 4, (0, 1))[0].min() > len(fractions) / 8


def sample_validation_users(dataset, queries="_list_queries"):
    spec, catalog = synthetic_data.create_spec(dataset, "trending"), dataset.read_catalog(Fold.TRAIN)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(validation, "MAX_VALIDATION_USERS", SAMPLE_SIZE)
        batches = getattr(validation.Validator(spec, SINGLE_WORKER, catalog), queries)
    return np.concatenate([batch[0].users for batch in batches])


@pytest.mark.parametrize("queries", ["_list_queries", "_rating_queries"])
def test_validation_users_are_uniform_over_the_indices(dataset, queries):
    users = sample_validation_users(dataset, queries)
    assert len(set(users)) == SAMPLE_SIZE
    assert_uniform(users / USER_COUNT)


def test_validation_users_are_independent_of_the_item_users_sample(dataset):
    assert_uniform(hash_index(sample_validation_users(dataset)) / 2**32)


def test_validation_reads_only_the_shards_that_it_needs(dataset, monkeypatch):
    indices, read_shard = [], Dataset.read_shard
    monkeypatch.setattr(Dataset, "read_shard", lambda self, index: indices.append(index) or read_shard(self, index))
    sample_validation_users(dataset)
    assert indices == [0]


def test_ranker_users_are_uniform_when_collection_stops_early(dataset, monkeypatch):
    monkeypatch.setattr(ranker_dataset, "_BATCH_USERS", SAMPLE_SIZE)
    monkeypatch.setattr(ranker_dataset, "MAX_RETAINED_USERS", 1)
    synthetic_data.train_model(dataset, "trending")
    catalog, ranker = dataset.read_catalog(Fold.TRAIN, True), Ranker(retrievers=["trending"], depth=50, weights={})
    pipeline = build_pipeline({"trending": load_model("trending", dataset, Fold.TRAIN, catalog)}, catalog, ranker)
    (batch,), _ = ranker_dataset.RankerDataset.collect(pipeline, dataset, Fold.VALIDATION, 50)
    assert_uniform(batch.users / USER_COUNT)
