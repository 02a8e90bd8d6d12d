"""A loss for what a user does in the next holdout windows, as in PinnerFormer (Pancha et al. 2022).

Shapes: B examples, K interests, M labels an example, N negatives that the batch shares, d dimensions.

- An example has many labels, so one encoding of its history teaches much more than with the next event alone.
- The negatives are the other examples' labels, and a batch is close in time. So the vectors learn a user's preference
  relative to what was popular then, and scoring adds what is popular now.
- A negative is scored by its best interest, as it is in serving. If only the label's interest scored it, nothing would
  train the other interests to rank it low.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from recjobs.data.catalog import HALF_LIVES, Catalog
from recjobs.models.base import TrainingBatch
from recjobs.options import format_duration

LABEL_COUNT = 16
MAX_LABEL_EVENTS, MAX_LABEL_WINDOWS = 100, 2  # the labels are a sample of the following events within both limits
EXAMPLE_RATE = 2 / LABEL_COUNT
# The half-life of the current popularity, its weight, and that of the all-time popularity.
_POPULARITIES = [(1.0, 2.4, 0.0), (1.0, 2.4, -0.7), (4.0, 2.4, 0.0)]  # early stopping uses the first
_POPULARITIES += [(0.25, 3, 0), (0.25, 1.7, 0), (0.25, 1.7, -0.5), (0.25, 2.4, -0.7), (0.25, 1.7, -1)]
_MASKED_LOGIT = -1e4


class WindowSoftmax(NamedTuple):
    label_weights: Tensor  # [B, M]
    negative_offsets: Tensor  # [B, N], which mask the example's own items

    def compute_loss(self, interests: Tensor, mask: Tensor, label_vectors: Tensor, negative_vectors: Tensor) -> Tensor:
        """`interests` are [B, K, d] with their `mask`, `label_vectors` [B, M, d] and `negative_vectors` [N, d]."""
        interests = interests.where(mask[..., None], interests[:, :1])
        positives = (interests @ label_vectors.mT).float().max(1).values
        negatives = (interests @ negative_vectors.T).float().max(1).values + self.negative_offsets
        losses = F.softplus(negatives.logsumexp(1, keepdim=True) - positives)
        return (losses * self.label_weights).sum() / self.label_weights.sum()


def sample_labels(
    batch: TrainingBatch, history: Tensor, catalog: Catalog, negative_count: int
) -> tuple[Tensor, Tensor, WindowSoftmax]:
    """Return the labels [B, M], the negatives [N] and their softmax. `history` [B, L] has the examples' input items."""
    users, starts, device = batch.histories, batch.events[:, None], batch.events.device
    counts = (users.items.offsets[batch.rows + 1, None] - starts).clamp(max=MAX_LABEL_EVENTS)
    quantiles = (torch.arange(LABEL_COUNT, device=device) + torch.rand(len(starts), 1, device=device)) / LABEL_COUNT
    events = starts + (quantiles * counts).long().minimum(counts - 1)
    events[:, 0] = batch.events  # so that every example has a label within the time limit
    is_in_window = users.times[events] - users.times[starts] <= MAX_LABEL_WINDOWS * catalog.window_seconds * 1e6
    labels, weights = users.items.values[events].long(), is_in_window * users.weights[events] / users.weights[starts]

    cumulative = weights.flatten().double().cumsum(0)
    points = (torch.rand(negative_count, device=device) + torch.arange(negative_count, device=device)) / negative_count
    negatives = labels.flatten()[torch.searchsorted(cumulative, points * cumulative[-1]).clamp(max=labels.numel() - 1)]
    negatives = negatives.sort().values
    # Copies of a negative are adjacent, so the first one's column marks an example's own item for all of them.
    own_items, first_columns = torch.hstack([history, labels]), torch.searchsorted(negatives, negatives)
    item_columns = torch.full((len(catalog),), negative_count, device=device).index_copy_(0, negatives, first_columns)
    offsets = torch.zeros(len(labels), negative_count + 1, device=device).scatter_(
        1, item_columns[own_items], _MASKED_LOGIT
    )
    return labels, negatives, WindowSoftmax(weights, offsets[:, first_columns])


def list_choices(catalog: Catalog) -> list[str]:
    return [
        f"popularity weight {weight:g} at half-life {format_duration(half_life * catalog.window_seconds)}, "
        f"and {total_weight:g} for all time"
        for half_life, weight, total_weight in _POPULARITIES
    ]


def compute_popularity_offsets(catalog: Catalog, choice: int) -> np.ndarray:
    """Return each item's weighted log popularity, smoothed by a slower trend.

    All-time popularity counts against an item, since the users whom it suits have then seen it. The median is 0, so
    that unpopular items have short vectors, which the top-k search prunes.
    """
    half_life, weight, total_weight = _POPULARITIES[choice]
    current, slow = (catalog.trends[HALF_LIVES.index(min(one, HALF_LIVES[-1]))] for one in (half_life, 16 * half_life))
    popularity = current + 0.3 * slow * current.sum() / max(slow.sum(), 1e-9) + 0.03
    offsets = weight * np.log(popularity) + total_weight * np.log1p(catalog.counts)
    return (offsets - np.median(offsets)).astype(np.float32)
