"""Data-parallel training: every worker holds a full replica of the model and applies the same updates."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn

from recjobs.models.layers import UserEmbedding
from recjobs.train.optimizer import Gradient, Gradients, sum_row_gradients

_NO_GRADIENT, _DENSE = -2, -1  # sentinels among the row counts of sparse gradients
# Matched by message: gloo raises a plain RuntimeError, and NCCL the same class for every failure.
_CONNECTION_ERROR = (
    r"(?i)connection (was likely )?(closed|reset|refused|timed out)|(read|write) error|broken pipe|socket closed"
    r"|no route to host|timed out waiting|ncclRemoteError|remote process exit"
)


class WorkerLostError(Exception):
    """A collective failed because another worker did. The root cause is on that worker."""


@dataclass(frozen=True)
class DistributedContext:
    """Collectives on torch's default process group: all workers must call the same methods in the same order."""

    rank: int = 0
    world_size: int = 1
    shares_gpu: bool = False
    """Whether any two workers have the same GPU."""

    def all_gather(self, *scalars: float) -> np.ndarray:
        """Return every worker's `scalars`, with shape [world_size, len(scalars)]."""
        if self.world_size == 1:
            return np.array([scalars], np.float64)
        return self._all_gather_padded(torch.tensor(scalars, dtype=torch.float64), len(scalars)).numpy()

    def all_reduce_mean(self, values: np.ndarray) -> float | None:
        """Return the mean of all workers' `values`, or None if all are empty."""
        return self.all_reduce_ratio(values.sum(), len(values))

    def all_reduce_ratio(self, total: float, count: float) -> float | None:
        """Return the sum of all workers' `total` over that of their `count`, or None if the latter is 0."""
        total, count = self.all_gather(total, count).sum(0)
        return float(total / count) if count else None

    def broadcast_parameters(self, model: nn.Module) -> None:
        """Overwrite the parameters of `model` with those of rank 0."""
        if self.world_size > 1:
            for parameter in model.parameters():
                _run_collective(distributed.broadcast, parameter.data, 0)

    def all_reduce_masks(self, model: nn.Module) -> None:
        """OR the masks of the trained users across workers, each of which has different users."""
        if self.world_size > 1:
            for table in (module for module in model.modules() if isinstance(module, UserEmbedding)):
                _run_collective(distributed.all_reduce, table.interacted.view(torch.uint8), distributed.ReduceOp.MAX)

    def average_gradients(self, parameters: Sequence[Tensor], gradients: Gradients) -> Gradients:
        """Only the rows of a sparse gradient are sent. A worker without a batch has no gradients."""
        local_row_counts = [
            _NO_GRADIENT if not gradient else _DENSE if gradient.rows is None else len(gradient.rows)
            for gradient in map(gradients.get, parameters)
        ]
        row_counts = dict(zip(parameters, self.all_gather(*local_row_counts).astype(np.int64).T, strict=True))
        means = self._average_dense_gradients([param for param in parameters if _DENSE in row_counts[param]], gradients)
        for parameter, counts in row_counts.items():
            if counts.max() > 0:
                means[parameter] = self._average_sparse_gradient(
                    parameter, gradients.get(parameter), counts.clip(min=0)
                )
        return means

    def _average_dense_gradients(self, parameters: list[Tensor], gradients: Gradients) -> Gradients:
        if not parameters:
            return {}
        values = [gradients[param].values if param in gradients else torch.zeros_like(param) for param in parameters]
        bucket = torch.cat([value.flatten() for value in values])
        _run_collective(distributed.all_reduce, bucket)
        means = bucket.div_(self.world_size).split([parameter.numel() for parameter in parameters])
        return {parameter: Gradient(mean.view_as(parameter)) for parameter, mean in zip(parameters, means, strict=True)}

    def _average_sparse_gradient(self, parameter: Tensor, local: Gradient | None, row_counts: np.ndarray) -> Gradient:
        tensors: Any = local or (parameter.detach()[:0], parameter.new_zeros(0, dtype=torch.long))
        values, rows = (self._all_gather_padded(tensor, int(row_counts.max())) for tensor in tensors)
        parts = [Gradient(values[i, :count] / self.world_size, rows[i, :count]) for i, count in enumerate(row_counts)]
        return sum_row_gradients(parts, len(parameter))

    def _all_gather_padded(self, local: Tensor, length: int) -> Tensor:
        """Return every worker's `local`, zero-padded to `length` rows, with shape [world_size, length, ...]."""
        gathered = local.new_zeros(self.world_size, length, *local.shape[1:])
        gathered[self.rank, : len(local)] = local
        _run_collective(distributed.all_gather, list(gathered), gathered[self.rank].clone())
        return gathered


SINGLE_WORKER = DistributedContext()  # needs no process group


def _run_collective(collective: Callable[..., Any], *arguments: Any) -> None:
    try:
        collective(*arguments)
    except RuntimeError as error:
        if not re.search(_CONNECTION_ERROR, str(error)):
            raise
        raise WorkerLostError(f"Lost the connection to another training worker: {error}") from error
