"""What the audiences' features need from other users: an item-item regression, and when each item found its users."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import safetensors.numpy
from scipy.sparse import diags_array

from recjobs.data.catalog import Catalog
from recjobs.data.histories import Histories
from recjobs.models.ease import compute_user_scales, solve_ease
from recjobs.placements.user_items import PERIOD_ENDS, UserItems
from recjobs.runtime import filesystem

MAX_ITEMS = 3000  # the fit is cubic in it
MAX_PAIRS = 3_000_000  # in the shards that are read
L2_PENALTY = 500


@dataclass(frozen=True)
class ItemRegression:
    """EASE (Steck 2019) on the most popular items, with heavy users weighted down."""

    items: np.ndarray
    """Sorted item indices."""
    weights: np.ndarray
    """[items, items]: the effect of the row's item on the column's, relative to the latter's popularity."""
    period_shares: np.ndarray
    """[catalog, periods]: each item's share of the first interactions of each period of `PERIOD_ENDS`."""

    @classmethod
    def fit(cls, shards: Iterable[Histories], catalog: Catalog) -> Self:
        items = np.sort(np.argsort(-catalog.get_popularity(-1), kind="stable")[:MAX_ITEMS])
        gram, sums = np.zeros((len(items),) * 2, np.float32), np.zeros(len(items))
        counts, user_count, pair_count, scale_sum = np.zeros((len(catalog), len(PERIOD_ENDS) + 1)), 0, 0, 0.0
        for users in (UserItems.from_histories(shard, catalog) for shard in shards):
            scales = compute_user_scales(users.seen.lengths)
            matrix = (diags_array(scales) @ users.seen.to_matrix(len(catalog))[:, items]).astype(np.float32)
            gram, sums = gram + (matrix.T @ matrix).toarray(), sums + matrix.sum(0)
            counts += users.count_by_period(users.positives.values, len(catalog)).toarray()
            user_count, scale_sum = user_count + int(np.count_nonzero(scales)), scale_sum + scales.sum()
            if (pair_count := pair_count + len(users.seen.values)) >= MAX_PAIRS:
                break
        weights = solve_ease(gram, L2_PENALTY, scale_sum / max(user_count, 1)) / (0.1 + sums / max(sums.mean(), 1e-9))
        return cls(
            items, np.ascontiguousarray(weights, np.float16), (counts / counts.sum(0).clip(min=1)).astype(np.float32)
        )

    def select_weights(self, targets: np.ndarray) -> np.ndarray:
        """Return the columns of `weights` for the item indices `targets`, with zeros for those outside `items`."""
        columns = np.searchsorted(self.items, targets).clip(max=len(self.items) - 1)
        return np.ascontiguousarray(self.weights[:, columns], np.float32) * (self.items[columns] == targets)

    def select_period_shares(self, targets: np.ndarray) -> np.ndarray:
        """Return [periods, targets], with zeros for an item that is newer than the fit."""
        last_item = len(self.period_shares) - 1
        return self.period_shares[targets.clip(max=last_item)].T * (targets <= last_item)

    def save(self, path: str) -> None:
        filesystem.write_bytes(path, safetensors.numpy.save(vars(self)))

    @classmethod
    def load(cls, path: str) -> Self:
        return cls(**safetensors.numpy.load(filesystem.read_bytes(path)))
