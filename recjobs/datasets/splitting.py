"""Choose the validation and test windows, and assign each event to a fold.

Windows are sized in user-item pairs, each dated by its first event: a list predicts new pairs, and a bot adds few.
"""

import math

import numpy as np
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from recjobs.config.schema import EvaluationOptions
from recjobs.data.dataset import Fold, Split
from recjobs.errors import InputError
from recjobs.options import format_duration, parse_duration
from recjobs.sources.events import VISITOR_KEYS, get_order_keys

WINDOW_FRACTION = 0.05  # of all pairs, per window
MIN_WINDOW_PAIRS = 2000  # a smaller window grows to this, up to twice WINDOW_FRACTION
OUTLIER_FRACTION = 0.001  # the latest pairs up to this fraction do not advance the reference time `now_us`


def choose_split(events: DataFrame, last_time_us: int, options: EvaluationOptions) -> Split:
    """Hold out two windows at the end of the log, each of 5% of the pairs or one item lifetime, if that is shorter."""
    user_events = events.where(F.col("user_id").isNotNull())
    pairs = user_events.groupBy(*VISITOR_KEYS, "item_id").agg(F.min("time").alias("time"))
    # Exact counts in log-scale bins, because approximate quantiles would depend on the partitioning.
    time_bins = pairs.groupBy(F.floor(512 * F.log2(1 + last_time_us - F.col("time"))).alias("bin")).agg(
        F.lit(True).alias("is_time_bin"), F.min("time").alias("value"), F.count("*").alias("count")
    )
    seconds = F.floor(F.col("time") / 1e6)
    lifetime_bins = (
        pairs.groupBy("item_id")
        .agg(F.count("*").alias("count"), (F.sum(seconds) / F.count("*") - F.min(seconds)).alias("lifetime"))
        .groupBy(F.floor(8 * F.log2(1 + F.col("lifetime"))))
        .agg(F.lit(False), (F.min("lifetime") * 1e6).cast("long"), F.sum("count"))
    )
    bins = time_bins.union(lifetime_bins).orderBy(F.desc("value")).toArrow()
    is_time, values, counts = (bins[name].to_numpy() for name in ("is_time_bin", "value", "count"))
    if not is_time.any():
        return Split(kind="leave_one_out", ends_us=(last_time_us,) * 3, window_us=1_000_000)
    lifetime_us = values[~is_time][np.searchsorted(np.cumsum(counts[~is_time]), counts[~is_time].sum() / 2)]
    return choose_windows(values[is_time], counts[is_time], int(lifetime_us), options)


def choose_windows(starts_us: np.ndarray, counts: np.ndarray, lifetime_us: int, options: EvaluationOptions) -> Split:
    """Split a histogram of pair times, latest bin first. `lifetime_us` is an item's typical age at an interaction."""
    cumulative, total = np.cumsum(counts), counts.sum()
    now_us = int(starts_us[np.searchsorted(cumulative, OUTLIER_FRACTION * total)])
    if options.window:
        window_us = round(parse_duration(options.window) * 1e6)
        test_start_us, validation_start_us = now_us - window_us, now_us - 2 * window_us
        has_training_data = validation_start_us > starts_us[-1]
        if not has_training_data and options.split == "time":
            raise InputError(
                f"Two windows of evaluation.window = {options.window} leave no training events: "
                f"the log covers {format_duration((now_us - starts_us[-1]) / 1e6)}. Shorten the window, or unset it."
            )
    else:
        max_pairs = min(WINDOW_FRACTION * total, counts[starts_us >= now_us - lifetime_us].sum())
        pair_count = max(max_pairs, min(MIN_WINDOW_PAIRS, 2 * WINDOW_FRACTION * total))
        test_bin = np.searchsorted(cumulative, pair_count)
        validation_bin = min(np.searchsorted(cumulative, cumulative[test_bin] + pair_count), len(starts_us) - 1)
        test_start_us, validation_start_us = int(starts_us[test_bin]), int(starts_us[validation_bin])
        window_us = max((now_us - validation_start_us) // 2, 1_000_000)
        has_training_data = cumulative[validation_bin] <= total / 2
    if has_training_data and options.split == "time":
        return Split(kind="time", ends_us=(validation_start_us, test_start_us, now_us), window_us=window_us)
    is_random = options.split == "random"
    return Split(kind="random" if is_random else "leave_one_out", ends_us=(now_us,) * 3, window_us=window_us)


def advance_reference_time(recent_events: DataFrame, now_us: int, event_count: int) -> tuple[int, int | None]:
    """Return the new `now_us` of a log of `event_count` events, and the latest time in `recent_events`."""
    min_count = min(100, math.ceil(OUTLIER_FRACTION * event_count))
    times = [row.time for row in recent_events.select("time").orderBy(F.desc("time")).limit(min_count).collect()]
    return max(now_us, times[-1]) if len(times) == min_count else now_us, times[0] if times else None


def assign_folds(events: DataFrame, split: Split, seed: int = 0) -> DataFrame:
    if split.kind == "time":
        is_test, is_validation = (F.col("time") >= split.ends_us[fold] for fold in (Fold.VALIDATION, Fold.TRAIN))
    elif split.kind == "random":  # by pair, so that a pair with two ratings is in one fold
        percentile = F.pmod(F.xxhash64("user_id", "item_id", F.lit(seed)), F.lit(100))
        is_test, is_validation = percentile < 10, percentile < 13
    else:
        window = Window.partitionBy(*VISITOR_KEYS).orderBy(*(key.desc() for key in get_order_keys()))
        length = F.count("user_id").over(window.rowsBetween(Window.unboundedPreceding, Window.unboundedFollowing))
        is_test, is_validation = ((length >= 3) & (F.row_number().over(window) == rank) for rank in (1, 2))
    fold = F.when(is_test, int(Fold.TEST)).when(is_validation, int(Fold.VALIDATION)).otherwise(int(Fold.TRAIN))
    return events.withColumn("fold", fold.cast("byte"))
