"""Plans the batches of each epoch on the device. All batches of a chunk have one shape."""

from collections.abc import Iterator
from itertools import count, repeat
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recjobs.models.base import GradientModel
from recjobs.train.chunks import Chunk, ChunkLoader

GPU_BYTES_PER_EVENT = 1000  # several chunks of several models may be resident, at 60 bytes an event and more in loading
GPU_BYTES_PER_ACTIVATION = 50  # with gradients and temporaries, a step then takes about a quarter of the memory
BATCHES_PER_BUCKET = 50  # the examples of a bucket are sorted by time, or on a CPU by size to reduce padding
MIN_SCALED_EPOCH_STEPS, MAX_BATCH_SCALE, MAX_SCALED_BATCH_SIZE = 200, 16, 16_384  # for the automatic batch scale


class SampledBatch(NamedTuple):
    chunk: Chunk
    events: Tensor
    epochs: float
    """The fractional number of epochs completed after this batch."""
    batch_scale: int
    """The factor by which the batch is larger than the model's `batch_size`."""


class BatchSampler:
    """Yields batches indefinitely, or none if there are no examples. `seed` determines all of them."""

    def __init__(self, loader: ChunkLoader, seed: list[int], batch_scale: int | None = None) -> None:
        self._loader, self._model, self._seed, self._batch_scale = loader, loader.model, seed, batch_scale

    def __iter__(self) -> Iterator[SampledBatch]:
        device, rng = self._model.device, np.random.default_rng(self._seed)
        generator, is_gpu = torch.Generator(device).manual_seed(int(rng.integers(2**62))), device.type == "cuda"
        gpu_bytes = torch.cuda.get_device_properties(device).total_memory if is_gpu else 0
        groups, scale = self._loader.group_shards(gpu_bytes // GPU_BYTES_PER_EVENT), self._batch_scale
        if len(groups) == 1:
            chunks: Iterator[Chunk] = repeat(self._loader.load_chunk(groups[0]))
        else:
            order = (groups[i] for _ in count() for i in rng.permutation(len(groups)))
            chunks = self._loader.load_chunks(order, prefetch=is_gpu)
        for epoch in count():
            pending = None  # one batch of lookahead, so that the last batch of an epoch can be marked
            for position, chunk in zip(range(len(groups)), chunks, strict=False):
                if not chunk.sample_count:
                    continue
                scale = scale or select_batch_scale(self._model, chunk.label_count * len(groups), gpu_bytes)
                batches = self._plan_epoch(chunk, self._model.batch_size * scale, generator)
                for step in range(len(batches)):
                    if pending:
                        yield pending
                    epoch_fraction = (position + (step + 1) / len(batches)) / len(groups)
                    pending = SampledBatch(chunk, batches[step], epoch + epoch_fraction, scale)
            if not pending:
                return
            yield pending._replace(epochs=epoch + 1.0)

    def _plan_epoch(self, chunk: Chunk, batch_size: int, generator: torch.Generator) -> Tensor:
        """Return the events of each batch: [batches, examples], or [batches, rows, sequence length]."""
        device, length = self._model.device, self._model.sequence_length
        # Systematic sampling: an example is drawn its expected number of times, rounded up or down.
        points = torch.rand(1, generator=generator, dtype=torch.float64, device=device)
        points = points + torch.arange(chunk.sample_count, device=device)
        samples = torch.searchsorted(chunk.cumulative_rates, points, right=True).clamp(max=len(chunk.examples) - 1)
        if length:
            rows = _cut_sequences(chunk, samples, min(length, chunk.label_count), generator)
            return rows[_shuffle_into_batches(len(rows), max(1, round(batch_size / length)), generator)]
        batches, by_time = (
            samples[_shuffle_into_batches(len(samples), batch_size, generator)],
            self._model.groups_by_time,
        )
        for bucket in batches.split(BATCHES_PER_BUCKET) if by_time or device.type == "cpu" else ():
            keys = chunk.histories.times[chunk.examples[bucket]] if by_time else chunk.sizes[bucket]
            bucket.copy_(bucket.flatten()[keys.flatten().argsort(stable=True)].view_as(bucket))
        return chunk.examples[batches[torch.randperm(len(batches), generator=generator, device=device)]]


def select_batch_scale(model: GradientModel, label_count: int, gpu_bytes: int) -> int:
    """Return a power of two for an epoch of `label_count` labels; 1 on a CPU, where `gpu_bytes` is 0.

    A GPU takes about as long for a small batch as for a large one, but a model needs many steps.
    """
    max_by_memory = gpu_bytes // (GPU_BYTES_PER_ACTIVATION * model.label_size) if model.label_size else 0
    batch_size = min(label_count // MIN_SCALED_EPOCH_STEPS, MAX_SCALED_BATCH_SIZE, max_by_memory)
    return 2 ** max(0, min(batch_size // model.batch_size, MAX_BATCH_SCALE).bit_length() - 1)


def _shuffle_into_batches(index_count: int, batch_size: int, generator: torch.Generator) -> Tensor:
    """Return a permutation of the indices as [batches, at most `batch_size`]. Its first entries fill the last batch."""
    order, batch_size = (
        torch.randperm(index_count, generator=generator, device=generator.device),
        min(batch_size, index_count),
    )
    return torch.cat([order, order[: -index_count % batch_size]]).view(-1, batch_size)


def _cut_sequences(chunk: Chunk, samples: Tensor, length: int, generator: torch.Generator) -> Tensor:
    """Concatenate the sorted `samples`, and cut them into rows [rows, `length`] of labels, newest first.

    The first copies of all sequences precede the second ones, so a user's consecutive sequences stay consecutive. The
    stream starts at a random label and wraps around.
    """
    device = samples.device
    copies = torch.arange(len(samples), device=device) - torch.searchsorted(samples, samples)
    samples = samples[copies.argsort(stable=True)]
    stops, start = chunk.sizes[samples].cumsum(0), torch.randint(2**31, (1,), generator=generator, device=device)
    positions = (start + torch.arange(-(-chunk.label_count // length) * length, device=device)) % stops[-1]
    sequences = torch.searchsorted(stops, positions, right=True)
    return ((chunk.examples[samples] + 1 - stops)[sequences] + positions).view(-1, length).flip(1)
