"""EASE (Steck 2019): a ridge regression of each item on a user's other items, in closed form.

The fit is cubic in the item count, so it covers the most popular items, and keeps each one's largest weights. Recent
events and light users weigh more.
"""

from collections.abc import Iterable
from typing import ClassVar

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from scipy.sparse import csr_array

from recjobs.data.catalog import HALF_LIVES, TRAINING_HALF_LIFE
from recjobs.data.history_tensors import HistoryTensors
from recjobs.models import trend
from recjobs.models.item_matrix import ItemMatrixModel
from recjobs.options import Options, SearchSpace

MAX_PAIRS = 20_000_000  # in the shards that are read, which are a uniform sample of the users


class EaseOptions(Options):
    search_space: ClassVar[SearchSpace] = {"regularization": (10.0, 3000.0)}

    items: int = Field(3000, ge=2, le=20_000)
    """The number of popular items that the model covers. Training needs 16 bytes times its square."""
    neighbors: int = Field(400, ge=1, le=20_000)
    """The number of weights kept per item, by magnitude."""
    regularization: PositiveFloat = 250
    """The L2 penalty on the weights, in users of average weight."""


class Ease(ItemMatrixModel):
    Options = EaseOptions
    options: EaseOptions
    history_decay = 0.25

    def list_choices(self) -> list[str]:
        return trend.CHOICES

    def compute_item_weights(self) -> np.ndarray:
        return np.exp(trend.compute_offsets(self.catalog, int(self.choice), time_decayed=True))

    def fit_shards(self, shards: Iterable[HistoryTensors]) -> None:
        catalog = self.catalog
        popularity = (
            catalog.get_popularity(HALF_LIVES.index(TRAINING_HALF_LIFE)) if catalog.is_time_split else catalog.counts
        )
        items = np.sort(np.argsort(-popularity, kind="stable")[: min(self.options.items, catalog.known_mask.sum())])
        gram, pair_count, user_count, scale_sum = np.zeros((len(items),) * 2, np.float32), 0, 0, 0.0
        for users in (shard.deduplicate() for shard in shards):
            rows = users.items.to_ragged()
            ages = catalog.compute_ages(users.times[: len(rows.values)].numpy(force=True)) * catalog.is_time_split
            scales = compute_user_scales(rows.lengths)
            matrix = rows.to_matrix(len(catalog), scales[rows.row_indices] * 0.5 ** (ages / TRAINING_HALF_LIFE / 2))
            gram += (matrix[:, items].T @ matrix[:, items]).toarray()
            user_count, scale_sum = user_count + int(np.count_nonzero(scales)), scale_sum + scales.sum()
            if (pair_count := pair_count + len(rows.values)) >= MAX_PAIRS:
                break
        weights = torch.from_numpy(solve_ease(gram, self.options.regularization, scale_sum / max(user_count, 1)))
        columns = weights.abs().topk(min(self.options.neighbors, len(items))).indices
        entries = np.repeat(items, columns.shape[1]), items[columns.flatten().numpy()]
        matrix = csr_array((weights.gather(1, columns).flatten().numpy(), entries), (len(catalog),) * 2)
        matrix.eliminate_zeros()
        self.set_matrix(matrix)


def compute_user_scales(item_counts: np.ndarray) -> np.ndarray:
    """Return the factor of each user's row, which is 0 for an empty one."""
    return (item_counts > 0) / np.sqrt(10 + item_counts)


def solve_ease(gram: np.ndarray, regularization: float, mean_scale: float) -> np.ndarray:
    """Return the effect of each row's item on each column's. `mean_scale` is that of `compute_user_scales`."""
    matrix = torch.from_numpy(gram).clone()
    matrix.diagonal().mul_(1 + 1e-4).add_(regularization * max(mean_scale, 0.01) ** 2)  # the factor covers rounding
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(matrix))
    return inverse.div_(-inverse.diagonal()).fill_diagonal_(0).numpy()
