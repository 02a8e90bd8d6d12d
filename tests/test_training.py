"""The training loop, its batch sampler, optimizer and checkpoints, without Spark."""

import io
import json
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from pydantic import ValidationError

from recjobs.data.dataset import Fold
from recjobs.errors import InputError
from recjobs.evaluation.validation import train_with_validation
from recjobs.migrations import training as training_migrations
from recjobs.runtime import resources
from recjobs.train import checkpoint, trainer
from recjobs.train.optimizer import Gradient, RowAdam, sum_row_gradients
from recjobs.train.spec import TrainingResult, ValidationCheck
from tests import synthetic_data

CPU = torch.device("cpu")
GROUP_SIZE = 25  # `generate_log` assigns item i to group i // GROUP_SIZE, and each user to one group
NEW_ITEM = 200  # the first index that `generate_log` does not use
TEST_FOLD_TIME = synthetic_data.START + 99 * synthetic_data.DAY

FORMAT_1_PROGRESS = """{
  "phase": {"fold": 0, "stage": 1, "began": 2.5, "steps": 70, "epochs": 9.25, "checked": 56, "best": 0.31, "stale": 1},
  "fit": {
    "curve": [{"step": 56, "loss": 4.5, "score": 0.31, "seconds": 3.0}], "steps": 130, "examples": 61000,
    "stopped_by": null, "choice": null, "validation_ndcg": null, "seconds": 4.75, "usable": true, "resumed_at": null,
    "workers": [], "members": {}
  },
  "best_epoch": 7.0
}"""


@pytest.fixture
def dataset(tmp_path):
    return synthetic_data.write_dataset(tmp_path, synthetic_data.generate_log())


@pytest.fixture(scope="module")
def optimized_weights():
    """An embedding table before and after three steps on rows 0, 1, 2, 3 and 7, with RowAdam and with SparseAdam.

    RowAdam also gets row 1 with a zero gradient, as padding.
    """
    initial = torch.randn(50, 4, generator=torch.Generator().manual_seed(0))
    actual, expected = initial.clone(), torch.nn.Embedding.from_pretrained(initial.clone(), freeze=False, sparse=True)
    optimizer, reference_optimizer = RowAdam([actual]), torch.optim.SparseAdam(expected.parameters(), 0.1, (0.9, 0.99))
    for rows in map(torch.tensor, ([1, 2, 3], [3, 3, 0], [7])):
        parts = [Gradient(2 * actual[row], row) for row in rows.split(1)] + [
            Gradient(torch.zeros(1, 4), torch.tensor([1]))
        ]
        optimizer.step({actual: sum_row_gradients(parts, len(actual))}, torch.tensor(0.1))
        expected(rows).pow(2).sum().backward()
        reference_optimizer.step()
        reference_optimizer.zero_grad()
    return SimpleNamespace(initial=initial, actual=actual, expected=expected.weight.detach())


def test_row_adam_matches_sparse_adam(optimized_weights):
    torch.testing.assert_close(optimized_weights.actual, optimized_weights.expected)


def test_row_adam_updates_only_rows_with_a_gradient(optimized_weights):
    is_updated = (optimized_weights.actual != optimized_weights.initial).any(1)
    assert is_updated.nonzero().ravel().tolist() == [0, 1, 2, 3, 7]


@pytest.mark.parametrize(
    ("learning_rate", "batch_scale", "world_size", "expected"),
    [(0.001, 16, 1, 0.004), (0.005, 16, 1, 0.01), (0.02, 16, 1, 0.02), (0.02, 1, 4, 0.04)],
)
def test_learning_rate_grows_with_the_batch(learning_rate, batch_scale, world_size, expected):
    assert trainer.scale_learning_rate(learning_rate, batch_scale, world_size) == pytest.approx(expected)


