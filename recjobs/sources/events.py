"""Validate the event log: reject invalid rows, count them by cause, and deduplicate the rest."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise

from pyspark.sql import Column, DataFrame, Row
from pyspark.sql import functions as F
from pyspark.sql import types as T

from recjobs.config.schema import JobSettings
from recjobs.errors import InputError
from recjobs.options import parse_duration
from recjobs.runtime.logs import logger
from recjobs.sources import columns

DAY_US = 86_400_000_000
OUTLIER_GAP_DAYS = 3653  # a timestamp ten years from all the others is a clock error
MAX_CLOCK_OFFSET_US = 15 * 3_600_000_000  # a local time in UTC+14 that is stored as UTC, and an hour of clock skew
SYNTHETIC_FUTURE_FRACTION = 0.99  # a log with this fraction of its rows in the future has a clock of its own
MAX_RATING_LEVELS = 21
ROWS_PER_PARTITION = 500_000  # keeps sorting and grouping cache-friendly

AMOUNTS = ("quantity", "value")
_AMOUNT_TYPE = "decimal(22,4)"  # its sums do not depend on the row order, and a full return nets to exactly 0
_NUMBER_TYPES = T.NumericType | T.StringType | T.BooleanType | T.NullType

VISITOR_KEYS = ["visitor", "user_id"]
"""Group by these to group by user without a shuffle. Each anonymous event has its own `visitor` hash."""


@dataclass(frozen=True)
class EventProfile:
    """Row counts of the log, and the time range of its valid rows within `lookback`."""

    row_count: int
    rejected_counts: dict[str, int]
    first_time_us: int
    last_time_us: int

    def get_time_range(self, settings: JobSettings) -> tuple[int, int]:
        """Return the inclusive range of times that are not outliers, for the events that arrive later."""
        margin_us = OUTLIER_GAP_DAYS * DAY_US
        return self.first_time_us - (0 if settings.lookback else margin_us), self.last_time_us + margin_us


def standardize_events(source: DataFrame, settings: JobSettings, extra_columns: Mapping[str, Column] = {}) -> DataFrame:
    """Apply `where` and `as_of`, rename the columns, and add `rejection_cause`, which is null for a valid row.

    Each element of an array that a `columns` setting names, or that is on its path, becomes a row. `basket`, `quantity`
    and `value` are present only if they are set. `extra_columns` are passed through.
    """
    rows = columns.filter_rows(source, settings.where, "where") if settings.where else source
    names = settings.columns.model_dump() | {"time": _find_time_name(rows, settings)}
    names = {key: name for key, name in names.items() if name or key not in ("basket", *AMOUNTS)}

    def select_field(key: str) -> Column:
        if names[key] or key in ("user", "item"):
            return columns.require_column(rows, names[key], f"columns.{key}", "events")[0].alias(key)
        return F.lit(0 if key == "time" else None).cast("int").alias(key)

    rows = columns.explode_arrays(
        rows.select(*map(select_field, names), *(column.alias(name) for name, column in extra_columns.items()))
    )
    (user, is_invalid_user), (item, is_invalid_item) = (
        columns.convert_id(F.col(key), rows.schema[key].dataType, names[key], f"columns.{key}")
        for key in ("user", "item")
    )
    time, raw_rating = columns.parse_time_us(F.col("time"), rows.schema["time"].dataType), F.col("rating")
    for key in (key for key in ("rating", *AMOUNTS) if key in names):
        if not isinstance(data_type := rows.schema[key].dataType, _NUMBER_TYPES):
            raise InputError(f"columns.{key} has type {data_type.simpleString()}. Name a numeric column or field.")
    if "basket" in names and isinstance(data_type := rows.schema["basket"].dataType, T.StructType | T.MapType):
        raise InputError(f"columns.basket has type {data_type.simpleString()}. Name the field with the order id.")
    rating, amounts = (
        raw_rating.try_cast("float"),
        {key: F.col(key).try_cast(_AMOUNT_TYPE) for key in AMOUNTS if key in names},
    )
    rejection_cause = (  # these strings are stored in the `runs` table
        F.when(F.col("has_unequal_lengths"), "arrays differ in length")
        .when(is_invalid_user | is_invalid_item, "id is not a whole number")
        .when(item.isNull(), "no item")
        .when(time.isNull(), "no readable time")
        .when(raw_rating.isNotNull() & ~F.coalesce(F.abs(rating) < 1e38, F.lit(False)), "rating is not a number")
    )
    for key, amount in amounts.items():
        rejection_cause = rejection_cause.when(
            amount.isNull() & columns.clear_blanks(F.col(key)).isNotNull(), f"{key} is not a number"
        )
    if settings.as_of:
        rows = rows.where(time.isNull() | (time < round(settings.as_of.timestamp() * 1e6)))
    return rows.select(
        user.alias("user_id"),
        item.alias("item_id"),
        time.alias("time"),
        "order",
        rating.alias("rating"),
        F.col("type").cast("string").alias("type"),
        *(amount.alias(key) for key, amount in amounts.items()),
        *[columns.clear_blanks(F.col("basket")).alias("basket")] * ("basket" in names),
        *extra_columns,
        rejection_cause.alias("rejection_cause"),
    )


def profile_events(rows: DataFrame, settings: JobSettings, max_time_us: int) -> EventProfile:
    """Count invalid rows, rows after `max_time_us` and time outliers. Raise `InputError` if over half are rejected."""
    day = F.when(F.col("rejection_cause").isNull(), F.floor(F.col("time") / DAY_US)).alias("day")
    aggregates = F.count("*").alias("row_count"), F.min("time").alias("first_us"), F.max("time").alias("last_us")
    is_future = (F.col("time") > max_time_us).alias("is_future")
    groups = rows.groupBy("rejection_cause", day, is_future).agg(*aggregates).collect()
    if not (row_count := _count_rows(groups)):
        filters = " and ".join(name for name in ("where", "as_of") if getattr(settings, name))
        raise InputError(
            f"No row of {settings.events} passes the setting {filters}. Relax the filter, or load more events."
            if filters
            else f"{settings.events} has no rows. Load events into it first, with recjobs ingest."
        )

    days = sorted((group for group in groups if not group.rejection_cause), key=lambda group: group.first_us)
    future_count = _count_rows([day for day in days if day.is_future])
    if future_count >= SYNTHETIC_FUTURE_FRACTION * _count_rows(days):
        future_count = 0
    else:
        days = [day for day in days if not day.is_future]
    gaps = [i for i in range(1, len(days)) if days[i].day - days[i - 1].day > OUTLIER_GAP_DAYS]
    periods = [days[start:stop] for start, stop in pairwise([0, *gaps, len(days)])]
    # A period with a single timestamp is a placeholder such as 1970-01-01, however many rows it has.
    inliers = max(periods, key=lambda period: (_has_duration(period), _count_rows(period)))
    rejected = Counter({group.rejection_cause: group.row_count for group in groups if group.rejection_cause})
    rejected += Counter({"future time": future_count, "stray time": _count_rows(days) - _count_rows(inliers)})
    if 2 * rejected.total() > row_count:
        causes = ", ".join(f"{cause}: {count:,}" for cause, count in rejected.most_common())
        raise InputError(
            f"{rejected.total():,} of the {row_count:,} rows of {settings.events} are invalid ({causes}). Check the "
            "settings columns.user, columns.item, columns.time and so on, or exclude these rows with the setting where."
            + " To exclude or to accept future times, set as_of to the end of the log."
            * bool(future_count)
        )
    first_us, last_us = inliers[0].first_us, inliers[-1].last_us
    if 0 < last_us < 365 * DAY_US:
        logger.warning(f"As Unix seconds, {settings.columns.time} lies in 1970. Durations such as 30d will be wrong")
    if settings.lookback:
        first_us = max(first_us, last_us - round(parse_duration(settings.lookback) * 1e6))
    return EventProfile(row_count, dict(rejected), first_us, last_us)


def clean_events(rows: DataFrame, time_range_us: tuple[int, int], row_count: int, *extra_keys: str) -> DataFrame:
    """Return the valid rows, deduplicated and partitioned by visitor. `row_count` only sizes the partitions.

    An event's `AMOUNTS` are the sums over its distinct lines. A return never merges with a purchase.
    `extra_keys` are kept, and distinguish events.
    """
    visitor = F.when(F.col("user_id").isNull(), F.xxhash64("item_id", "time")).otherwise(F.xxhash64("user_id"))
    rows = filter_valid_rows(rows, time_range_us).withColumn("visitor", visitor)
    rows = rows.repartition(2 * (1 + row_count // (2 * ROWS_PER_PARTITION)), "visitor")
    keys, amounts = (
        [*map(F.col, ("visitor", *extra_keys)), *_get_deduplication_keys()],
        [name for name in AMOUNTS if name in rows.columns],
    )
    if amounts:
        rows, keys = rows.distinct(), keys + [F.col("quantity") < 0] * ("quantity" in amounts)
    aggregates = {"order": F.min, "rating": F.max} | dict.fromkeys(amounts, F.sum)
    events = rows.groupBy(*keys).agg(*(aggregate(name).alias(name) for name, aggregate in aggregates.items()))
    return events.select(*VISITOR_KEYS, "item_id", "time", "order", "rating", "type", *amounts, *extra_keys)


def estimate_counts(events: DataFrame, names: Iterable[str] = ("events", "users", "items")) -> dict[str, int]:
    """Estimate the distinct events, users or items of valid `events`, to about 2% and without a shuffle."""
    keys = {"events": F.xxhash64(*_get_deduplication_keys()), "users": F.col("user_id"), "items": F.col("item_id")}
    return events.agg(*(F.approx_count_distinct(keys[name], 0.02).alias(name) for name in names)).collect()[0].asDict()


def find_rating_levels(events: DataFrame) -> list[float]:
    """Return the distinct ratings, or `MAX_RATING_LEVELS` evenly spaced levels if there are more than that."""
    ratings = events.select("rating").dropna()
    levels = sorted(row.rating for row in ratings.distinct().limit(MAX_RATING_LEVELS + 1).collect())
    if not levels:
        raise InputError("No event has a rating. Select the rating column with --set columns.rating=NAME")
    if len(levels) <= MAX_RATING_LEVELS:
        return levels
    low, high = ratings.agg(F.min("rating"), F.max("rating")).collect()[0]
    return [low + (high - low) * step / (MAX_RATING_LEVELS - 1) for step in range(MAX_RATING_LEVELS)]


def get_order_keys() -> list[Column]:
    """Return the sort keys of a user's events. The hash includes the user, so ties break differently for each."""
    return [F.col("time"), F.col("order"), F.xxhash64("user_id", "item_id", "time", "type")]


