"""MIND: the paper's equations, label-aware attention, multiple interests and attributes."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from recjobs.data.catalog import MAX_FIELDS
from recjobs.data.dataset import Fold
from recjobs.data.histories import Histories
from recjobs.data.history_tensors import HistoryTensors
from recjobs.errors import InputError
from recjobs.models import serialization
from recjobs.models.base import TrainingBatch
from recjobs.models.mind import Mind, MindOptions
from recjobs.models.window_loss import WindowSoftmax, sample_labels
from recjobs.runtime.worker import CPU
from recjobs.settings import load_settings
from tests import synthetic_data

GROUP_SIZE = 20


def get_tokens(index):
    """Return one token in field 0 and two in field 1."""
    return [index % 3 * MAX_FIELDS, index % 5 * MAX_FIELDS + 1, (5 + index % 2) * MAX_FIELDS + 1]


def compute_reference_interests(model, history, profile_tokens):
    """Evaluate the paper's equations, in its symbols, for one user. `history` is newest first."""
    weights = {key: value.double().numpy() for key, value in model.state_dict().items()}

    def embed_fields(table, vocabulary, tokens):
        rows = {token: table[list(vocabulary).index(token)] for token in tokens}
        return [np.mean([rows[token] for token in tokens if token % MAX_FIELDS == field], 0) for field in (0, 1)]

    def embed_item(item):
        table, vocabulary = weights["items.attributes.table.weight"], model.items.attributes.vocabulary
        return np.mean([weights["items.ids.weight"][item], *embed_fields(table, vocabulary, get_tokens(item))], 0)

    behaviors = [weights["bilinear.weight"] @ embed_item(item) for item in history]
    interest_count = max(1, min(model.options.interests, int(math.log2(len(history)))))
    b = weights["initial_logits"][:interest_count, : len(history)].T.copy()
    for _ in range(model.options.rounds):
        w = np.exp(b) / np.exp(b).sum(1, keepdims=True)
        z = [sum(w[i, j] * behaviors[i] for i in range(len(history))) for j in range(interest_count)]
        u = [(z_j @ z_j) / (1 + z_j @ z_j) * z_j / np.sqrt(z_j @ z_j) for z_j in z]
        b += [[u_j @ e for u_j in u] for e in behaviors]
    p = np.concatenate(embed_fields(weights["profile.table.weight"], model.profile.vocabulary, profile_tokens))
    hidden = [np.maximum(weights["hidden.weight"] @ np.concatenate([u_j, p]) + weights["hidden.bias"], 0) for u_j in u]
    return [weights["output.weight"] @ activations + weights["output.bias"] for activations in hidden]


