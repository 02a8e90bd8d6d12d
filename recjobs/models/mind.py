"""MIND: dynamic routing clusters a user's history into several interest vectors (Li et al. 2019).

Shapes: B users, L behaviors (events, newest first), K interests, d dimensions.

`form = "paper"` is the published model. As in ComiRec, gradients flow through the last routing round only. Scoring uses
one stored sample of the initial logits, so it is deterministic. The default form scores better by these departures:

- Routing is initialized by farthest-point sampling of the behaviors, not at random, and its logits are scaled cosines.
- Each position has a learned weight, and a learned offset gives every interest a fraction of all behaviors.
- Scores are cosines over a temperature, scaled down for interests of low-weight events (views, against purchases).
- The ReLU layers are residual. They and the bilinear map have a quarter of the learning rate.
- The history's items are not negatives, because they are never recommended.
- An extra last dimension holds the item's current popularity.
- The loss is that of `window_loss`. With it, routing is softer, and a repeated item is one behavior.
"""

from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from recjobs.data.catalog import Catalog
from recjobs.data.history_tensors import HistoryTensors
from recjobs.errors import InputError
from recjobs.kernels.ragged_tensor import gather
from recjobs.kernels.shapes import get_max_size
from recjobs.models import window_loss
from recjobs.models.bags import Bags
from recjobs.models.base import TrainingBatch
from recjobs.models.layers import (
    AttributeEmbedding,
    Dropout,
    ItemEmbedding,
    Linear,
    normalize,
    scale_linear_learning_rates,
)
from recjobs.models.sequential import SequentialModel, SequentialOptions, Window
from recjobs.options import SearchSpace

ROUTING_LOGIT_SCALES = {"next_event": 10, "window": 2}  # the routing logit for a cosine of 1
_NEXT_EVENT_DEFAULTS = {"loss": "next_event", "learning_rate": 0.005, "batch_size": 512, "window": 50}
_NEXT_EVENT_DEFAULTS |= {"negatives": 1024, "temperature": 0.1, "dropout": 0.2}


class MindOptions(SequentialOptions):
    search_space: ClassVar[SearchSpace] = SequentialOptions.search_space | {
        "window": [25, 50, 100, 200],
        "interests": (1, 8),
        "dimensions": [32, 64, 128],
        "temperature": (0.04, 0.3),
    }

    form: Literal["improved", "paper"] = "improved"
    """`paper` disables every departure from the published model."""
    loss: Literal["window", "next_event"] = "window"
    """What training predicts. The paper form, `power` and a log without a time split select `next_event`."""
    learning_rate: PositiveFloat = 0.01
    """Adam's learning rate. For `next_event`, 0.005 by default."""
    batch_size: PositiveInt = 256
    """Examples per training step. For `next_event`, 512 by default."""
    window: int = Field(200, ge=1, le=2000)
    """The number of a user's newest items that the model reads. For `next_event`, 50 events by default."""
    negatives: int = Field(512, ge=1, le=100_000)
    """Negatives sampled per batch for the softmax. For `next_event`, 1024 by default."""
    interests: int = Field(4, ge=1, le=64)
    """The maximum number of interests per user. A history of n events has log2 n, rounded down."""
    dimensions: int = Field(64, ge=1, le=1024)
    """The embedding size."""
    rounds: int = Field(3, ge=1, le=20)
    """Dynamic routing iterations."""
    power: float | None = Field(None, ge=0, le=100)
    """The exponent p of label-aware attention. If unset, attention is hard: the label selects one interest."""
    temperature: PositiveFloat = 0.15
    """Improved form: the softmax temperature, which divides the cosines. For `next_event`, 0.1 by default."""
    dropout: float = Field(0.3, ge=0, lt=1)
    """Improved form: the dropout rate on the interests. For `next_event`, 0.2 by default."""

    @model_validator(mode="before")
    @classmethod
    def _apply_loss_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        has_attention = values.get("form") == "paper" or values.get("power") is not None
        if has_attention and values.get("loss") == "window":
            raise InputError('mind.power and mind.form = "paper" require mind.loss = "next_event", and it is "window".')
        return _NEXT_EVENT_DEFAULTS | values if has_attention or values.get("loss") == "next_event" else values


