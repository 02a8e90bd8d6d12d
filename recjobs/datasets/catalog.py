"""Build the catalog: one row per item, with its attribute tokens and its popularity up to each fold."""

import math
from collections.abc import Iterable

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from recjobs.data.catalog import HALF_LIVES
from recjobs.data.dataset import TREND_SCALE, Fold, Split
from recjobs.sources.events import VISITOR_KEYS


def aggregate_statistics(
    events: DataFrame, split: Split, folds: Iterable[Fold] = Fold, has_negatives: bool = True, key: str = "item_id"
) -> DataFrame:
    """Return each item's visitor count, `ITEM_STATISTICS` and trends, over the events up to each of `folds`.

    A trend sums the visitors' weights, decayed since their last positive event. Each visitor, even a bot, counts once.
    A negative event cancels the visitor's positive events on its item that are not later. That needs a sort, which
    `has_negatives=False` saves. `key` is the column that identifies an item.
    """
    pair_aggregates, item_aggregates = [], []
    for fold in folds:
        is_included = F.col("fold") <= int(fold)
        time, weight, rating = (F.when(is_included, F.col(name)) for name in ("time", "weight", "rating"))
        if has_negatives:
            position = F.struct("time", "order")
            last_negative = F.max(F.when(weight < 0, position)).over(Window.partitionBy(*VISITOR_KEYS, key))
            events = events.withColumn(f"cancelled_{fold:d}", F.coalesce(position <= last_negative, F.lit(False)))
            weight = F.when((weight < 0) | ~F.col(f"cancelled_{fold:d}"), weight)
        last_positive = F.max(F.when(weight > 0, time))
        per_pair = {"first": F.min(time), "last": last_positive, "weight": F.max(weight), "rating": F.max(rating)}
        pair_aggregates += [column.alias(f"{name}_{fold:d}") for name, column in per_pair.items()]
        first, last, weight, rating = (F.col(f"{name}_{fold:d}") for name in per_pair)
        age = F.when(last.isNotNull(), F.greatest(split.ends_us[fold] - last, F.lit(0)) / split.window_us)
        per_item = {
            "count": F.count(first),
            "first": F.min(first),
            "last": F.max(last),
            "weight": _compute_mean(weight),
            "rating": _compute_mean(rating),
        }
        if "value" in events.columns:
            value = F.when(is_included & F.col("is_purchase") & (F.col("value") >= 0), F.col("value"))
            pair_aggregates.append(F.avg(value).alias(f"value_{fold:d}"))
            per_item["value"] = _compute_mean(F.col(f"value_{fold:d}"))
        item_aggregates += [column.alias(f"{name}_{fold:d}") for name, column in per_item.items()]
        for i, half_life in enumerate(HALF_LIVES):
            decayed = F.floor(F.exp(age * (math.log(0.5) / half_life)) * weight * TREND_SCALE)  # far faster than pow
            item_aggregates.append(F.sum(decayed).alias(f"trend_{fold:d}_{i}"))
    return events.groupBy(*VISITOR_KEYS, key).agg(*pair_aggregates).groupBy(key).agg(*item_aggregates)


def _compute_mean(column: Column) -> Column:
    """Average in fixed point, because a sum of integers does not depend on the row order."""
    return F.avg(F.rint(column.cast("double") * 1024)) / 1024


def subtract_trends(statistics: DataFrame, split: Split, cancelled_events: DataFrame) -> DataFrame:
    """Remove from a run's `statistics` the trends of `cancelled_events`: all of the run's events of some pairs."""
    names, last = [f"trend_{Fold.TEST:d}_{i}" for i in range(len(HALF_LIVES))], f"last_{Fold.TEST:d}"
    cancelled = aggregate_statistics(cancelled_events, split, [Fold.TEST])
    joined = statistics.join(cancelled.select("item_id", F.struct(*names).alias("cancelled")), "item_id", "left")
    trends = {name: F.greatest(F.col(name) - F.coalesce(f"cancelled.{name}", F.lit(0)), F.lit(0)) for name in names}
    has_positives = F.col("cancelled").isNull() | (trends[names[-1]] > 0)
    return joined.withColumns(trends | {last: F.when(has_positives, F.col(last))}).drop("cancelled")


def add_recent_events(
    statistics: DataFrame, split: Split, recent_events: DataFrame, now_us: int, key: str = "item_id"
) -> DataFrame:
    """Decay a run's `statistics` of its whole log to `now_us`, and add those of the events that arrived after it."""
    recent = aggregate_statistics(
        recent_events, split.model_copy(update={"ends_us": (now_us,) * 3}), [Fold.TEST], key=key
    )
    run_age = (now_us - split.ends_us[Fold.TEST]) / split.window_us
    combined = statistics.withColumn("age", F.lit(run_age)).unionByName(recent, allowMissingColumns=True)
    age, fold = F.coalesce("age", F.lit(0)), int(Fold.TEST)

    def select_mean(name: str) -> Column:
        return F.max_by(name, F.when(F.col(name).isNotNull(), F.col("age").isNotNull()))  # the run's, if not null

    aggregates = {"count": F.sum, "first": F.min, "last": F.max, "weight": select_mean, "rating": select_mean}
    aggregates |= {"value": select_mean} if f"value_{fold}" in recent.columns else {}
    decays = {f"trend_{fold}_{i}": F.pow(0.5, age / half_life) for i, half_life in enumerate(HALF_LIVES)}
    return combined.groupBy(key).agg(
        *(aggregate(f"{name}_{fold}").alias(f"{name}_{fold}") for name, aggregate in aggregates.items()),
        *(F.sum(F.floor(F.col(name) * decay)).alias(name) for name, decay in decays.items()),
    )


def assemble_catalog(item_ids: DataFrame, statistics: DataFrame, tokens: DataFrame | None) -> DataFrame:
    """Return one row per item of `item_ids`. The counts and trends of an item without events are 0."""
    sum_columns = [name for name in statistics.columns if name.startswith(("count", "trend"))]
    items = item_ids.join(statistics, "item_id", "left").fillna(0, sum_columns)
    if tokens is None:
        return items.withColumn("tokens", F.lit(None).cast("array<long>"))
    return items.join(tokens, "item_id", "left")
