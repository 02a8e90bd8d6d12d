"""Gives new items the slots of `rules.new_item_share`, and the slots that no item with events can fill."""

from dataclasses import dataclass

import numpy as np
import torch

from recjobs.data.catalog import Catalog
from recjobs.data.dataset import hash_index
from recjobs.data.histories import Histories
from recjobs.rank.blend import SOURCES
from recjobs.rank.diversity import Diversifier
from recjobs.rank.lists import RecommendationBatch
from recjobs.rank.rule_index import RuleIndex
from recjobs.rank.rules import BACKFILL, PINNED
from recjobs.retrieve.cached_histories import CachedHistories
from recjobs.retrieve.candidates import NEW_ITEMS
from recjobs.retrieve.new_items import MIN_DEPTH, NewItemRetriever

NEW = SOURCES.index(NEW_ITEMS)
_MAX_BATCH_ENTRIES = 2**18  # users times depth


@dataclass(frozen=True)
class NewItemSlots:
    """Of a list's first r items, `share * r` are new, rounded up or down by a hash of the user. Pins stay first."""

    retriever: NewItemRetriever
    catalog: Catalog
    index: RuleIndex
    diversifier: Diversifier | None
    device: torch.device

    def find_rows(self, users: Histories, batch: RecommendationBatch) -> np.ndarray:
        """Return the rows that `fill_lists` may change. Without a positive event, nothing suits a user."""
        is_active = users.items.sum_rows(users.weights > 0) > 0
        return np.flatnonzero(is_active & (self._has_new_backfill(batch) | bool(self.catalog.rules.new_item_share)))

    def fill_lists(self, users: Histories, batch: RecommendationBatch) -> RecommendationBatch:
        """`users.seen` must have the items that the rules exclude. The scores stay at their ranks."""
        n, share, constraints = batch.items.shape[1], self.catalog.rules.new_item_share, self.index.build_filters(users)
        ranking, pins = self._rank_new_items(users, n), np.where(batch.sources == PINNED, batch.items, -1)
        phases = hash_index(users.users)[:, None] / 2**32

        # The caps admit pins, then the reserved items, and then the rest.
        reserved, columns = self.index.select_items(users, constraints, np.hstack([pins, ranking]), n)
        reserved[(columns >= n) & ((columns >= n).cumsum(1) > np.floor(share * n + phases))] = -1
        is_unranked = self._has_new_backfill(batch)[:, None] & (self.catalog.counts[batch.items] == 0)
        candidates = np.hstack([reserved, np.where(is_unranked, -1, batch.items), ranking, batch.items])
        items, selected = self.index.select_items(users, constraints, candidates, n)
        first_sources = np.where(columns < n, PINNED, NEW)
        sources = np.hstack([first_sources, batch.sources, np.full(ranking.shape, NEW), batch.sources])
        sources = np.take_along_axis(sources, selected, 1).astype(np.int8)

        is_reserved = (items >= 0) & (selected < n) & (sources == NEW)
        counts = is_reserved.cumsum(1)
        slots = np.minimum(np.ceil((counts - phases) / (share or 1)) - 1, _find_ranks(batch.items, items))
        # Each key is the number of unreserved items that precede the item.
        reserved_keys = np.maximum(slots - counts + 1, (pins >= 0).sum(1, keepdims=True)) - 0.5
        keys = np.where(items < 0, np.inf, np.where(is_reserved, reserved_keys, np.arange(n) - counts))
        items, sources = (np.take_along_axis(array, np.argsort(keys, kind="stable"), 1) for array in (items, sources))
        scores = np.minimum.accumulate(np.where(batch.items >= 0, batch.scores, np.inf), 1)
        return RecommendationBatch(items, np.where(np.isinf(scores), 0, scores), sources)

    def _has_new_backfill(self, batch: RecommendationBatch) -> np.ndarray:
        """Trending lists the items without events last, and in no useful order."""
        return ((batch.sources == BACKFILL) & (batch.items >= 0) & (self.catalog.counts[batch.items] == 0)).any(1)

    def _rank_new_items(self, users: Histories, n: int) -> np.ndarray:
        depth, rankings = max(MIN_DEPTH, 2 * n), []
        for part in users.split(max(1, _MAX_BATCH_ENTRIES // depth)):
            tensors = CachedHistories.from_histories(part, self.device)
            rankings.append(self.retriever.retrieve(tensors, depth, self.index.build_filters(part)).items)
        ranking, boosts = torch.cat(rankings).numpy(force=True), self.catalog.rules.boosts
        ranks = np.arange(1, depth + 1) / (1 if boosts is None else boosts[ranking])
        order = np.argsort(np.where(ranking >= 0, ranks, np.inf), kind="stable")
        return np.take_along_axis(
            ranking, self.diversifier.reorder(ranking, order, n) if self.diversifier else order, 1
        )


def _find_ranks(lists: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Return the column of each of `items` in its row of `lists`, or infinity."""
    rows = np.arange(len(lists), dtype=np.int64)[:, None] << 32
    keys, queries = (rows + lists).ravel(), rows + items
    order = np.argsort(keys)
    indices = order[np.searchsorted(keys, queries, sorter=order).clip(max=len(keys) - 1)]
    return np.where(keys[indices] == queries, indices % lists.shape[1], np.inf)
