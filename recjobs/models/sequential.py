"""The base of models that encode a window of the history as vectors and are trained on next-item prediction.

Shapes: B users, L events (newest first), K vectors per user, d dimensions.
"""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from recjobs.data.catalog import Catalog
from recjobs.data.history_tensors import HistoryTensors
from recjobs.kernels.ragged_tensor import gather
from recjobs.kernels.shapes import get_max_size, is_padded
from recjobs.models import trend
from recjobs.models.base import EmbeddingModel, GradientModel, GradientOptions, TrainingBatch
from recjobs.models.layers import ItemEmbedding, embed_unique
from recjobs.models.softmax import NegativeSampler, SampledSoftmax
from recjobs.options import SearchSpace

_CPU_BLOCK_USERS, _ACCELERATOR_BLOCK_EVENTS = 256, 2**18  # in scoring


class SequentialOptions(GradientOptions):
    search_space: ClassVar[SearchSpace] = GradientOptions.search_space | {
        "window": [10, 25, 50, 100],
        "dropout": (0.0, 0.6),
    }

    window: int = Field(50, ge=1, le=2000)
    """The number of a user's newest events that the model reads."""
    negatives: int = Field(1024, ge=1, le=100_000)
    """Negatives sampled per batch for the softmax."""


class Window(NamedTuple):
    table: Tensor  # [distinct items, d] embeddings
    indices: Tensor  # [B, L] rows of `table`
    valid_mask: Tensor  # [B, L], false for padding
    weights: Tensor  # [B, L] event weights, 0 for padding
    context: Any  # the result of `SequentialModel.read_context`


class SequentialModel(EmbeddingModel, GradientModel):
    """Except in a paper form, the window's items are never negatives, because they are never recommended, and an extra
    last dimension of the vectors holds the trend offset."""

    items: ItemEmbedding

    @abstractmethod
    def encode_users(self, window: Window) -> tuple[Tensor, Tensor]:
        """Return the user vectors [B, K, d] and a mask [B, K] of those that exist."""

    def read_context(self, users: HistoryTensors, rows: Tensor, events: Tensor) -> Any:
        """Return what `encode_users` needs besides the items, for the users at `rows` [B] and their `events` [B, L]."""

    def encode_items(self, embeddings: Tensor) -> Tensor:
        """Map item embeddings to the item vectors that are scored."""
        return embeddings

    def encode_queries(self, window: Window, label_vectors: Tensor) -> Tensor:
        """Return the vectors [B, d] that training scores against `label_vectors` [B, d] and the negatives."""
        return self.encode_users(window)[0][:, 0]

    @property
    def is_paper_form(self) -> bool:
        return self.options.form == "paper"

    @property
    def label_size(self) -> int:
        return self.options.negatives + 2 * self.options.window * self.items.ids.weight.shape[1]

    def set_catalog(self, catalog: Catalog) -> None:
        super().set_catalog(catalog)
        self.sampler = NegativeSampler(catalog, self.device)

    def list_choices(self) -> list[str]:
        return [] if self.is_paper_form else trend.CHOICES

    def list_examples(self, histories: HistoryTensors) -> tuple[Tensor, Tensor]:
        positions = histories.items.positions
        return positions > 0, positions.clamp(max=self.options.window)

    def locate_window(self, users: HistoryTensors, rows: Tensor, stops: Tensor) -> tuple[Tensor, Tensor]:
        """Return the indices [B, L] of the events before `stops` [B], and their valid mask.

        Padding repeats the user's oldest event. The indices of a user with no events may be out of range.
        """
        starts = users.items.offsets[rows]
        length = get_max_size(stops - starts, min(self.options.window, users.items.max_length))
        events = stops[:, None] - 1 - torch.arange(length, device=self.device)
        return events.maximum(starts[:, None]), events >= starts[:, None]

    def embed_window(
        self, users: HistoryTensors, rows: Tensor, events: Tensor, valid_mask: Tensor, *extra_items: Tensor
    ) -> tuple[Window, list[Tensor]]:
        """Return the window of `events`, and each of `extra_items` as row indices into `Window.table`."""
        table, (indices, *extra_indices) = embed_unique(self.items, gather(users.items.values, events), *extra_items)
        # Scoring uses float64, so that a user's rounded vectors do not depend on the other users in the batch.
        table = table if self.training else table.double()
        weights = (gather(users.weights, events) * valid_mask).to(table.dtype)
        return Window(table, indices, valid_mask, weights, self.read_context(users, rows, events)), extra_indices

    def read_inputs(self, batch: TrainingBatch) -> tuple:
        users, rows, labels = batch.histories, batch.rows, batch.labels
        negatives = self.sampler.sample_negatives(self.options.negatives)
        events, valid_mask = self.locate_window(users, rows, batch.events)
        window, extra_indices = self.embed_window(users, rows, events, valid_mask, labels, negatives.items)
        excluded = (
            labels[:, None] if self.is_paper_form else torch.column_stack([labels, gather(users.items.values, events)])
        )
        return window, SampledSoftmax(negatives.log_weights, *negatives.locate(excluded)), *extra_indices

    def compute_loss(self, window: Window, softmax: SampledSoftmax, labels: Tensor, negatives: Tensor) -> Tensor:
        rows = F.embedding(torch.cat([labels, negatives]), window.table)
        label_vectors, negative_vectors = self.encode_items(rows).split([len(labels), len(negatives)])
        queries = self.encode_queries(window, label_vectors)
        return softmax.compute_losses(queries, label_vectors, negative_vectors).mean()

    def compute_similarity_vectors(self) -> Tensor:
        return self.items.embed_catalog()

    def compute_item_vectors(self) -> Tensor:
        vectors = self.encode_items(self.items.embed_catalog())
        if self.is_paper_form:
            return vectors
        return torch.cat([vectors, self.to_tensor(self.compute_offsets())[:, None]], 1)

    def compute_offsets(self) -> np.ndarray:
        """Return the last dimension of the item vectors."""
        return trend.compute_offsets(self.catalog, int(self.choice), time_decayed=True)

    def compute_user_vectors(self, users: HistoryTensors) -> tuple[Tensor, Tensor]:
        block_size = _ACCELERATOR_BLOCK_EVENTS // self.options.window if is_padded(self.device) else _CPU_BLOCK_USERS
        by_length, blocks = users.items.lengths.argsort(), []
        for rows in by_length.split(block_size):
            events, valid_mask = self.locate_window(users, rows, users.items.offsets[rows + 1])
            blocks.append(self.encode_users(self.embed_window(users, rows, events, valid_mask)[0]))
        vector_count, order = max(mask.shape[1] for _, mask in blocks), by_length.argsort()
        mask = torch.cat([F.pad(mask, (0, vector_count - mask.shape[1])) for _, mask in blocks])[order]
        vectors = torch.cat([F.pad(block.float(), (0, 0, 0, vector_count - block.shape[1])) for block, _ in blocks])
        vectors = F.pad(vectors[order], (0, int(not self.is_paper_form)), value=1)
        return vectors.masked_fill(~mask[..., None], 0), mask
