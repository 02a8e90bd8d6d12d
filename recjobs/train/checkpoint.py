"""The trainer's progress, and the checkpoint file from which training resumes bit for bit."""

import json
from collections import defaultdict

import safetensors.torch
import torch
from pydantic import BaseModel

from recjobs.data.dataset import Fold
from recjobs.migrations.training import upgrade_checkpoint
from recjobs.runtime import filesystem
from recjobs.train.spec import TrainingResult

type StateDict = dict[str, torch.Tensor]


class Phase(BaseModel, extra="forbid"):
    """One stage of training on `Fold.TRAIN`, or the fine-tuning on a later fold. Steps count from its start."""

    fold: Fold = Fold.TRAIN
    stage: int = 0
    start_seconds: float = 0
    """The value of `TrainingResult.seconds` when the phase started."""
    steps: int = 0
    epochs: float = 0
    last_validation_step: int = 0
    best_score: float | None = None
    validations_since_best: int = 0


class Progress(BaseModel, extra="forbid"):
    phase: Phase = Phase()
    result: TrainingResult = TrainingResult()
    best_epoch: float = 0


def save_checkpoint(path: str, progress: Progress, **state_dicts: StateDict) -> None:
    """Write one file atomically, so that a checkpoint never mixes the state of two steps."""
    tensors = {"progress": torch.frombuffer(bytearray(progress.model_dump_json().encode()), dtype=torch.uint8)}
    for group, state_dict in state_dicts.items():
        tensors |= {f"{group}/{key}": tensor.cpu().contiguous() for key, tensor in state_dict.items()}
    filesystem.write_bytes(path, safetensors.torch.save(tensors))


def load_checkpoint(path: str) -> tuple[Progress, dict[str, StateDict]]:
    """Return the progress and the state dicts by group; the initial progress and `{}` if `path` does not exist."""
    if not filesystem.exists(path):
        return Progress(), {}
    tensors = safetensors.torch.load(filesystem.read_bytes(path))
    progress = json.loads(tensors.pop("progress").numpy().tobytes())
    state_dicts: dict[str, StateDict] = defaultdict(dict)
    for name, tensor in tensors.items():
        group, key = name.split("/")
        state_dicts[group][key] = tensor
    progress, state_dicts = upgrade_checkpoint(progress, state_dicts)
    return Progress.model_validate(progress), state_dicts
