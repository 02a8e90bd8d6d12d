"""Business rules, applied to any scorer's ranking before its lists are truncated.

The kernels filter by `rules.match` and retrieve a capped list in the search that finds the top items, so a user needs
one search. Only a boost with an unexpected effect, or caps that overlap on an item, can need a deeper second one.
"""

import numpy as np
import torch
from numba import njit

from recjobs.data.catalog import Catalog
from recjobs.data.histories import Histories
from recjobs.kernels.constraints import Constraints
from recjobs.kernels.ragged_tensor import RaggedTensor
from recjobs.rank.blend import SOURCES, BlendScorer, SingleScorer
from recjobs.rank.diversity import Diversifier
from recjobs.rank.lists import RecommendationBatch
from recjobs.rank.rule_index import RuleIndex
from recjobs.retrieve.cached_histories import CachedHistories
from recjobs.retrieve.retrievers import TrendingRetriever

PINNED, BACKFILL = SOURCES.index("pinned"), SOURCES.index("trending_backfill")
MAX_SEARCH_DEPTH = 2000  # for boosts and overlapping caps; the backfill has no such limit
DEPTH_GROWTH = 4  # between the searches for one user
OVERLAP_SLACK = 2  # multiplies the kernels' caps and capped list, if another cap can reject their items
# The hit rate falls about as rank ** (-1 / VALUE_EXPONENT), so rank / value ** VALUE_EXPONENT orders by expected value.
VALUE_EXPONENT = 1.5
MIN_REORDERED_DEPTH = 100  # the value objective and diversity reorder this many ranks, or twice the list's length
_MAX_BATCH_ENTRIES = 2**20  # users times depth


