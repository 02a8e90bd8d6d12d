"""Base classes: a model is an `EmbeddingModel`, `SparseModel` or `PairScoringModel`, and may be a `GradientModel`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from recjobs.data.catalog import Catalog
from recjobs.data.history_tensors import HistoryTensors
from recjobs.kernels.ragged_tensor import to_device
from recjobs.kernels.sparse_matrix import SparseMatrix
from recjobs.models import trend
from recjobs.options import Options, SearchSpace


class Model(nn.Module, ABC):
    """All learned state is in `state_dict`. Callers pass histories through `filter_histories` first.

    Methods that take `HistoryTensors` read nothing back from an accelerator (see `kernels.shapes`).
    """

    Options: ClassVar[type[Options]]
    has_item_similarity: ClassVar[bool] = True
    """Whether the model defines an item-to-item similarity."""
    needs_neighbors: ClassVar[bool] = False
    """Whether it reads `catalog.item_users` or `catalog.item_neighbors`."""
    stores_all_users: ClassVar[bool] = False
    """Whether its memory grows with the user count, which limits the size of the log."""
    predicts_ratings: ClassVar[bool] = False
    """Whether its pair scores are ratings. Only such a model receives negative interactions."""
    exports_vectors: ClassVar[bool] = False
    """Whether its vectors are published as the `user_interests` and `item_vectors` tables."""
    reads_times: ClassVar[bool] = False
    """Whether scoring reads `Histories.times`."""
    default_choice: ClassVar[int] = 0
    """The index in `list_choices` that applies if validation scores all of them the same."""

    def __init__(self, options: Any, catalog: Catalog) -> None:
        super().__init__()
        self.options = options
        self.choice = nn.Buffer(torch.tensor(0))
        self.known_mask: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.bool), persistent=False)
        self.set_catalog(catalog)

    @property
    def device(self) -> torch.device:
        return self.known_mask.device

    def to(self, device: torch.device | str) -> Self:  # type: ignore[override]
        """Scalar buffers, such as `choice`, select code paths, so they stay on the host."""
        scalars = {name: buffer for name, buffer in self.named_buffers(recurse=False) if not buffer.dim()}
        super().to(device)
        self._buffers.update(scalars)
        return self

    @classmethod
    def get_variant(cls, options: Any) -> type["Model"]:
        """Return the class that implements `options`."""
        return cls

    @classmethod
    def adapt_to_untimed_log(cls, options: Any) -> Any:
        """Return the options for a log that was meant to be split by time, and could not be."""
        return options

    @classmethod
    def scores_by_vectors(cls) -> bool:
        """Return whether a pair's score is a dot product, which is cheap enough for every user and item."""
        return issubclass(cls, EmbeddingModel) and not issubclass(cls, PairScoringModel)

    def set_catalog(self, catalog: Catalog) -> None:
        """Use the catalog as of another fold. A later fold has more known items and newer counts."""
        self.catalog, self.known_mask = catalog, self.to_tensor(catalog.known_mask)

    def update_serving_catalog(self, catalog: Catalog) -> None:
        """Take newer trends and eligibility from `catalog` for the model's items, without retraining."""
        items = slice(len(self.catalog))
        self.catalog = replace(self.catalog, trends=catalog.trends[:, items], eligible=catalog.eligible[items])

    def fit_shards(self, shards: Iterable[HistoryTensors]) -> None:
        """Fit without gradients, on all histories up to the fold of `self.catalog`."""

    def list_choices(self) -> list[str]:
        """Describe the scoring configurations that need no retraining. Validation sets `choice` to the best's index."""
        return []

    def filter_histories(self, users: HistoryTensors) -> HistoryTensors:
        """Keep the events on known items and, unless `predicts_ratings`, only the positive ones."""
        known = users.keep_items(self.known_mask)
        return known if self.predicts_ratings else known.keep_positive()

    def to_tensor(self, array: np.ndarray) -> Tensor:
        return to_device(array, self.device)


class EmbeddingModel(Model):
    """Scores an item by the maximum dot product of its vector with the user's vectors."""

    @abstractmethod
    def compute_item_vectors(self) -> Tensor:
        """Return [items, d]."""

    @abstractmethod
    def compute_user_vectors(self, users: HistoryTensors) -> tuple[Tensor, Tensor]:
        """Return finite float32 vectors [users, K, d], and the mask [users, K] of the leading ones that exist.

        The list of a user with no vector is backfilled.
        """

    def compute_similarity_vectors(self) -> Tensor:
        """Return [items, d] vectors whose cosine is the item-to-item similarity."""
        return self.compute_item_vectors()


