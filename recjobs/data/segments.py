"""The popularity of items within the segments of `popular.by`."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from recjobs.data import committed_files
from recjobs.data.dataset import TREND_SCALE, CatalogSnapshot, Dataset, Fold
from recjobs.kernels.ragged import Ragged

SEGMENT_DIRECTORY = "segments"


def get_segment_path(snapshot: CatalogSnapshot | None) -> str:
    """Relative to `Dataset.directory`."""
    return f"{snapshot.path}-{SEGMENT_DIRECTORY}" if snapshot else SEGMENT_DIRECTORY


@dataclass(frozen=True)
class SegmentCounts:
    hashes: np.ndarray
    """Sorted, one for each segment."""
    items: Ragged
    """Each segment's item indices, sorted."""
    counts: np.ndarray
    """As in `Catalog`, aligned with `items.values`. So is `trends`, which has one half-life."""
    trends: np.ndarray

    @classmethod
    def read(
        cls, dataset: Dataset, last_fold: Fold, half_life_index: int, snapshot: CatalogSnapshot | None = None
    ) -> Self:
        names = ["segment_hash", "item_index", f"count_{last_fold:d}", f"trend_{last_fold:d}_{half_life_index}"]
        urls = committed_files.list_urls(f"{dataset.directory}/{get_segment_path(snapshot)}")
        table = committed_files.read_table(urls, names).sort_by([(name, "ascending") for name in names[:2]])
        keys, items, counts, trends = (table[name].fill_null(0).to_numpy() for name in names)
        hashes, lengths = np.unique(keys, return_counts=True)
        return cls(hashes, Ragged.from_lengths(lengths, items), counts, trends / TREND_SCALE)

    def find_segments(self, hashes: np.ndarray) -> np.ndarray:
        """Return the row of each of `hashes`, or -1."""
        rows = np.searchsorted(self.hashes, hashes)
        return np.where(np.searchsorted(self.hashes, hashes, "right") > rows, rows, -1)
