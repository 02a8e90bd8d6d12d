"""Trains one model fold by fold, and saves it after each fold.

1. Train on TRAIN, with early stopping and model selection on VALIDATION.
2. Fine-tune on VALIDATION. This model is evaluated on TEST.
3. Fine-tune on TEST. This model is published. A warm start runs only this step, from an earlier run's weights.

The published model's choice rests on both held-out folds, except in a blend, whose ranker depends on the first.
"""

import time
from collections.abc import Callable

import numpy as np
import torch

from recjobs.data.catalog import Catalog
from recjobs.data.dataset import Fold
from recjobs.data.history_tensors import HistoryTensors
from recjobs.errors import InputError
from recjobs.models import MODELS, serialization
from recjobs.models.base import GradientModel, Model
from recjobs.runtime import resources
from recjobs.train.distributed import DistributedContext
from recjobs.train.spec import TrainingResult, TrainingSpec
from recjobs.train.trainer import ModelValidator, Trainer

MAX_MEMORY_FRACTION = 0.8  # of a device's memory, for the parameters and the optimizer state


def fit_model(
    spec: TrainingSpec,
    device: torch.device,
    context: DistributedContext,
    create_validator: Callable[[Catalog, Fold], ModelValidator],
) -> TrainingResult:
    """Train the model of `spec` up to `spec.last_fold`, resuming from its checkpoint if there is one."""
    start_time, dataset, model_class = time.monotonic(), spec.dataset, MODELS[spec.name].get_variant(spec.options)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):  # restores the caller's RNG state
        torch.manual_seed(spec.seed)
        first_fold = Fold.TEST if spec.warm_start else Fold.TRAIN
        model = model_class(spec.options, dataset.read_catalog(first_fold, model_class.needs_neighbors).for_training())
        _check_memory(spec.name, model, device)
        if spec.warm_start:
            serialization.load_warm_start_weights(model, spec.name, spec.warm_start)
        model.to(device)
        validator, trainer = create_validator(model.catalog, Fold.VALIDATION), None
        if isinstance(model, GradientModel) and spec.has_new_events:
            trainer = Trainer(spec, model, context, validator)
        result = trainer.result if trainer else TrainingResult()
        start_time -= result.seconds
        for fold in list(Fold)[max(first_fold, trainer.start_fold if trainer else 0) : spec.last_fold + 1]:
            if fold > first_fold:
                model.set_catalog(dataset.read_catalog(fold, model_class.needs_neighbors).for_training())
            if spec.has_new_events:
                shards = (HistoryTensors.from_histories(shard, device) for shard in dataset.iterate_histories(fold))
                model.fit_shards(map(model.filter_histories, shards))
            if trainer:
                trainer.train_on_split(fold)
            if fold == Fold.TRAIN:
                _update_choice(model, result, validator)
                result.validation_ndcg = validator.compute_ndcg(model)
            if context.rank == 0:
                serialization.save_model(model, spec.name, dataset, fold)
            if fold == Fold.VALIDATION < spec.last_fold and not spec.is_blend_member:
                _update_choice(model, result, create_validator(model.catalog, Fold.TEST))
    result.usable = trainer is None or result.steps > 0 or spec.warm_start is not None
    result.seconds = round(time.monotonic() - start_time, 2)
    return result


def _update_choice(model: Model, result: TrainingResult, validator: ModelValidator) -> None:
    """Add one fold's scores to `result`, and select the best choice, or in a tie of all the default."""
    scores = result.choice_scores = np.add(validator.score_choices(model), result.choice_scores or 0).tolist()
    is_decided = len(set(scores)) > 1
    model.choice.fill_(int(np.argmax(scores)) if is_decided else model.default_choice)
    result.choice = model.list_choices()[int(model.choice)] if is_decided else None


def _check_memory(name: str, model: Model, device: torch.device) -> None:
    """The device holds the parameters and Adam's two moments. Host memory also holds a copy of the best parameters."""
    is_gpu = device.type == "cuda"
    required_bytes = (3 if is_gpu else 4) * sum(parameter.nbytes for parameter in model.parameters())
    total_bytes = torch.cuda.get_device_properties(device).total_memory if is_gpu else resources.get_memory_limit()
    if required_bytes > (memory_limit := MAX_MEMORY_FRACTION * total_bytes):
        raise InputError(
            f"Training {name} needs {required_bytes / 2**30:,.1f} GB per worker, and the limit on {device} is "
            f"{memory_limit / 2**30:,.1f} GB. Give {name} fewer dimensions, filter the events with the where setting, "
            "or use workers with more memory."
        )