class RuleReranker:
    """Applies the value objective, `rules.match`, pins, boosts, diversity, caps and the backfill, on the host."""

    def __init__(
        self,
        scorer: SingleScorer | BlendScorer,
        backfill: TrendingRetriever | None,
        catalog: Catalog,
        index: RuleIndex,
        device: torch.device,
        diversifier: Diversifier | None = None,
    ) -> None:
        rules, self._device = catalog.rules, device
        self._scorer, self._backfill, self._index, self._boosts = scorer, backfill, index, rules.boosts
        self._values, self._diversifier = rules.values, diversifier
        pin_ranks = np.zeros(0) if rules.pins is None else rules.pins * catalog.eligible
        self._pinned_items = np.flatnonzero(pin_ranks)[np.argsort(pin_ranks[pin_ranks > 0])]
        self._initial_slack = 1 if index.is_partition else OVERLAP_SLACK
        # Per list position, the deepest rank that a boost can promote to it: at most, and with average competitors.
        self._max_boost = self._max_reach = self._expected_reach = 1.0
        if rules.boosts is not None and len(boosts := rules.boosts[catalog.eligible]) and np.ptp(boosts):
            self._max_boost = float(boosts.max())
            reach = self._max_boost * (2 if index.has_caps else 1)
            self._max_reach = reach / float(boosts.min())
            mean_boost = float(np.average(boosts, weights=1 + catalog.counts[catalog.eligible]))
            self._expected_reach = min(self._max_reach, 1.5 * reach / mean_boost)

    @property
    def has_rules(self) -> bool:
        """Whether there are pins, boosts, caps or diversity, or the objective is value."""
        return self._index.has_caps or self._max_reach > 1 or len(self._pinned_items) > 0 or self._get_min_depth(1) > 0

    def recommend(self, users: Histories, n: int) -> RecommendationBatch:
        batch = self._search_lists(users, n)
        if self._backfill and len(rows := np.flatnonzero(~self._is_full(batch.items))):
            batch.set_rows(rows, self._backfill_lists(users.take(rows), batch.take(rows), self._backfill))
        return batch

    def _search_lists(self, users: Histories, n: int) -> RecommendationBatch:
        batch, pending_rows = RecommendationBatch.create_empty(len(users), n), np.arange(len(users))
        depth, slack = int(np.ceil(n * self._expected_reach)), self._initial_slack
        while len(pending_rows):
            depth, retry_rows = max(n, min(depth, MAX_SEARCH_DEPTH), self._get_min_depth(n)), []
            batch_size = self._scorer.get_batch_size(n, depth, n * slack * self._index.has_caps)
            batch_size = max(1, min(batch_size, _MAX_BATCH_ENTRIES // (depth + n * slack)))
            for rows in np.split(pending_rows, range(batch_size, len(pending_rows), batch_size)):
                reranked, is_final = self._rerank(users.take(rows), n, depth, slack)
                batch.set_rows(rows, reranked)
                retry_rows.append(rows[~is_final & (depth < MAX_SEARCH_DEPTH)])
            pending_rows, depth = np.concatenate(retry_rows), depth * DEPTH_GROWTH
            if self._index.is_partition:
                depth = min(depth, int(np.ceil(n * self._max_reach)))
            else:
                slack = max(slack, min(slack * DEPTH_GROWTH, MAX_SEARCH_DEPTH // n))
        return batch

    def _rerank(self, users: Histories, n: int, depth: int, slack: int) -> tuple[RecommendationBatch, np.ndarray]:
        """Also return the mask of the users who need no deeper search."""
        constraints, pin_count = self._index.build_constraints(users, n, slack), len(self._pinned_items)
        tensors = CachedHistories.from_histories(users, self._device)
        ranked = RecommendationBatch.from_tensors(self._scorer.rank_items(tensors, n, depth, constraints))
        if self._values is not None:
            _sort_by_value(ranked, self._values, self._get_min_depth(n))
        width = max(depth, int((ranked.items >= 0).sum(1).max()))
        ranking, order = ranked.items[:, :width], np.broadcast_to(np.arange(width), (len(users), width))
        if self._boosts is not None:
            boosted_ranks = np.where(ranking >= 0, np.arange(1, width + 1) / self._boosts[ranking], np.inf)
            order = np.argsort(boosted_ranks, kind="stable")
        if self._diversifier:
            order = self._diversifier.reorder(ranking, order, n * (1 + self._index.has_caps))
        pinned_items = np.broadcast_to(self._pinned_items, (len(users), pin_count))
        candidates = np.hstack([pinned_items, np.take_along_axis(ranking, order, 1)])
        items, columns = self._index.select_items(users, constraints, candidates, n)
        is_ranked = columns >= pin_count
        ranks = np.take_along_axis(order, (columns - pin_count).clip(min=0), 1)  # 0 for a pin, which gets the top score
        ranks[~is_ranked] = 0
        scores = np.where(ranking[:, :1] >= 0, np.take_along_axis(ranked.scores, ranks, 1), 0)
        # A promoted item takes the highest score that it overtook, so scores are non-increasing.
        scores = np.maximum.accumulate(np.where(items >= 0, scores, -np.inf)[:, ::-1], 1)[:, ::-1]
        sources = np.where(is_ranked, np.take_along_axis(ranked.sources, ranks, 1), PINNED)

        is_final = np.ones(len(users), bool)
        if self._boosts is not None and depth < n * self._max_reach:
            reach = self._max_boost * np.where(is_ranked, np.take_along_axis(boosted_ranks, ranks, 1), 0).max(1)
            is_final = (reach <= depth) | (reach > n * self._max_reach + 1)  # only a cap makes it exceed the maximum
        if not self._index.is_partition:
            is_complete = self._verify_lists(constraints, ranking, depth, items, np.where(is_ranked, ranks, -1))
            is_final &= is_complete | (self._is_full(items) & isinstance(self._scorer, BlendScorer))
        return RecommendationBatch(items, scores, sources), is_final | (ranking[:, depth - 1] < 0)

    def _backfill_lists(
        self, users: Histories, batch: RecommendationBatch, backfill: TrendingRetriever
    ) -> RecommendationBatch:
        """Extend the lists with the `backfill` items that they lack, capping scores to stay non-increasing."""
        n = batch.items.shape[1]
        constraints = self._index.build_constraints(users, n, self._initial_slack)
        seen = RaggedTensor.from_ragged(users.seen, self._device)
        depth = self._get_min_depth(n) if self._diversifier else n
        ranking = backfill.ranking.search(seen, depth, constraints)[0].numpy(force=True)
        order = np.broadcast_to(np.arange(ranking.shape[1]), ranking.shape)
        if self._diversifier:
            order = self._diversifier.reorder(ranking, order, n * (1 + self._index.has_caps))
        candidates = np.hstack([batch.items, np.take_along_axis(ranking, order, 1)])
        items, columns = self._index.select_items(users, constraints, candidates, n)
        if not self._index.is_partition:
            ranks = np.where(columns >= n, np.take_along_axis(order, (columns - n).clip(min=0), 1), -1)
            rows = np.flatnonzero(~self._verify_lists(constraints, ranking, depth, items, ranks))
            if len(rows):
                arguments = users.take(rows), constraints.take(rows), batch.items[rows], n, backfill.ranking.items
                items[rows] = self._index.select_items(*arguments)[0]
        is_backfill = batch.items < 0
        scores = np.minimum.accumulate(np.where(is_backfill, backfill.item_scores[items], batch.scores), axis=1)
        return RecommendationBatch(items, scores, np.where(is_backfill, BACKFILL, batch.sources))

    def _get_min_depth(self, n: int) -> int:
        return 0 if self._values is None and not self._diversifier else max(MIN_REORDERED_DEPTH, 2 * n)

    def _is_full(self, items: np.ndarray) -> np.ndarray:
        return (items >= 0).sum(1) >= min(items.shape[1], self._index.max_list_length)

    def _verify_lists(
        self, constraints: Constraints, ranking: np.ndarray, depth: int, items: np.ndarray, ranks: np.ndarray
    ) -> np.ndarray:
        cap_groups = self._index.groups.offsets, self._index.groups.values, self._index.caps
        lists = items, ranks.astype(np.int32), self._is_full(items)
        return _verify_lists(constraints, np.ascontiguousarray(ranking), depth, lists, cap_groups)


def _sort_by_value(rankings: RecommendationBatch, values: np.ndarray, depth: int) -> None:
    """Mutate `rankings`: reorder the first `depth` items of each row. The scores stay at their ranks."""
    items = rankings.items[:, :depth]
    keys = np.where(items >= 0, np.arange(1, items.shape[1] + 1) / values[items] ** VALUE_EXPONENT, np.inf)
    order = np.argsort(keys, kind="stable")
    for field in (items, rankings.sources[:, :depth]):
        field[:] = np.take_along_axis(field, order, 1)


@njit(cache=True, nogil=True)
def _verify_lists(
    constraints: Constraints, rankings: np.ndarray, depth: int, lists: tuple, cap_groups: tuple
) -> np.ndarray:
    """Return whether the caps would also have rejected every item that a row of `rankings` omits after `depth` items.

    `lists` holds the selected items, their columns in `rankings` (-1 for others), and whether each list is full.
    """
    (items, ranks, is_full), (offsets, groups, caps), primary_groups = lists, cap_groups, constraints.labels.groups
    is_complete, counts = np.ones(len(rankings), np.bool_), np.zeros(len(caps), np.int32)
    for row in range(len(rankings)):
        last_rank, capped_count = ranks[row].max() if is_full[row] else rankings.shape[1], 0
        if last_rank < depth or rankings[row, depth - 1] < 0:
            continue
        ranking = rankings[row, : (rankings[row] >= 0).sum()]
        for item in ranking:
            capped_count += counts[primary_groups[item]] < constraints.caps[primary_groups[item]]
            counts[primary_groups[item]] += 1
        is_complete[row] = is_full[row] or capped_count < constraints.capped_count
        for rank in range(len(ranking) - 1, -1, -1):  # a group's omitted items rank below its last retrieved one
            group, horizon = primary_groups[ranking[rank]], max(rank, depth - 1)
            if counts[group] >= constraints.caps[group] and horizon < last_rank:
                selected_count = 0
                for j in range(items.shape[1]):
                    if items[row, j] >= 0 and ranks[row, j] <= horizon:
                        for i in range(offsets[items[row, j]], offsets[items[row, j] + 1]):
                            selected_count += groups[i] == group
                is_complete[row] &= selected_count >= caps[group]
            counts[group] = 0
    return is_complete