class SparseModel(Model):
    """Scores are a sparse matrix product times a weight per item. An item with score 0 is not recommended."""

    needs_neighbors = True

    @abstractmethod
    def compute_factors(self, users: HistoryTensors) -> tuple[SparseMatrix, SparseMatrix]:
        """Return the operands of the product: [users, m] and [m, items]."""

    def compute_item_weights(self) -> np.ndarray:
        return np.exp(trend.compute_offsets(self.catalog, int(self.choice), time_decayed=False))


class PairScoringModel(Model):
    """Scores given user-item pairs, so it reranks candidates: item neighbors, trending items and any vector matches."""

    needs_neighbors = True

    @property
    def candidate_count(self) -> int:
        """Candidates per source and user. With 0, the model ranks by its vectors only."""
        return self.options.candidates

    @abstractmethod
    def score_pairs(self, users: HistoryTensors, items: Tensor) -> Tensor:
        """Return the float64 scores of `items` [users, n]. The score of padding, which is -1, is arbitrary."""


class GradientOptions(Options):
    search_space: ClassVar[SearchSpace] = {"learning_rate": (0.001, 0.03)}
    paper_defaults: ClassVar[dict[str, Any]] = {}

    learning_rate: PositiveFloat = 0.005
    """Adam's learning rate."""
    batch_size: PositiveInt = 512
    """Examples per training step."""

    @model_validator(mode="before")
    @classmethod
    def _apply_paper_defaults(cls, values: Any) -> Any:
        return cls.paper_defaults | values if isinstance(values, dict) and values.get("form") == "paper" else values


@dataclass(frozen=True)
class TrainingBatch:
    """The examples of one step, on the model's device."""

    histories: HistoryTensors
    events: Tensor
    """Indices of the events of `histories` to predict: [examples], or [rows, `GradientModel.sequence_length`]."""
    weights: Tensor
    """The relative weight of each of `events` in the loss. Only the labels of a sequence differ in it."""
    step: Tensor
    """The number of preceding training steps."""

    @property
    def rows(self) -> Tensor:
        return torch.searchsorted(self.histories.items.offsets, self.events, right=True) - 1

    @property
    def labels(self) -> Tensor:
        return self.histories.items.values[self.events].long()


class GradientModel(Model):
    """Trained by `Trainer`. A table that grows with the catalog or the users must be a `SparseEmbedding`.

    A step is `compute_loss(*read_inputs(batch))`. On an accelerator it is captured once and replayed, so both methods
    must run the same operations on the same shapes for every batch, and draw random numbers from torch.
    """

    samples_events: ClassVar[bool] = True
    """Whether an example is one event to predict. Otherwise the event represents its whole user or item."""
    mixed_precision: ClassVar[bool] = True

    @property
    def batch_size(self) -> int:
        return self.options.batch_size

    @property
    def sequence_length(self) -> int | None:
        """The row length of `TrainingBatch.events`, if an example is a run of consecutive events to predict."""
        return None

    @property
    def example_rate(self) -> float:
        """The fraction of the examples in an epoch. It is below 1 if an example has several labels."""
        return 1

    @property
    def groups_by_time(self) -> bool:
        """Whether the examples of a batch must be close in time."""
        return False

    @property
    def label_size(self) -> int | None:
        """About how many activations a label adds to a step. With None, a GPU does not enlarge the batches."""
        return None

    def get_learning_rate_scales(self) -> dict[Tensor, float]:
        """Return the factor of `learning_rate` for each parameter where it is not 1."""
        return {}

    def iterate_stages(self) -> Iterable[None]:
        """Set up each training stage, then yield. A stage runs until the validation score stops improving."""
        yield

    @abstractmethod
    def list_examples(self, histories: HistoryTensors) -> tuple[Tensor, Tensor]:
        """Return the mask of the events that can be examples, and each event's size as an example.

        The size is the length of the input, which groups the batches, or that of the sequence that the event ends.
        """

    @abstractmethod
    def read_inputs(self, batch: TrainingBatch) -> tuple:
        """Sample negatives and read embedding rows. Return the arguments of `compute_loss`."""

    @abstractmethod
    def compute_loss(self, *inputs: Any, **_: Any) -> Tensor:
        """The dense part of a step, which may be compiled. It reads neither histories nor a `SparseEmbedding`."""
