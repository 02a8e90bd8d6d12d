"""The chunks of shards on the device, and the batches of an epoch."""

from itertools import takewhile

import numpy as np
import pytest
import torch

from recjobs.data.dataset import Fold
from recjobs.models import MODELS
from recjobs.train import batch_sampler
from recjobs.train.batch_sampler import BatchSampler
from recjobs.train.chunks import ChunkLoader
from tests import synthetic_data

LOG = synthetic_data.generate_log(events_per_user=25)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return synthetic_data.write_dataset(tmp_path_factory.mktemp("batches"), LOG, shards=3)


def create_loader(dataset, name, fold, favor_recent=False, **options):
    model = MODELS[name](MODELS[name].Options(**options), dataset.read_catalog(fold))
    return ChunkLoader(dataset, fold, model, favor_recent)


def sample_epoch(loader, batch_scale=None):
    return list(takewhile(lambda batch: batch.epochs <= 1, BatchSampler(loader, [0], batch_scale)))


def list_label_times(batches):
    """No two events of the log have the same time."""
    return np.concatenate([batch.chunk.histories.times[batch.events].flatten() for batch in batches])


def select_labels(events):
    return events[events.time > events.groupby("user_id").time.transform("min")]


@pytest.mark.parametrize("name", ["mind", "sasrec"])
def test_epoch_has_every_label_and_repeats_only_to_fill_the_last_batch(dataset, name):
    times = list_label_times(sample_epoch(create_loader(dataset, name, Fold.TRAIN, batch_size=40, window=5)))
    expected = select_labels(LOG[LOG.time < dataset.split.ends_us[Fold.TRAIN]]).time
    assert set(times) == set(expected)
    assert len(times) - len(expected) < 40 * len(dataset.shards)


@pytest.mark.parametrize("name", ["mind", "sasrec"])
def test_fine_tuning_epoch_has_the_new_labels(dataset, name):
    """Sequences are cut to their expected total length, which can drop a few labels."""
    times = list_label_times(sample_epoch(create_loader(dataset, name, Fold.TEST, True, batch_size=40, window=5)))
    is_sampled = select_labels(LOG).query(f"time >= {dataset.split.ends_us[Fold.VALIDATION]}").time.isin(times)
    assert is_sampled.all() if name == "mind" else is_sampled.mean() > 0.99


def test_replay_does_not_oversample_few_older_sequences(dataset):
    """Nearly every user has a new event, so a replay ratio of 3 would repeat the other users' sequences."""
    chunk = create_loader(dataset, "sasrec", Fold.TEST).load_chunk([0])
    assert chunk.sample_count == len(chunk.examples)


def test_labels_of_a_sequence_are_weighted_by_recency(dataset):
    chunk = create_loader(dataset, "sasrec", Fold.TEST, favor_recent=True).load_chunk([0])
    ages_us = (chunk.histories.times[24] - chunk.histories.times[1:25]).double()
    torch.testing.assert_close(chunk.loss_weights[1:25], (0.5 ** (ages_us / (4 * dataset.split.window_us))).float())


@pytest.mark.parametrize(("name", "expected_shape"), [("mind", (160,)), ("sasrec", (32, 5))])
def test_all_batches_have_the_scaled_size(dataset, name, expected_shape):
    batches = sample_epoch(create_loader(dataset, name, Fold.TRAIN, batch_size=40, window=5), batch_scale=4)
    assert {batch.events.shape for batch in batches} == {expected_shape}


@pytest.mark.parametrize(
    ("options", "label_count", "gpu_gigabytes", "expected"),
    [
        ({}, 10**7, 0, 1),
        ({}, 1000, 80, 1),
        ({}, 10**6, 80, 8),
        ({}, 10**7, 16, 16),
        ({"batch_size": 8192}, 10**9, 80, 2),
        ({"batch_size": 10**5}, 10**9, 80, 1),
        ({"window": 2000}, 10**9, 16, 2),
    ],
)
def test_batch_scale_follows_the_log_and_the_gpu_memory(dataset, options, label_count, gpu_gigabytes, expected):
    model = create_loader(dataset, "mind", Fold.TEST, loss="next_event", **options).model
    assert batch_sampler.select_batch_scale(model, label_count, gpu_gigabytes * 10**9) == expected


def test_chunk_of_several_shards_has_their_histories(dataset):
    loader = create_loader(dataset, "mind", Fold.TEST)
    histories = loader.load_chunk(dataset.shards).histories
    items = histories.items.to_ragged()
    actual = {user: items[row].tolist() for row, user in enumerate(histories.users.tolist())}
    assert actual == LOG.sort_values("time").groupby("user_id").item_id.agg(list).to_dict()


def test_shards_are_divided_evenly_among_the_chunks_that_fit(dataset):
    loader = create_loader(dataset, "mind", Fold.TEST)
    assert [loader.group_shards(capacity) for capacity in (0, 7000, 11_000)] == [
        [[0], [1], [2]],
        [[0, 2], [1]],
        [[0, 1, 2]],
    ]


def test_prefetching_yields_the_chunks_in_order(dataset):
    chunks = create_loader(dataset, "mind", Fold.TEST).load_chunks([[2], [0, 1], [1], [0]], prefetch=True)
    assert [set((next(chunks).histories.users % 3).tolist()) for _ in range(3)] == [{2}, {0, 1}, {1}]
