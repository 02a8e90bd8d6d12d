"""Per-item arrays and dataset-wide user statistics, as of the end of one fold."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from scipy.sparse import csr_array

from recjobs.data.content import ItemContent
from recjobs.kernels.ragged import Ragged
from recjobs.kernels.sparse_matrix import SparseMatrix

MAX_FIELDS = 256
"""An attribute token is the hash of a value, such that `token % MAX_FIELDS` is the index of the value's column."""

HALF_LIVES = (0.0625, 0.25, 1.0, 4.0, 16.0)
"""The half-lives of the rows of `Catalog.trends`, in holdout windows."""

TRAINING_HALF_LIFE = 4.0
"""The age, in holdout windows, at which an event's probability of being sampled for training is halved."""

ITEM_STATISTICS = ("first", "last", "weight", "rating")
"""The timestamps of an item's first event and last positive event, and its mean weight and mean rating."""

BOOST_VALUES = "boost_values"
"""The column with the results of a `rules.boost` that is an expression. `ItemRules.boosts` is derived from it."""

MAX_FACTOR = 10
MIN_ELIGIBLE_FRACTION = 0.01  # of the interactions


@dataclass(frozen=True)
class ItemUsers:
    """A bounded sample of each item's users. All items select and order users by the same hash, `hash_index`."""

    users: Ragged
    ratings: np.ndarray
    is_positive: np.ndarray
    degrees: np.ndarray
    """Each item's user count before sampling."""

    def select_positive(self) -> "ItemUsers":
        """Keep only positive interactions, and scale `degrees` by the fraction that is kept."""
        users = self.users.where(self.is_positive)
        degrees = self.degrees * users.lengths / np.maximum(self.users.lengths, 1)
        return ItemUsers(users, self.ratings[self.is_positive], self.is_positive[self.is_positive], degrees)


@dataclass(frozen=True)
class ItemRules:
    """Per-item values of the rules other than eligibility; None if a rule is unset. Field names are Parquet columns."""

    capped: Ragged | None = None
    """The attribute tokens whose count per recommendation list `rules.max_per` limits."""
    caps: Ragged | None = None
    """The limit for each token of `capped`."""
    matched: Ragged | None = None
    """The attribute tokens that `rules.match` compares with `Histories.segment`."""
    boosts: np.ndarray | None = None
    pins: np.ndarray | None = None
    """The one-based rank of a pinned item, and 0 for other items."""
    spans: np.ndarray | None = None
    """The maximum time, in seconds, for which an event excludes the item as seen."""
    values: np.ndarray | None = None
    """For the value `objective`: the revenue of a purchase, relative to a typical item's. It is not a column."""
    new_item_share: float = 0
    diversity: float = 0
    """Like `new_item_share`, the setting of that name. Neither is a column."""


def compute_relative_factors(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Divide `values` by the median of the positive ones, weighted by `counts`, within `MAX_FACTOR`. NaN gives 1."""
    if not len(order := np.flatnonzero(values > 0)):
        return np.ones(len(values))
    order = order[np.argsort(values[order])]
    weights = np.cumsum(counts[order] + 1e-3)
    median = values[order[np.searchsorted(weights, weights[-1] / 2)]]
    return np.nan_to_num((values / median).clip(1 / MAX_FACTOR, MAX_FACTOR), nan=1)


@dataclass(frozen=True)
class Catalog:
    """Per-item arrays are indexed by item index."""

    ids: pa.Array
    eligible: np.ndarray
    counts: np.ndarray
    """The number of distinct visitors who interacted with each item."""
    trends: np.ndarray
    """[half-lives, items]: the sum of the weights of positive interactions, with exponential time decay."""
    window_seconds: float
    """The duration of a holdout window."""
    now_us: int
    """The reference time, in microseconds since the Unix epoch."""
    is_time_split: bool
    """Whether the events to predict follow `now_us`. Otherwise they follow each user's last event."""
    statistics: dict[str, np.ndarray]
    """One array for each name in `ITEM_STATISTICS`, with NaN for a missing value."""
    content: ItemContent
    user_count: int
    """The maximum user index plus one."""
    profile_tokens: np.ndarray
    """The sorted user attribute tokens that are frequent enough to train on."""
    rating_levels: np.ndarray
    """The values of the rating scale; empty if there is none."""
    rules: ItemRules = ItemRules()
    trained_mask: np.ndarray | None = None
    """The items that had events at training time. Set only if `counts` is newer than the models."""
    item_users: ItemUsers = None  # type: ignore[assignment]
    item_neighbors: csr_array = None
    """Like `item_users`, loaded only for a model that sets `needs_neighbors`."""
    _neighbor_matrices: dict[torch.device, tuple[csr_array, SparseMatrix]] = field(default_factory=dict, repr=False)

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def known_mask(self) -> np.ndarray:
        """The items in the models' vocabulary. Training ignores all other items."""
        return self.counts > 0 if self.trained_mask is None else self.trained_mask

    @property
    def present_mask(self) -> np.ndarray:
        """The known items and those with content. The id map also retains items that have left the sources."""
        return self.known_mask | self.content.present_mask

    @property
    def new_mask(self) -> np.ndarray:
        """The items with content that the models do not know."""
        return self.content.present_mask & ~self.known_mask

    @property
    def attributes(self) -> Ragged:
        """Each item's attribute tokens."""
        return self.content.attributes

    def for_training(self) -> "Catalog":
        """Make all items eligible if the eligible ones have too few events to validate on, as when they are new."""
        if self.counts[self.eligible].sum() >= MIN_ELIGIBLE_FRACTION * self.counts.sum():
            return self
        return replace(self, eligible=np.ones_like(self.eligible))

    def get_popularity(self, half_life_index: int) -> np.ndarray:
        """Return one row of `trends`. `counts` breaks ties between liked items whose trend has decayed to zero."""
        return self.trends[half_life_index] + 1e-9 * self.counts * ~np.isnan(self.statistics["last"])

    def compute_ages(self, times_us: np.ndarray) -> np.ndarray:
        """Return the time before `now_us`, in holdout windows."""
        return (self.now_us - times_us).clip(min=0) / (1e6 * self.window_seconds)

    def get_neighbor_matrix(self, device: torch.device) -> SparseMatrix:
        """Return `item_neighbors` on `device`. Catalogs that `replace` derives from one another share the copy."""
        entry = self._neighbor_matrices.get(device)
        if entry is None or entry[0] is not self.item_neighbors:
            entry = self.item_neighbors, SparseMatrix.from_scipy(self.item_neighbors, device)
            self._neighbor_matrices[device] = entry
        return entry[1]

    @cached_property
    def item_tokens(self) -> np.ndarray:
        """The sorted attribute tokens that occur in more than one item."""
        tokens, item_counts = np.unique(self.attributes.values, return_counts=True)
        return tokens[item_counts > 1]