def _count_rows(groups: list[Row]) -> int:
    return sum(group.row_count for group in groups)


def _has_duration(days: list[Row]) -> bool:
    return any(day.first_us < days[-1].last_us for day in days)


def filter_valid_rows(rows: DataFrame, time_range_us: tuple[int, int]) -> DataFrame:
    return rows.where(F.col("rejection_cause").isNull() & F.col("time").between(*time_range_us))


def _get_deduplication_keys() -> list[Column]:
    order = F.when(F.col("time") == 0, F.col("order"))  # distinguishes repeated events in a log without times
    return [*map(F.col, ("user_id", "item_id", "time", "type")), order]


def _find_time_name(rows: DataFrame, settings: JobSettings) -> str:
    """Return `columns.time`, or an empty string for a log without a time column."""
    name, max_depth = settings.columns.time, settings.columns.item.count(".") + 1
    has_time_like_column = any(
        isinstance(data_type, T.TimestampType | T.TimestampNTZType | T.DateType)
        or re.search(r"time|date|day|when|epoch|created|(^|_)(ts|dt|at|t)$", path[-1], re.IGNORECASE)
        for path, data_type in columns.iterate_fields(rows.schema)
        if len(path) <= max_depth
    )
    if name and (name != "timestamp" or has_time_like_column):
        return name
    if settings.as_of or settings.lookback:
        raise InputError("as_of and lookback require a time column. Select it with --set columns.time=NAME")
    logger.info("The event log has no time column, so recency is ignored (set columns.time to select one)")
    return ""
