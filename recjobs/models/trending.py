"""Recent popularity: the baseline in every run's metrics, and the backfill of every list."""

from dataclasses import replace

import numpy as np

from recjobs.data.catalog import HALF_LIVES, Catalog
from recjobs.models.base import Model
from recjobs.options import Options, format_duration


class TrendingOptions(Options):
    hedge: bool = True
    """Average each item's share of the events at the selected half-life, at a quarter of it and at four times it."""


class Trending(Model):
    """Gives all users the same scores."""

    Options = TrendingOptions
    options: TrendingOptions
    has_item_similarity = False
    default_choice = HALF_LIVES.index(1)

    def update_serving_catalog(self, catalog: Catalog) -> None:
        """Take the whole of `catalog`: new items are scored without training."""
        self.set_catalog(replace(catalog, trained_mask=None))

    def list_choices(self) -> list[str]:
        return [f"half-life {format_duration(half_life * self.catalog.window_seconds)}" for half_life in HALF_LIVES]

    def compute_item_scores(self) -> np.ndarray:
        """Return decayed counts at the selected half-life, or hedged shares of their total."""
        choice, spread = int(self.choice), int(self.options.hedge)
        rows = {
            index: self.catalog.get_popularity(index)
            for index in range(len(HALF_LIVES))
            if abs(index - choice) <= spread
        }
        shares = np.mean([row / max(row.sum(), 1e-30) for row in rows.values()], 0)
        return (shares * rows[choice].sum()).astype(np.float32)
