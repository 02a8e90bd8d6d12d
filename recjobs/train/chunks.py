"""Loads training shards to the device, as flat tensors. A chunk is the shards that are resident together."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from recjobs.data.catalog import TRAINING_HALF_LIFE
from recjobs.data.dataset import Dataset, Fold
from recjobs.data.history_tensors import HistoryTensors
from recjobs.kernels.ragged_tensor import RaggedTensor, gather
from recjobs.models.base import GradientModel

REPLAY_RATIO = 3  # older examples per new example in fine-tuning, clipped to 10% to 100% of the older examples
READER_THREAD_COUNT = 4
MIN_REDUCED_EPOCH = 8192  # `GradientModel.example_rate` leaves a chunk at least this many examples


@dataclass(frozen=True, eq=False)
class Chunk:
    histories: HistoryTensors
    loss_weights: Tensor  # by event
    examples: Tensor  # event indices
    sizes: Tensor  # by example: see `GradientModel.list_examples`
    cumulative_rates: Tensor  # by example: the running sum of the expected number of samples in an epoch
    sample_count: int  # examples in an epoch
    label_count: int  # events to predict in an epoch


@dataclass(frozen=True)
class ChunkLoader:
    """Loads the examples up to `last_fold`, with sampling rates by event weight and, if `favor_recent`, recency."""

    dataset: Dataset
    last_fold: Fold
    model: GradientModel
    favor_recent: bool = True
    replay_ratio: int = REPLAY_RATIO

    def group_shards(self, capacity: int) -> list[list[int]]:
        """Return the shards of each chunk: about `capacity` events at most, or one shard. Shards have similar sizes."""
        shards = self.dataset.shards
        if not capacity or len(shards) < 2:
            return [[shard] for shard in shards]
        first_shard = self.dataset.read_shard(shards[0]).get_histories(Fold.TEST)
        shard_size = 1 + max(len(first_shard.items.values), len(first_shard.seen.values))
        chunk_count = min(len(shards), -(-len(shards) * shard_size // capacity))
        return [shards[index::chunk_count] for index in range(chunk_count)]

    def load_chunks(self, shard_groups: Iterable[list[int]], prefetch: bool) -> Iterator[Chunk]:
        """Yield a chunk for each of the endless `shard_groups`. With `prefetch`, a thread copies the next one."""
        if not prefetch:
            yield from map(self.load_chunk, shard_groups)
            return
        with ThreadPoolExecutor(1) as pool:
            for current, _ in pairwise(pool.submit(self._copy_shards, shards) for shards in shard_groups):
                yield self._build_chunk(current.result())

    def load_chunk(self, shards: list[int]) -> Chunk:
        return self._build_chunk(self._copy_shards(shards))

    def _copy_shards(self, shards: list[int]) -> list[HistoryTensors]:
        def copy_shard(shard: int) -> HistoryTensors:
            histories = self.dataset.read_shard(shard).get_histories(self.last_fold)
            return HistoryTensors.from_histories(histories, self.model.device)

        if len(shards) == 1:  # another thread would get its own memory arena
            return [copy_shard(shards[0])]
        with ThreadPoolExecutor(READER_THREAD_COUNT) as pool:
            return list(pool.map(copy_shard, shards))

    def _build_chunk(self, shards: list[HistoryTensors]) -> Chunk:
        model, histories = self.model, self.model.filter_histories(_concatenate(shards))
        is_example, sizes = model.list_examples(histories)
        examples = is_example[: int(histories.items.offsets[-1])].nonzero()[:, 0]
        sizes, weights = sizes[examples], self._compute_sampling_weights(histories)
        rates = self._compute_rates(weights[examples], histories.folds[examples] == self.last_fold)
        rates *= min(1, max(model.example_rate, MIN_REDUCED_EPOCH / max(1, float(rates.sum()))))
        label_count = sample_count = round(float(rates.sum()))
        loss_weights = weights.new_ones((), dtype=torch.float32).expand_as(weights)
        if model.sequence_length and sample_count:
            # A sequence is sampled by the weight of its last label, so its other labels are weighted relative to that.
            sequences = torch.searchsorted(examples, torch.arange(len(weights), device=model.device))
            loss_weights = (weights / gather(weights[examples], sequences)).float()
            label_count = round(float(rates @ sizes.double()))
        return Chunk(histories, loss_weights, examples, sizes, rates.cumsum(0), sample_count, label_count)

    def _compute_sampling_weights(self, histories: HistoryTensors) -> Tensor:
        weights, split = histories.weights.double(), self.dataset.split
        if not self.model.samples_events:
            return torch.ones_like(weights)
        if self.favor_recent and split.kind == "time" and split.window_us:
            ages_us = (split.ends_us[self.last_fold] - histories.times).clamp(min=0).double()
            weights *= 1e-9 + torch.exp2(-ages_us / (TRAINING_HALF_LIFE * split.window_us))
        return weights

    def _compute_rates(self, weights: Tensor, is_new: Tensor) -> Tensor:
        """Return each example's expected number of samples in an epoch, which has as many samples as examples.

        In fine-tuning, it has each example of `last_fold` once, and some older ones against catastrophic forgetting.
        """
        if self.last_fold == Fold.TRAIN or not self.model.samples_events:
            return weights * (len(weights) / weights.sum())
        new_count = int(is_new.sum())
        older_count = len(weights) - new_count
        replay_count = min(max(self.replay_ratio * new_count, older_count // 10), older_count)
        return torch.where(is_new, 1, weights * (replay_count / (weights * ~is_new).sum()))


def _concatenate(parts: list[Any]) -> Any:
    """Concatenate tensors, or the rows of `RaggedTensor` or `HistoryTensors` objects that have no padding."""
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)
    if isinstance(parts[0], RaggedTensor):
        offsets = F.pad(torch.cat([part.lengths for part in parts]).cumsum(0), (1, 0))
        return RaggedTensor(offsets, torch.cat([part.values for part in parts]), max(part.max_length for part in parts))
    return HistoryTensors(*(_concatenate([getattr(part, field.name) for part in parts]) for field in fields(parts[0])))
