"""The features of a user's earlier purchases, and the statistics of items that they read.

Times are in holdout windows. An order is a user's purchases at one time, and a repeat is a purchase of an item that
its user bought at least `MIN_INTERVAL` earlier. Each feature has one value for each pair of `Purchases.pairs`,
and most are logarithms, which suits the classifier's linear part.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from recjobs.data.purchases import Purchases
from recjobs.kernels.ragged import Ragged
from recjobs.placements.classifier import PRIOR, Features

MIN_INTERVAL = 1 / 64
HALF_LIVES = (0.5, 2, 8)
ORDER_HALF_LIVES = (3, 15)
_ITEM_SUMS = ("buyers", "repeat_buyers", "log_intervals", "repeats", "exposure", "trend_fast", "trend", "trend_slow")


@dataclass(frozen=True)
class PurchaseSummary:
    """Sums over the purchases of each pair, which are all before `now_us` and none of which is negative."""

    purchases: Purchases
    now_us: int
    window_us: int

    def sum_events(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.purchases.pair_events.offsets[:-1], dtype=np.float64)

    def select_first(self, values: np.ndarray) -> np.ndarray:
        return values[self.purchases.pair_events.offsets[:-1]]

    def select_last(self, values: np.ndarray) -> np.ndarray:
        return values[self.purchases.pair_events.offsets[1:] - 1]

    @cached_property
    def ages(self) -> np.ndarray:
        return ((self.now_us - self.purchases.times) / self.window_us).clip(min=0).astype(np.float32)

    @cached_property
    def intervals(self) -> np.ndarray:
        """For each purchase, the time since its pair's previous one; 0 unless it is a repeat."""
        intervals = np.diff(self.purchases.times, prepend=0) / self.window_us
        intervals[self.purchases.pair_events.offsets[:-1]] = 0
        return intervals * (intervals >= MIN_INTERVAL)

    @cached_property
    def interval_sums(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each pair's number of repeats, and the sums of the logarithms of their intervals and of their squares."""
        logarithms = np.log(np.where(self.intervals > 0, self.intervals, 1))
        return self.sum_events(self.intervals > 0), self.sum_events(logarithms), self.sum_events(logarithms**2)

    @cached_property
    def decays(self) -> list[np.ndarray]:
        return [np.exp2(-self.ages / half_life) for half_life in HALF_LIVES]

    @cached_property
    def orders(self) -> tuple[Ragged, np.ndarray]:
        """The ages of each user's orders, newest first, and each purchase's index among its user's orders."""
        rows, times = self.purchases.items.row_indices, self.purchases.times
        distinct_times = np.unique(times)
        keys, inverse = np.unique(rows << 32 | len(times) - np.searchsorted(distinct_times, times), return_inverse=True)
        ages = np.empty(len(keys), np.float32)
        ages[inverse] = self.ages
        orders = Ragged.from_lengths(np.bincount(keys >> 32, minlength=len(self.purchases)), ages)
        return orders, inverse - orders.offsets[rows]


@dataclass(frozen=True)
class ItemStatistics:
    sums: dict[str, np.ndarray]
    """By the names of `_ITEM_SUMS`, indexed by item index. The last entry stands for every newer item."""

    @classmethod
    def create_empty(cls, item_count: int) -> Self:
        return cls({name: np.zeros(item_count + 1) for name in _ITEM_SUMS})

    def add_purchases(self, summary: PurchaseSummary) -> None:
        """A buyer's exposure is the decayed time since their first purchase, in which they could have repeated it."""
        interval_counts, log_sums, _ = summary.interval_sums
        decay = summary.decays[1]
        sums = {
            "buyers": np.ones(len(interval_counts)),
            "repeat_buyers": interval_counts > 0,
            "log_intervals": log_sums / interval_counts.clip(min=1),
            "repeats": summary.sum_events(decay * (summary.intervals > 0)),
            "exposure": 1 - summary.select_first(decay),
            "trend_fast": summary.select_last(np.exp2(-summary.ages * 8)),
            "trend": summary.select_last(summary.decays[0]),
            "trend_slow": summary.select_last(decay),
        }
        for name, values in sums.items():
            self.sums[name] += np.bincount(summary.purchases.pairs.values, values, len(self.sums[name]))

    @cached_property
    def features(self) -> Features:
        sums = self.sums

        def shrink_ratio(numerator: str, denominator: str, prior_count: float) -> np.ndarray:
            mean = sums[numerator].sum() / max(sums[denominator].sum(), 1e-9)
            return (sums[numerator] + prior_count * mean) / (sums[denominator] + prior_count)

        def compute_growth(recent: str, earlier: str) -> np.ndarray:
            expected = sums[earlier] * sums[recent].sum() / max(sums[earlier].sum(), 1e-9)
            return np.log((sums[recent] + 1) / (expected + 1))

        return {
            "item_repeat_share": np.log(1e-3 + shrink_ratio("repeat_buyers", "buyers", 5)),
            "item_repeat_rate": np.log(1e-3 + shrink_ratio("repeats", "exposure", 10)),
            "item_interval": shrink_ratio("log_intervals", "repeat_buyers", 2),
            "item_popularity": np.log(1e-6 + sums["trend"] / max(sums["trend"].sum(), 1e-9)),
            "item_fast_growth": compute_growth("trend_fast", "trend"),
            "item_growth": compute_growth("trend", "trend_slow"),
            "item_slow_growth": compute_growth("trend_slow", "buyers"),
        }

    def get_features(self, items: np.ndarray) -> Features:
        items = items.clip(max=len(self.sums["buyers"]) - 1)
        return {name: values[items] for name, values in self.features.items()}


def estimate_log_intervals(summary: PurchaseSummary, item_intervals: np.ndarray) -> np.ndarray:
    """Return each pair's mean log interval. The item's counts for less with each repeat, and is soon negligible."""
    counts, sums, _ = summary.interval_sums
    prior_counts = 1 / (1 + counts) ** 2
    return (sums + prior_counts * item_intervals) / (counts + prior_counts)


def compute_features(summary: PurchaseSummary, statistics: ItemStatistics) -> Features:
    pairs, (orders, order_indices) = summary.purchases.pairs, summary.orders
    users, features = pairs.row_indices, statistics.get_features(pairs.values)
    repeat_counts, log_sums, square_sums = summary.interval_sums
    last_ages, log_intervals = (
        summary.select_last(summary.ages),
        estimate_log_intervals(summary, features["item_interval"]),
    )
    counts = dict(zip(HALF_LIVES, map(summary.sum_events, summary.decays), strict=True))
    amounts = {
        "repeat_count": 0.5 + repeat_counts,
        "last_age": 0.1 + last_ages,
        "first_age": 0.1 + summary.select_first(summary.ages),
        "last_interval": 0.1 + summary.select_last(summary.intervals),
        "orders_since_last": 1 + summary.select_last(order_indices),
        "share_since_first": (1 + repeat_counts) / (2 + summary.select_first(order_indices)),
        "user_recency": 0.1 + orders.values[orders.offsets[users]],
        "user_items": pairs.lengths[users],
        "user_share": counts[8] / pairs.sum_rows(counts[8]).clip(min=1e-9)[users],
    }
    for half_life, values in counts.items():
        order_counts = orders.sum_rows(np.exp2(-orders.values / half_life))[users]
        amounts[f"count_{half_life}"], amounts[f"user_orders_{half_life}"] = 0.02 + values, 0.02 + order_counts
        amounts[f"order_share_{half_life}"] = values / (order_counts + 0.5)
    for half_life in ORDER_HALF_LIVES:
        totals = orders.sum_rows(np.exp2(-orders.positions / half_life))[users]
        amounts[f"last_orders_share_{half_life}"] = summary.sum_events(np.exp2(-order_indices / half_life)) / totals
    for name, values in {"user_repeat_share": repeat_counts > 0, "user_mean_growth": features["item_growth"]}.items():
        features[name] = (pairs.sum_rows(values) / pairs.lengths.clip(min=1))[users]
    features |= {name: np.log(1e-3 + values, dtype=np.float32) for name, values in amounts.items()}
    variances = (square_sums - log_sums**2 / repeat_counts.clip(min=1) + 1) / (repeat_counts + 1)
    return features | {
        PRIOR: features["count_8"] - 0.5 * np.log1p(last_ages / 4) + 0.5 * features["item_repeat_rate"] - 1,
        "interval": log_intervals,
        "interval_variance": variances,
        "overdue": np.log(last_ages + 0.5) - log_intervals,
        "distance_to_due": abs(np.log(last_ages + 0.5) - log_intervals) * (repeat_counts > 0) / (0.3 + variances),
    }
