"""The training loop of every gradient model, on one worker or several.

Each step starts by gathering every worker's progress and the clock of rank 0, so all workers take the same branches
and the same number of steps. Each step is seeded from its index, so training resumes exactly from a checkpoint.
"""

import math
import time
from collections.abc import Iterator
from itertools import islice
from typing import Protocol

import numpy as np
import torch

from recjobs.data.dataset import Fold
from recjobs.errors import InputError
from recjobs.models.base import GradientModel, Model
from recjobs.options import format_duration, parse_duration
from recjobs.runtime.logs import logger
from recjobs.train import checkpoint
from recjobs.train.batch_sampler import BatchSampler, SampledBatch
from recjobs.train.checkpoint import Phase
from recjobs.train.chunks import REPLAY_RATIO, ChunkLoader
from recjobs.train.distributed import DistributedContext
from recjobs.train.optimizer import RowAdam
from recjobs.train.spec import TrainingSpec, ValidationCheck
from recjobs.train.step import TrainingStep

MIN_VALIDATION_INTERVAL, MAX_VALIDATION_INTERVAL = 50, 2000  # in steps; within these bounds, at the end of each epoch
FINE_TUNE_EPOCH_FRACTION = 0.25  # of the epochs that reached the best validation score; at least 2 epochs
CUMULATIVE_BUDGET_FRACTIONS = {Fold.TRAIN: 0.7, Fold.VALIDATION: 0.85, Fold.TEST: 1.0}  # spent by the end of each fold
MAX_ABS_WEIGHT = 200
MAX_SCALED_LEARNING_RATE = 0.01  # above it, SASRec learns more slowly at any batch size
LOG_INTERVAL_SECONDS = 10


class ModelValidator(Protocol):
    """Scores a model on a held-out fold. Every method is a collective across the training workers."""

    def compute_ndcg(self, model: Model) -> float | None: ...
    def compute_score(self, model: Model) -> float | None: ...
    def score_choices(self, model: Model) -> list[float]: ...