@torch.no_grad()
def test_paper_form_matches_reference_equations(tmp_path):
    log = synthetic_data.generate_log(user_count=40, events_per_user=24)
    dataset = synthetic_data.write_dataset(tmp_path, log, 1, get_tokens, get_tokens)
    users = dataset.read_shard(0).get_histories(Fold.TEST)
    users = users.where(users.items.positions <= users.items.row_indices % 24)
    options = MindOptions(form="paper", dimensions=8, interests=3, window=20)
    model = Mind(options, dataset.read_catalog(Fold.TEST)).eval()
    for weight in model.parameters():
        weight.normal_(0, 0.5)
    vectors, mask = model.compute_user_vectors(HistoryTensors.from_histories(users, model.device))
    assert set(mask.sum(1).tolist()) == {1, 2, 3}
    for row in range(len(users)):
        expected = compute_reference_interests(model, users.items[row][::-1][:20], users.profile[row])
        np.testing.assert_allclose(vectors[row, mask[row]], expected, rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    log = synthetic_data.generate_log(user_count=9)
    return synthetic_data.write_dataset(tmp_path_factory.mktemp("catalog"), log).read_catalog(Fold.TEST)


def run_label_attention(catalog, power):
    """Return the input interests, of which the third is masked, and the attention's output."""
    interests = torch.tensor([[[-3.0, 0], [0, 2], [9, 9]]], requires_grad=True)
    model = Mind(MindOptions(power=power), catalog)
    return interests, model.attend_to_label(interests, torch.tensor([[True, True, False]]), torch.ones(1, 2))


@pytest.mark.parametrize(
    ("power", "expected"),
    [(None, [0, 2]), (0, [-1.5, 1]), (1, [-3 / (1 + math.e**5), 2 / (1 + math.e**-5)]), (100, [0, 2])],
)
def test_label_attention_weights_interests_by_signed_power(catalog, power, expected):
    _, output = run_label_attention(catalog, power)
    np.testing.assert_allclose(output.detach()[0], expected, atol=1e-5)


@pytest.mark.parametrize("power", [None, 0, 1, 100])
def test_label_attention_has_finite_gradients(catalog, power):
    interests, output = run_label_attention(catalog, power)
    output.sum().backward()
    assert interests.grad.isfinite().all()


@pytest.fixture(scope="module")
def datasets_by_interest_count(tmp_path_factory):
    """MIND trained with 4 interests and with 1, on a log in which each user prefers 4 of 80 item groups."""
    log = synthetic_data.generate_log(
        user_count=2500, group_count=80, group_size=GROUP_SIZE, groups_per_user=4, events_per_user=32
    )
    datasets = {count: synthetic_data.write_dataset(tmp_path_factory.mktemp("interests"), log) for count in (4, 1)}
    for count, dataset in datasets.items():
        overrides = {"mind.interests": count, "mind.dimensions": 16, "training.max_steps": 600}
        synthetic_data.train_model(dataset, "mind", **overrides)
    return datasets


@torch.no_grad()
def test_unrelated_item_groups_get_separate_interests(datasets_by_interest_count):
    dataset = datasets_by_interest_count[4]
    model, users = serialization.load_model("mind", dataset, Fold.TEST), dataset.read_shard(0).get_histories(Fold.TEST)
    interests, _ = model.compute_user_vectors(HistoryTensors.from_histories(users, model.device))
    nearest_groups = (interests @ model.compute_item_vectors().T).argmax(2).numpy() // GROUP_SIZE
    covered_counts = [len(set(nearest_groups[row]) & set(users.items[row] // GROUP_SIZE)) for row in range(len(users))]
    assert np.mean(covered_counts) > 3.5


def test_four_interests_outperform_one(datasets_by_interest_count):
    ndcg = {count: synthetic_data.measure_ndcg(datasets_by_interest_count[count], "mind", 50) for count in (4, 1)}
    assert ndcg[4] > 1.1 * ndcg[1]


def test_soft_attention_outperforms_trending(tmp_path):
    dataset = synthetic_data.write_dataset(tmp_path, synthetic_data.generate_log())
    synthetic_data.train_model(dataset, "mind", **{"mind.power": 2})
    synthetic_data.train_model(dataset, "trending")
    assert synthetic_data.measure_ndcg(dataset, "mind") > 4 * synthetic_data.measure_ndcg(dataset, "trending")


@pytest.mark.parametrize("entity", ["user", "item"])
def test_attributes_improve_ndcg_when_histories_are_uninformative(tmp_path, entity):
    """Each user interacts with one item that no other user does, and later with an item of the user's group."""
    rng, users = np.random.default_rng(0), np.arange(2000)
    first_events = pd.DataFrame({"user_id": users, "item_id": 80 + users, "time": synthetic_data.START})
    times = synthetic_data.START + rng.integers(1, 100 * synthetic_data.DAY, len(users))
    items = users % 8 + 8 * rng.integers(10, size=len(users))
    log = pd.concat([first_events, pd.DataFrame({"user_id": users, "item_id": items, "time": times})])
    tokens = {f"{entity}_tokens": lambda index: [index % 8 * MAX_FIELDS]}
    with_attributes = synthetic_data.write_dataset(tmp_path / "with_attributes", log, **tokens)
    baseline = synthetic_data.write_dataset(tmp_path / "baseline", log)
    for dataset in (with_attributes, baseline):
        synthetic_data.train_model(dataset, "mind", **{"training.max_steps": 100})
    assert synthetic_data.measure_ndcg(with_attributes, "mind") > 3 * synthetic_data.measure_ndcg(baseline, "mind")


def test_window_loss_scores_labels_and_negatives_by_their_best_interest():
    interests = torch.tensor([[[1.0, 0], [0, 1], [9, 9]]])
    labels, negatives = torch.tensor([[[2.0, 0], [0, 3]]]), torch.tensor([[1.0, 0], [0, 0.5], [5, 5]])
    softmax = WindowSoftmax(torch.tensor([[1.0, 3]]), torch.tensor([[0, 0, -1e4]]))
    losses = [math.log1p((math.e + math.e**0.5) / math.e**score) for score in (2, 3)]
    loss = softmax.compute_loss(interests, torch.tensor([[True, True, False]]), labels, negatives)
    assert float(loss) == pytest.approx((losses[0] + 3 * losses[1]) / 4)


def test_window_labels_follow_the_history_within_two_windows(catalog):
    user = Histories.for_anonymous_user(range(10, 16))
    user = replace(user, times=np.array([0, 1, 2, 3, 30, 31]) * synthetic_data.DAY)
    batch = TrainingBatch(HistoryTensors.from_histories(user, CPU), torch.tensor([1]), torch.ones(1), torch.zeros(()))
    labels, negatives, softmax = sample_labels(batch, torch.tensor([[10]]), catalog, 8)
    assert set(labels[softmax.label_weights > 0].tolist()) == set(negatives.tolist()) == {11, 12, 13}
    assert (softmax.negative_offsets < -100).all()


@pytest.mark.parametrize(
    "overrides",
    [{"mind.form": "paper"}, {"mind.power": 2}, {"columns.time": ""}, {"evaluation.split": "leave_one_out"}],
)
def test_next_event_loss_is_selected_with_its_own_defaults(overrides):
    options = load_settings(None, {"events": "-", "output": "-"} | overrides).mind
    assert (options.loss, options.window, options.batch_size) == ("next_event", 50, 512)


def test_log_that_cannot_be_split_by_time_gets_the_next_event_loss():
    assert Mind.adapt_to_untimed_log(MindOptions(dropout=0.5)) == MindOptions(loss="next_event", dropout=0.5)


def test_window_loss_with_label_attention_is_refused():
    with pytest.raises(InputError, match=r"require mind\.loss"):
        load_settings(None, {"events": "-", "output": "-", "mind.loss": "window", "mind.power": 2})