@pytest.mark.parametrize("model_name", ["mind", "rbm"])
def test_catalog_smaller_than_the_window_is_learned(tmp_path, model_name):
    """Each user repeats the five items of one group."""
    log = synthetic_data.generate_log(user_count=50, events_per_user=25, group_count=2)
    dataset = synthetic_data.write_dataset(tmp_path, log.assign(item_id=log.item_id // 5))
    result = synthetic_data.train_model(dataset, model_name, **{"training.max_steps": 20, "training.patience": 99})
    assert result.steps > 20
    assert result.curve[-1].loss < np.log(10)


def test_row_adam_scales_the_learning_rate_by_parameter():
    slow, fast = torch.zeros(2, 1)
    gradients = {parameter: Gradient(torch.ones(1)) for parameter in (slow, fast)}
    RowAdam([slow, fast], {slow: 0.25}).step(gradients, torch.tensor(0.1))
    assert [slow.item(), fast.item()] == pytest.approx([-0.025, -0.1])


def test_early_stopping_follows_the_patience_setting(dataset):
    result = synthetic_data.train_model(dataset, "mind", **{"training.max_steps": 10_000, "training.patience": 2})
    scores = [check.score for check in result.curve]
    assert result.stopped_by == "no gain on validation"
    assert np.argmax(scores) == len(scores) - 3


@pytest.fixture(scope="module")
def time_limited_training(tmp_path_factory):
    dataset = synthetic_data.write_dataset(tmp_path_factory.mktemp("time_limited"), synthetic_data.generate_log())
    overrides = {"training.max_steps": None, "training.patience": 10**6, "training.time_budget": "1.5s"}
    with pytest.MonkeyPatch.context() as monkeypatch, redirect_stderr(io.StringIO()) as stderr:
        monkeypatch.setattr(trainer, "LOG_INTERVAL_SECONDS", 0)
        result = synthetic_data.train_model(dataset, "mind", **overrides)
    return SimpleNamespace(result=result, stderr=stderr.getvalue())


def test_training_stops_at_the_time_budget(time_limited_training):
    assert time_limited_training.result.stopped_by == "training.time_budget"


def test_training_logs_an_eta(time_limited_training):
    assert "ETA" in time_limited_training.stderr


@pytest.mark.parametrize(("is_blend_member", "expected_minutes"), [(False, 30), (True, 5)])
def test_default_cpu_time_budget_is_lower_in_a_blend(dataset, monkeypatch, is_blend_member, expected_minutes):
    monkeypatch.setattr(trainer.time, "monotonic", count(step=10).__next__)
    overrides = {"training.max_steps": None, "training.checkpoint_every": "1d", "training.patience": 10**6}
    spec = synthetic_data.create_spec(dataset, "mind", **overrides)
    result = train_with_validation(replace(spec, is_blend_member=is_blend_member, last_fold=Fold.TRAIN), CPU)
    assert result.curve[-1].seconds == pytest.approx(0.7 * 60 * expected_minutes, abs=30)


@pytest.mark.parametrize("learning_rate", [100, 1e6, 1e30])
@pytest.mark.parametrize("form", ["improved", "paper"])
def test_divergence_error_names_the_learning_rate(dataset, learning_rate, form):
    with pytest.raises(InputError, match=r"diverged.*Lower mind.learning_rate"):
        synthetic_data.train_model(dataset, "mind", **{"mind.learning_rate": learning_rate, "mind.form": form})


def test_model_that_exceeds_the_memory_limit_is_rejected(dataset, monkeypatch):
    monkeypatch.setattr(resources, "get_memory_limit", lambda: 100_000)
    with pytest.raises(InputError, match="fewer dimensions"):
        synthetic_data.train_model(dataset, "mind")


@pytest.fixture(scope="module", params=["mind", "trending"])
def spike_experiment(request, tmp_path_factory):
    """One model, trained with and without a spike of NEW_ITEM in the test fold, from users 0 to 299."""
    log = synthetic_data.generate_log()
    spike = pd.DataFrame({"user_id": range(300), "item_id": NEW_ITEM, "time": TEST_FOLD_TIME})
    baseline = synthetic_data.write_dataset(tmp_path_factory.mktemp("baseline"), log)
    with_spike = synthetic_data.write_dataset(tmp_path_factory.mktemp("with_spike"), pd.concat([log, spike]))
    for dataset in (baseline, with_spike):
        synthetic_data.train_model(dataset, request.param, **{"training.max_steps": 100})
    return SimpleNamespace(model_name=request.param, baseline=baseline, with_spike=with_spike)


def test_test_fold_does_not_leak_into_the_evaluated_model(spike_experiment):
    def recommend_items(dataset):
        recommender = synthetic_data.load_recommender(dataset, spike_experiment.model_name, Fold.VALIDATION)
        return recommender.recommend(dataset.read_shard(0).get_histories(Fold.VALIDATION), 10).items

    assert (recommend_items(spike_experiment.with_spike) == recommend_items(spike_experiment.baseline)).all()


def test_published_model_is_trained_on_the_test_fold(spike_experiment):
    histories = spike_experiment.with_spike.read_shard(0).get_histories(Fold.TEST)
    histories_without_item = histories.take(np.flatnonzero(histories.users >= 300))
    recommender = synthetic_data.load_recommender(spike_experiment.with_spike, spike_experiment.model_name)
    assert (recommender.recommend(histories_without_item, 20).items == NEW_ITEM).any(1).mean() > 0.9


@pytest.mark.parametrize("model_name", ["mind", "cmn"])
def test_training_interrupted_in_every_phase_saves_identical_models(tmp_path, monkeypatch, model_name):
    def train_model(dataset, checkpoint_interval):
        overrides = {"training.max_steps": 60, "training.checkpoint_every": checkpoint_interval}
        return synthetic_data.train_model(dataset, model_name, **overrides)

    def save_and_interrupt(path, progress, **state_dicts):
        phase = progress.phase
        if (interruption := (phase.fold, phase.stage, phase.steps > 50)) not in interruptions:
            save_checkpoint(path, progress, **state_dicts)
            interruptions.append(interruption)
            raise KeyboardInterrupt

    baseline_dataset, resumed_dataset = (
        synthetic_data.write_dataset(tmp_path / name, synthetic_data.generate_log(), users_per_item=50)
        for name in ("baseline", "resumed")
    )
    baseline_result = train_model(baseline_dataset, "1h")
    save_checkpoint, interruptions = checkpoint.save_checkpoint, []
    monkeypatch.setattr(checkpoint, "save_checkpoint", save_and_interrupt)
    for _ in range(9):
        with suppress(KeyboardInterrupt):
            resumed_result = train_model(resumed_dataset, "0.000001s")
            break

    assert {fold for fold, *_ in interruptions} == set(Fold)
    assert resumed_result.steps == baseline_result.steps > resumed_result.resumed_at
    for path in (tmp_path / "baseline/models").iterdir():
        assert path.read_bytes() == (tmp_path / "resumed/models" / path.name).read_bytes()


def write_format_1_checkpoint(path, tensor_names):
    tensors = {name: torch.zeros(2) for name in tensor_names}
    tensors["progress"] = torch.frombuffer(bytearray(FORMAT_1_PROGRESS.encode()), dtype=torch.uint8)
    safetensors.torch.save_file(tensors, path)
    return str(path)


def test_format_1_checkpoint_progress_is_upgraded(tmp_path):
    progress, _ = checkpoint.load_checkpoint(write_format_1_checkpoint(tmp_path / "cmn.checkpoint", ["model/choice"]))
    expected_phase = checkpoint.Phase(
        stage=1,
        start_seconds=2.5,
        steps=70,
        epochs=9.25,
        last_validation_step=56,
        best_score=0.31,
        validations_since_best=1,
    )
    curve = [ValidationCheck(step=56, loss=4.5, score=0.31, seconds=3.0)]
    expected_result = TrainingResult(curve=curve, steps=130, examples=61_000, seconds=4.75)
    assert progress == checkpoint.Progress(phase=expected_phase, result=expected_result, best_epoch=7.0)


def test_format_1_checkpoint_weights_are_upgraded(tmp_path, monkeypatch):
    monkeypatch.setattr(training_migrations, "upgrade_state_dict", lambda old: {f"new_{key}": old[key] for key in old})
    path = write_format_1_checkpoint(tmp_path / "cmn.checkpoint", ["model/weight", "best/weight", "optimizer/0"])
    _, state_dicts = checkpoint.load_checkpoint(path)
    keys = {group: list(state_dict) for group, state_dict in state_dicts.items()}
    assert keys == {"model": ["new_weight"], "best": ["new_weight"], "optimizer": ["0"]}


def test_training_result_rejects_unknown_fields():
    with pytest.raises(ValidationError, match="members"):
        TrainingResult.model_validate(json.loads(FORMAT_1_PROGRESS)["fit"])


@pytest.fixture(scope="module", params=["mind", "attrec", "cmn", "rbm", "sasrec", "als"])
def warm_start(request, tmp_path_factory):
    """The top 14 items of a model: as trained, after a warm start without new events, and after fine-tuning.

    In the new events, users of group 0 and new users interact with NEW_ITEM. Its attribute token is new and sorts
    first, which shifts every row of the attribute embedding.
    """
    model_name, log = request.param, synthetic_data.generate_log()
    new_events = log.groupby("user_id").head(1).query(f"item_id < {GROUP_SIZE} and user_id % 3 > 0")
    new_events = new_events.assign(item_id=NEW_ITEM, time=TEST_FOLD_TIME)
    new_log = pd.concat([log, new_events, new_events.assign(user_id=new_events.user_id + 400)])
    options = {
        "users_per_item": 50,
        "item_tokens": lambda item: [256 * (item // GROUP_SIZE + 1) if item < NEW_ITEM else 0],
    }
    old_dataset = synthetic_data.write_dataset(tmp_path_factory.mktemp("old"), log, **options)
    new_dataset = synthetic_data.write_dataset(tmp_path_factory.mktemp("new"), new_log, new_items=1, **options)
    histories = old_dataset.read_shard(0).get_histories(Fold.TEST)

    def recommend_items(dataset):
        return synthetic_data.load_recommender(dataset, model_name).recommend(histories, 14).items

    synthetic_data.train_model(old_dataset, model_name, **{"training.max_steps": 100})
    spec = replace(synthetic_data.create_spec(new_dataset, model_name), warm_start=old_dataset)
    train_with_validation(replace(spec, has_new_events=False), CPU)
    copied_items = recommend_items(new_dataset)
    result = train_with_validation(spec, CPU)
    return SimpleNamespace(
        user_groups=histories.items.values[histories.items.offsets[:-1]] // GROUP_SIZE,
        original_items=recommend_items(old_dataset),
        copied_items=copied_items,
        fine_tuned_items=recommend_items(new_dataset),
        step_count=result.steps,
    )


def compute_group_precision(items, user_groups):
    """Return the fraction of each user's top 8 `items` that are in the user's group, without the popular NEW_ITEM."""
    return (items[:, :8] // GROUP_SIZE == user_groups[:, None])[items[:, :8] != NEW_ITEM].mean()


def test_warm_start_without_new_events_preserves_precision(warm_start):
    original_precision = compute_group_precision(warm_start.original_items, warm_start.user_groups)
    assert compute_group_precision(warm_start.copied_items, warm_start.user_groups) > 0.95 * original_precision > 0.7


def test_warm_start_fine_tunes_in_few_steps(warm_start):
    assert warm_start.step_count < 30


def test_warm_start_fine_tuning_preserves_precision(warm_start):
    assert compute_group_precision(warm_start.fine_tuned_items, warm_start.user_groups) > 0.7


def test_warm_start_recommends_a_new_item_at_least_as_often_to_its_group(warm_start):
    has_new_item = (warm_start.fine_tuned_items == NEW_ITEM).any(1)
    assert has_new_item[warm_start.user_groups == 0].mean() >= has_new_item[warm_start.user_groups > 0].mean()