class Mind(SequentialModel):
    Options = MindOptions
    options: MindOptions
    exports_vectors = True

    def __init__(self, options: MindOptions, catalog: Catalog) -> None:
        super().__init__(options, catalog)
        d, tokens = options.dimensions, catalog.profile_tokens
        self.items = ItemEmbedding(catalog, d, std=0.1)
        self.profile = AttributeEmbedding(tokens, d // 4 + 1, std=0.1) if len(tokens) else None
        self.bilinear = Linear(d, d, bias=False)
        self.hidden = Linear(d + (self.profile.total_width if self.profile else 0), 2 * d)
        self.output = Linear(2 * d, d)
        self.dropout = Dropout(options.dropout)
        nn.init.eye_(self.bilinear.weight)
        if self.is_paper_form:
            self.initial_logits = nn.Buffer(torch.randn(options.interests, options.window))
        else:
            nn.init.zeros_(self.output.weight)
            nn.init.zeros_(self.output.bias)
            self.log_position_weights = nn.Parameter(-0.5 * torch.arange(1, options.window + 1).log())
            self.routing_offset = nn.Parameter(torch.tensor(0.3))

    @classmethod
    def adapt_to_untimed_log(cls, options: MindOptions) -> MindOptions:
        if options.loss != "window":
            return options
        return MindOptions(**options.model_dump(exclude_defaults=True), loss="next_event")

    @property
    def predicts_window(self) -> bool:
        return self.options.loss == "window"

    @property
    def example_rate(self) -> float:
        return window_loss.EXAMPLE_RATE if self.predicts_window else 1

    @property
    def groups_by_time(self) -> bool:
        return self.predicts_window

    def filter_histories(self, users: HistoryTensors) -> HistoryTensors:
        users = super().filter_histories(users)
        return users.deduplicate() if self.predicts_window else users

    def list_choices(self) -> list[str]:
        return window_loss.list_choices(self.catalog) if self.predicts_window else super().list_choices()

    def compute_offsets(self) -> np.ndarray:
        if self.predicts_window:
            return window_loss.compute_popularity_offsets(self.catalog, int(self.choice))
        return super().compute_offsets()

    def read_inputs(self, batch: TrainingBatch) -> tuple:
        if not self.predicts_window:
            return super().read_inputs(batch)
        users, rows = batch.histories, batch.rows
        events, valid_mask = self.locate_window(users, rows, batch.events)
        history = gather(users.items.values, events)
        labels, negatives, softmax = window_loss.sample_labels(batch, history, self.catalog, self.options.negatives)
        window, extra_indices = self.embed_window(users, rows, events, valid_mask, labels, negatives)
        return window, softmax, *extra_indices

    def compute_loss(self, window: Window, softmax: Any, labels: Tensor, negatives: Tensor) -> Tensor:
        if not self.predicts_window:
            return super().compute_loss(window, softmax, labels, negatives)
        table = self.encode_items(window.table)
        return softmax.compute_loss(
            *self.encode_users(window), F.embedding(labels, table), F.embedding(negatives, table)
        )

    def get_learning_rate_scales(self) -> dict[Tensor, float]:
        return {} if self.is_paper_form else scale_linear_learning_rates(self)

    def read_context(self, users: HistoryTensors, rows: Tensor, events: Tensor) -> Tensor | None:
        """Return the concatenated embeddings of the user's attributes."""
        return self.profile(users.profile, rows).flatten(1) if self.profile else None

    def encode_items(self, embeddings: Tensor) -> Tensor:
        return embeddings if self.is_paper_form else normalize(embeddings)

    def encode_users(self, window: Window) -> tuple[Tensor, Tensor]:
        mask = self._build_interest_mask(window)
        if self.is_paper_form:
            return self._apply_mlp(self._route_paper_form(window, mask), window), mask
        return self._compute_interests(window, self._route_improved_form(window, mask), self.dropout), mask

    def encode_queries(self, window: Window, label_vectors: Tensor) -> Tensor:
        if self.is_paper_form or self.options.power is not None:
            return self.attend_to_label(*self.encode_users(window), label_vectors)
        # Only the selected interest has a gradient, so only that one is computed again with autograd.
        mask = self._build_interest_mask(window)
        couplings = self._route_improved_form(window, mask)
        if mask.shape[1] > 1:
            with torch.no_grad():
                best = _select_interest(self._compute_interests(window, couplings), mask, label_vectors)
            couplings = couplings.take_along_dim(best, 1)
        return self._compute_interests(window, couplings, self.dropout)[:, 0]

    def attend_to_label(self, queries: Tensor, mask: Tensor, label_vectors: Tensor) -> Tensor:
        """Label-aware attention. The power preserves the sign, or the most negative score could get the most weight."""
        if self.options.power is None:
            return queries.take_along_dim(_select_interest(queries, mask, label_vectors), 1)[:, 0]
        scores = (queries * label_vectors[:, None]).sum(2)
        logits = scores.sign() * (scores.double().abs() + 1e-9) ** self.options.power * (self.options.power > 0)
        return (logits.masked_fill(~mask, -torch.inf).softmax(1).to(queries.dtype)[..., None] * queries).sum(1)

    def _build_interest_mask(self, window: Window) -> Tensor:
        """Return [B, K]. A history of n events has log2 n interests, rounded down, and at least one unless n is 0."""
        lengths = window.valid_mask.sum(1, keepdim=True)
        counts = lengths.add(0.5).log2().long().clamp(min=1) * (lengths > 0)
        max_count = min(self.options.interests, window.valid_mask.shape[1].bit_length() - 1)
        return torch.arange(get_max_size(counts, max_count), device=self.device) < counts

    def _apply_mlp(self, capsules: Tensor, window: Window) -> Tensor:
        """Map [B, K, d] to [B, K, d], after concatenating the user's attribute embeddings to each capsule."""
        if window.context is not None:
            profile = window.context.to(capsules.dtype)
            capsules = torch.cat([capsules, profile[:, None].expand(-1, capsules.shape[1], -1)], 2)
        return self.output(F.relu(self.hidden(capsules)))

    def _route_paper_form(self, window: Window, mask: Tensor) -> Tensor:
        """Return the capsules [B, K, d]."""
        table = self.bilinear(window.table)
        behaviors, (B, K), L = F.embedding(window.indices, table), mask.shape, window.indices.shape[1]
        logits = torch.randn(B, K, L, device=self.device) if self.training else self.initial_logits[:K, :L]
        logits = torch.where(mask[..., None], logits.to(table.dtype), -torch.inf)
        for remaining in reversed(range(self.options.rounds)):
            sums = (logits.softmax(1) * window.valid_mask[:, None]) @ (behaviors.detach() if remaining else behaviors)
            norms = sums.norm(dim=2, keepdim=True)
            capsules = sums * norms / (1 + norms**2)
            if remaining:
                logits = logits + capsules @ behaviors.detach().mT
        return capsules

    @torch.no_grad()
    def _route_improved_form(self, window: Window, mask: Tensor) -> Tensor:
        """Return the couplings [B, K, L]: the fraction of each behavior that goes to each interest."""
        if mask.shape[1] == 1:
            return torch.ones_like(window.weights[:, None])
        table, weights = self.bilinear(window.table), self._weigh_behaviors(window)[0]
        unit_vectors = F.embedding(window.indices, normalize(table).to(table.dtype))
        cosines = _sample_farthest_points(unit_vectors, weights[:, 0], mask.shape[1])
        weights = weights * F.embedding(window.indices, table.norm(dim=1, keepdim=True)).mT
        offsets = torch.where(mask[..., None], 0, -torch.inf)
        for remaining in reversed(range(self.options.rounds)):
            couplings = offsets.add(cosines, alpha=ROUTING_LOGIT_SCALES[self.options.loss]).softmax(1)
            if remaining:
                cosines = normalize((couplings * weights) @ unit_vectors) @ unit_vectors.mT
        return couplings

    def _weigh_behaviors(self, window: Window) -> tuple[Tensor, Tensor]:
        """Return the weights by position and event, and by event alone, which are at most 1. Both are [B, 1, L]."""
        event_weights = (window.weights / window.weights.amax(1, keepdim=True))[:, None]
        position_weights = self.log_position_weights[: event_weights.shape[2]].to(event_weights.dtype).exp()
        return position_weights * event_weights, event_weights

    def _compute_interests(self, window: Window, couplings: Tensor, dropout: Dropout | None = None) -> Tensor:
        """Return [B, K, d], shortened for the interests of lower-weight events."""
        weights, event_weights = self._weigh_behaviors(window)
        weights = weights * (couplings + self.routing_offset)
        magnitudes = weights.detach().abs() + 1e-20 * window.valid_mask[:, None]
        scales = ((magnitudes * event_weights).sum(2, keepdim=True) / magnitudes.sum(2, keepdim=True)).sqrt()
        capsules = normalize(self.bilinear(Bags(window.indices, window.valid_mask).sum_rows(window.table, weights)))
        capsules = dropout(capsules) if dropout else capsules
        return normalize(capsules + self._apply_mlp(capsules, window)) * (scales / self.options.temperature)


def _select_interest(interests: Tensor, mask: Tensor, label_vectors: Tensor) -> Tensor:
    """Return the index [B, 1, 1] of the interest that scores the label highest."""
    scores = (interests * label_vectors[:, None]).sum(2, keepdim=True)
    return scores.masked_fill(~mask[..., None], -torch.inf).argmax(1, keepdim=True)


def _sample_farthest_points(unit_vectors: Tensor, weights: Tensor, count: int) -> Tensor:
    """Select the newest behavior, then each time the farthest by weighted distance. Return cosines [B, count, L]."""
    rows = torch.arange(len(unit_vectors), device=unit_vectors.device)
    cosines, distances, selected = [], torch.full_like(weights, 2), torch.zeros_like(rows)
    for _ in range(count):
        cosines.append((unit_vectors[rows, selected][:, None] @ unit_vectors.mT)[:, 0])
        distances = torch.minimum(distances, (1 - 1e-6 - cosines[-1]).clamp(min=0))  # a duplicate is at exactly 0
        selected = (distances * weights).argmax(1)
    return torch.stack(cosines, 1)