class Trainer:
    def __init__(
        self, spec: TrainingSpec, model: GradientModel, context: DistributedContext, validator: ModelValidator
    ) -> None:
        self._spec, self._model, self._context, self._validator = spec, model, context, validator
        # A neural model adds a few percent to a blend's NDCG, which does not justify 30 minutes on a CPU.
        default_budget = "5m" if spec.is_blend_member and model.device.type == "cpu" else "30m"
        self._budget_seconds = parse_duration(spec.training.time_budget or default_budget)
        self._optimizer = RowAdam(model.parameters(), model.get_learning_rate_scales())
        self._best_weights: checkpoint.StateDict = {}
        self._step: TrainingStep
        self._checkpoint_path = f"{spec.dataset.training_directory}/{spec.name}.checkpoint"
        self._progress, self._resume_state = checkpoint.load_checkpoint(self._checkpoint_path)
        self.result, self.start_fold = self._progress.result, self._progress.phase.fold
        self._last_log_seconds = self._last_checkpoint_seconds = self.result.seconds
        self._start_time = time.monotonic() - self.result.seconds

    def train_on_split(self, fold: Fold) -> None:
        """Run each of the model's training stages on `Fold.TRAIN`, or fine-tune on a later `fold`."""
        if fold > Fold.TRAIN:
            return self._fine_tune(self._start_phase(fold, 0))
        for stage, _ in enumerate(self._model.iterate_stages()):
            if stage >= self._progress.phase.stage:
                self._context.broadcast_parameters(self._model)
                self._optimizer.reset_state()
                self._train_stage(self._start_phase(fold, stage))

    def _start_phase(self, fold: Fold, stage: int) -> Phase:
        """Return a new phase or, on the first call after loading a checkpoint, restore the interrupted one."""
        if state_dicts := self._resume_state:
            self._model.load_state_dict(state_dicts["model"])
            self._optimizer.load_state_dict(state_dicts["optimizer"])
            self._best_weights, self._resume_state, self.result.resumed_at = state_dicts["best"], {}, self.result.steps
            logger.info(f"{self._spec.name}: resuming from the checkpoint at step {self.result.steps:,}")
        else:
            self._progress.phase = Phase(fold=fold, stage=stage, start_seconds=self.result.seconds)
        self._step = TrainingStep(self._model, self._optimizer, self._context, self._spec.training.mixed_precision)
        return self._progress.phase

    def _train_stage(self, phase: Phase) -> None:
        """Train until early stopping or a limit, then restore the weights with the best validation score."""
        result = self.result
        result.stopped_by = None
        for is_epoch_end in self._run_steps(phase):
            if phase.steps == self._spec.training.max_steps:
                result.stopped_by = "training.max_steps"
            elif self._get_remaining_seconds(phase) <= 0:
                result.stopped_by = "training.time_budget"
            interval = MIN_VALIDATION_INTERVAL if is_epoch_end else MAX_VALIDATION_INTERVAL
            if result.stopped_by or phase.steps - phase.last_validation_step >= interval:
                self._run_validation(phase)
            if result.stopped_by:
                break
        if self._best_weights:
            self._model.load_state_dict(self._best_weights)
        self._best_weights = {}

    def _run_validation(self, phase: Phase) -> None:
        result, loss, score = self.result, self._check_divergence(), self._validator.compute_score(self._model)
        result.curve.append(ValidationCheck(step=result.steps, loss=loss, score=score, seconds=result.seconds))
        phase.last_validation_step, phase.validations_since_best = phase.steps, phase.validations_since_best + 1
        if score is not None and (phase.best_score is None or score > phase.best_score):
            phase.best_score, phase.validations_since_best, self._progress.best_epoch = score, 0, phase.epochs
            self._best_weights = {key: tensor.to("cpu", copy=True) for key, tensor in self._model.state_dict().items()}
        if phase.validations_since_best >= self._spec.training.patience:
            result.stopped_by = "no users to validate on" if score is None else "no gain on validation"

    def _fine_tune(self, phase: Phase) -> None:
        """Train on a held-out fold. Past the deadline, it still gets its fraction of the time budget or one epoch."""
        fraction = CUMULATIVE_BUDGET_FRACTIONS[phase.fold] - CUMULATIVE_BUDGET_FRACTIONS[Fold(phase.fold - 1)]
        for _ in self._run_steps(phase):
            may_stop = phase.epochs >= 1 or self.result.seconds - phase.start_seconds >= fraction * self._budget_seconds
            if self._get_lr_multiplier(phase) <= 0 or (may_stop and self._get_remaining_seconds(phase) <= 0):
                break
        self._check_divergence()

    def _get_lr_multiplier(self, phase: Phase) -> float:
        """Constant on `Fold.TRAIN`; a linear decay to zero in fine-tuning."""
        return 1 if phase.fold == Fold.TRAIN else 1 - phase.epochs / self._get_fine_tune_epochs()

    def _get_fine_tune_epochs(self) -> float:
        return max(2, FINE_TUNE_EPOCH_FRACTION * self._progress.best_epoch)

    def _get_remaining_seconds(self, phase: Phase) -> float:
        return CUMULATIVE_BUDGET_FRACTIONS[phase.fold] * self._budget_seconds - self.result.seconds

    def _run_steps(self, phase: Phase) -> Iterator[bool]:
        """Take steps indefinitely, or none if no worker has examples. After each, yield whether it ended an epoch.

        An epoch ends when the worker with the most examples finishes it; the other workers cycle through theirs.
        """
        spec, context, result = self._spec, self._context, self.result
        replay_ratio = 0 if result.stopped_by == "training.time_budget" else REPLAY_RATIO
        partition = spec.dataset.select_partition(context.rank, context.world_size)
        loader = ChunkLoader(partition, phase.fold, self._model, spec.training.favor_recent, replay_ratio)
        sampler = BatchSampler(loader, [spec.seed, context.rank, phase.fold, phase.stage], spec.training.batch_scale)
        batches = islice(sampler, phase.steps, None)
        while True:
            batch = next(batches, None)
            progress = (batch.epochs, batch.events.numel(), batch.batch_scale) if batch else (math.inf, 0, 0)
            epochs, batch_sizes, scales, elapsed = context.all_gather(*progress, time.monotonic() - self._start_time).T
            if not batch_sizes.any():
                return
            learning_rate = scale_learning_rate(self._model.options.learning_rate, scales.max(), context.world_size)
            min_step_count = phase.steps + self._estimate_remaining_steps(phase)
            self._step.compile_if_worthwhile(min_step_count, self._get_remaining_seconds(phase))
            self._train_step(batch, self._get_lr_multiplier(phase) * learning_rate)
            result.steps, result.examples = result.steps + 1, result.examples + int(batch_sizes.sum())
            result.seconds, previous_epochs = round(elapsed[0], 3), phase.epochs
            phase.steps, phase.epochs = phase.steps + 1, float(epochs.min())
            yield int(phase.epochs) > int(previous_epochs)
            if result.seconds - self._last_checkpoint_seconds >= parse_duration(spec.training.checkpoint_every):
                self._save_checkpoint()
            if result.seconds - self._last_log_seconds > LOG_INTERVAL_SECONDS:
                self._log_progress(phase)

    def _train_step(self, batch: SampledBatch | None, learning_rate: float) -> None:
        step, is_cuda = self.result.steps, self._model.device.type == "cuda"
        seed = int(np.random.default_rng([self._spec.seed, self._context.rank, len(Fold), step]).integers(2**62))
        (torch.cuda.manual_seed if is_cuda else torch.default_generator.manual_seed)(seed)
        self._step.run(batch, step, learning_rate)

    def _check_divergence(self) -> float:
        """Return the mean loss since the last call. A bounded loss can hide exploding weights, so both are checked."""
        self._context.all_reduce_masks(self._model)
        loss = self._context.all_reduce_ratio(*self._step.pop_loss_totals()) or 0
        weights = (parameter.detach() for parameter in self._model.parameters() if parameter.numel())
        is_bounded = all(weight.min() > -MAX_ABS_WEIGHT and weight.max() < MAX_ABS_WEIGHT for weight in weights)
        if not math.isfinite(loss) or not is_bounded:
            raise InputError(
                f"Training {self._spec.name} diverged by step {self.result.steps}, so nothing was published. "
                f"Lower {self._spec.name}.learning_rate, which is {self._model.options.learning_rate:g}."
            )
        return loss

    def _save_checkpoint(self) -> None:
        self._context.all_reduce_masks(self._model)
        if self._context.rank == 0:
            state_dicts = {"model": self._model.state_dict(), "optimizer": self._optimizer.state_dict()}
            checkpoint.save_checkpoint(self._checkpoint_path, self._progress, best=self._best_weights, **state_dicts)
        self._last_checkpoint_seconds = self._context.all_gather(time.monotonic() - self._start_time)[0, 0]

    def _estimate_remaining_steps(self, phase: Phase) -> float:
        """Return the number of steps that `phase` has left if the validation score does not improve."""
        epoch_steps = phase.steps / phase.epochs if phase.epochs else 0
        if phase.fold > Fold.TRAIN:
            return (self._get_fine_tune_epochs() - phase.epochs) * epoch_steps
        interval = min(max(epoch_steps, MIN_VALIDATION_INTERVAL), MAX_VALIDATION_INTERVAL)
        step_count = (self._spec.training.patience - phase.validations_since_best) * interval
        return min(step_count, (self._spec.training.max_steps or math.inf) - phase.steps)

    def _log_progress(self, phase: Phase) -> None:
        name, result, phase_seconds = self._spec.name, self.result, self.result.seconds - phase.start_seconds
        self._last_log_seconds, eta = (
            result.seconds,
            self._estimate_remaining_steps(phase) * phase_seconds / phase.steps,
        )
        if phase.fold > Fold.TRAIN:
            return logger.info(f"{name}: fine-tuning on the newest events, ETA {format_duration(eta)}")
        max_eta, score = self._get_remaining_seconds(phase), phase.best_score
        metric = "" if score is None else f", best validation {'NDCG' if score >= 0 else 'RMSE'} {abs(score):.4f}"
        logger.info(
            f"{name}: epoch {phase.epochs:.1f}, {result.examples / result.seconds:,.0f} examples/s{metric}; "
            f"ETA {format_duration(min(eta, max_eta))} without further improvement, {format_duration(max_eta)} at most"
        )


def scale_learning_rate(learning_rate: float, batch_scale: float, world_size: int) -> float:
    """Scale by the square root of each factor of the batch size. `batch_scale` raises it only up to a limit."""
    return min(learning_rate * batch_scale**0.5, max(learning_rate, MAX_SCALED_LEARNING_RATE)) * world_size**0.5
