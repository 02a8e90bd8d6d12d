"""Weight each event by its feedback: higher for a purchase, negative for a return or a low rating."""

import math
from collections.abc import Mapping
from itertools import accumulate
from typing import Self

from pydantic import BaseModel
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from recjobs.config.schema import PURCHASE_WEIGHT, JobSettings, SignalOptions
from recjobs.sources.columns import normalize_name
from recjobs.sources.events import DAY_US, VISITOR_KEYS

MAX_SCALE_RATING = 10
MAX_OUTLIER_FRACTION = 0.01  # of the ratings may be off their scale
MAX_LOW_TO_HIGH_RATIO = 1.5  # values below the midpoint to those above it; counts have more low values than ratings
MAX_SAMPLED_EVENTS = 2_000_000
MAX_LISTED_TYPES, MAX_TYPE_LENGTH = 12, 40

# The types that do not weigh 1 if `signals.types` omits them, in lower case and without punctuation.
_SUBJECT = "(order|item|product|purchase|transaction|booking|partial|full)?"
_REVERSAL = "(return(s|ed)?|refund(s|ed)?|chargeback|cancel(s|l?ed|l?ation)?)"
_COLLECTION = "(cart|basket|bag|wishlist|watchlist|favou?rites?)"
_REMOVAL = "(removed?|removal|deleted?)"
_DISLIKE = "(disliked?|thumbs?down|notinterested)"
_NEGATIVE_TYPES = f"^({_SUBJECT}{_REVERSAL}{_SUBJECT}(request(ed)?|completed?)?|{_DISLIKE})$"
_NEUTRAL_TYPES = (
    f"^({_SUBJECT}{_COLLECTION}?{_SUBJECT}{_REMOVAL}{_SUBJECT}(from)?{_COLLECTION}?|un(like|favou?rite|save)d?)$"
)
_PURCHASE = "(purchased?|buy|bought|order(ed)?|transaction|sale|sold|paid|booking|booked|conversion|checkout)"
_PURCHASE_TYPES = f"^(placed?|completed?)?{_SUBJECT}{_PURCHASE}{_SUBJECT}(placed|completed?|confirmed)?(?<!^checkout)$"


class EventType(BaseModel, frozen=True):
    name: str | None
    count: int
    weight: float
    has_purchase_name: bool = False


class SignalProfile(BaseModel, frozen=True):
    """The feedback in a log. Its counts are 0 without `columns.type` and `columns.rating`."""

    min_positive_rating: float | None = None
    event_count: int = 0
    negative_count: int = 0
    event_types: list[EventType] = []
    """The `MAX_LISTED_TYPES` most frequent ones."""
    min_purchase_weight: float | None = None
    """If no type is named like a purchase, the highest weight of a type. The types with it are the purchases."""
    repeat_share: float = 0
    """Of the purchases, counting one for each user, item and day: the share that follows one on an earlier day."""

    def list_purchase_types(self) -> list[EventType]:
        min_weight = self.min_purchase_weight or math.inf
        return [one for one in self.event_types if one.has_purchase_name or one.weight >= min_weight > 0]

    def has_same_weights(self, previous: Self, previous_min_positive_rating: float | None) -> bool:
        """A `previous` run that stored no profile gave every type that `signals.types` omits the weight 1."""
        has_same_types = previous.event_count > 0 or all(one.weight > 0 for one in self.event_types)
        return has_same_types and self.min_positive_rating == previous_min_positive_rating


def profile_signals(events: DataFrame, settings: JobSettings) -> SignalProfile:
    """Infer the rating threshold of the clean `events`, and count their types and their negative events."""
    if not (settings.columns.type or settings.columns.rating):
        return SignalProfile()
    options, threshold = settings.signals, settings.signals.liked_from
    if threshold is None and settings.columns.rating:
        threshold = infer_min_positive_rating(count_ratings(events))
    rated = clear_unrated(events, options, threshold)
    groups = rated.groupBy("type", _is_low_rating(threshold).alias("is_low")).count()
    negative_count = F.sum(F.when(F.col("is_low") | (_build_type_weight(options) < 0), F.col("count")).otherwise(0))
    total, *types = (
        groups.withColumn("name", F.left("type", F.lit(MAX_TYPE_LENGTH)))
        .rollup("name")
        .agg(
            F.grouping("name").alias("is_total"),
            F.sum("count").alias("count"),
            F.max(_build_type_weight(options)).alias("weight"),
            negative_count.alias("negative_count"),
            F.bool_or(_is_named_purchase(options)).alias("has_purchase_name"),
        )
        .orderBy(F.desc("is_total"), F.desc("count"), "name")
        .limit(1 + MAX_LISTED_TYPES)
        .collect()
    )
    return SignalProfile(
        min_positive_rating=threshold,
        event_count=total["count"],
        negative_count=total.negative_count,
        event_types=[EventType(**row.asDict()) for row in types if settings.columns.type],
        min_purchase_weight=total.weight if settings.columns.type and not total.has_purchase_name else None,
    )


def measure_repeat_share(events: DataFrame, settings: JobSettings, profile: SignalProfile, event_count: int) -> float:
    """Return `SignalProfile.repeat_share`. A large log gives it from a sample of users."""
    is_sampled = F.pmod("visitor", F.lit(-(-event_count // MAX_SAMPLED_EVENTS))) == 0
    purchases = weigh_events(events.where(is_sampled & F.col("user_id").isNotNull()), settings, profile)
    days = purchases.where("is_purchase").select(*VISITOR_KEYS, "item_id", F.floor(F.col("time") / DAY_US)).distinct()
    pairs = days.groupBy(*VISITOR_KEYS, "item_id").count()
    return pairs.agg(1 - F.try_divide(F.count("*"), F.sum("count"))).collect()[0][0] or 0


def count_ratings(events: DataFrame) -> dict[float | None, int]:
    """Count the ratings by value. Those that are no multiple of 0.5 within `MAX_SCALE_RATING` are counted as None."""
    rating = F.col("rating")
    level = F.when((F.abs(rating) <= MAX_SCALE_RATING) & (rating % 0.5 == 0), rating)
    return {row[0]: row[1] for row in events.where(rating.isNotNull()).groupBy(level).count().collect()}


def infer_min_positive_rating(rating_counts: Mapping[float | None, int]) -> float | None:
    """Return the midpoint of the scale, from the result of `count_ratings`; None if the values are not ratings."""
    counts = {level: count for level, count in rating_counts.items() if level is not None}
    nonzero_count = sum(rating_counts.values()) - counts.get(0, 0)
    if not counts or rating_counts.get(None, 0) > MAX_OUTLIER_FRACTION * nonzero_count:
        return None
    positives = {level: count for level, count in counts.items() if level > 0}
    high = math.ceil(_find_quantile(positives, 1 - MAX_OUTLIER_FRACTION)) if positives else 0
    low = _find_quantile(counts, MAX_OUTLIER_FRACTION) if high > 2 else min(counts)
    if low < 0 and -2 * low >= high:  # a signed scale, unlike a scale of 1 to 10 with -1 for unrated
        return 0
    if high <= 1:
        return 0.5 if low == 0 < high else None
    midpoint = (1 + high) / 2
    low_count = sum(count for level, count in positives.items() if level < midpoint)
    high_count = sum(count for level, count in positives.items() if level > midpoint)
    is_bimodal = counts.get(high, 0) > counts.get(2, 0) and counts.get(high, 0) > counts.get(high - 1, 0)
    return midpoint if low_count <= MAX_LOW_TO_HIGH_RATIO * high_count or is_bimodal else None


def has_unrated_value(options: SignalOptions, min_positive_rating: float | None) -> bool:
    """Return whether a rating of 0 or less means unrated, as it does on an inferred scale that starts at 1."""
    return options.liked_from is None and (min_positive_rating or 0) > 1


def clear_unrated(events: DataFrame, options: SignalOptions, min_positive_rating: float | None) -> DataFrame:
    """Replace the ratings that mean unrated with null."""
    if not has_unrated_value(options, min_positive_rating):
        return events
    return events.withColumn("rating", F.when(F.col("rating") > 0, F.col("rating")))


def weigh_events(events: DataFrame, settings: JobSettings, profile: SignalProfile) -> DataFrame:
    """Add `weight`, which is -1 for a low rating and otherwise that of the event's type, `is_purchase` and `is_return`.

    A return weighs -1, as if it were in full; see `net_returns`. Its `quantity` and `value` become negative.
    """
    options, threshold = settings.signals, profile.min_positive_rating
    events, type_weight = clear_unrated(events, options, threshold), _build_type_weight(options)
    is_purchase, is_return = F.lit(True), F.lit(False)
    if settings.columns.type and (min_weight := profile.min_purchase_weight) is not None:
        is_purchase = (type_weight > 0) & (type_weight >= min_weight)
    elif settings.columns.type:
        is_purchase = _is_named_purchase(options)
    weight, columns = type_weight, dict[str, Column]()
    if settings.columns.quantity:
        quantity, is_reversal = F.col("quantity"), (type_weight < 0) & ~_select_letters().rlike(f"^{_DISLIKE}$")
        is_return = F.coalesce((is_purchase & (quantity < 0)) | (is_reversal & (quantity != 0)), F.lit(False))
        weight = F.when(is_return, -1.0).when(quantity < 0, F.least(type_weight, F.lit(0.0))).otherwise(type_weight)
        is_purchase &= F.coalesce(quantity > 0, F.lit(True))
        columns["quantity"] = F.when(is_return, -F.abs(quantity)).when(is_purchase, F.coalesce(quantity, F.lit(1)))
    if settings.columns.value:
        columns["value"] = F.when(is_return | (type_weight < 0), -F.abs("value")).when(is_purchase, F.col("value"))
    columns["weight"] = F.when(_is_low_rating(threshold), -1.0).otherwise(weight).cast("float")
    return events.withColumns(columns | {"is_purchase": is_purchase & (columns["weight"] > 0), "is_return": is_return})


def net_returns(events: DataFrame) -> DataFrame:
    """Give a return the weight 0 if its user keeps some units of the item. Only earlier events count.

    The balance never falls below 0, since a return may refer to a purchase from before the log.
    """
    earlier = Window.partitionBy(*VISITOR_KEYS, "item_id").orderBy("time", "order", "is_return")
    totals = events.withColumn("total", F.sum("quantity").over(earlier))
    has_balance = F.col("total") > F.least(F.min("total").over(earlier), F.lit(0))
    weight = F.when(F.col("is_return") & has_balance, F.lit(0).cast("float")).otherwise(F.col("weight"))
    return totals.withColumn("weight", weight).drop("total")


def map_event_type(event_type: Column, values: Mapping[str, float], default: float | Column) -> Column:
    """Look up `event_type` in `values`, ignoring letter case and punctuation."""
    if not (entries := {normalize_name(key): float(value) for key, value in values.items()}):
        return F.lit(default)
    normalized = F.regexp_replace(F.regexp_replace(F.lower(event_type), r"[^\p{L}\p{N}]+", "_"), "^_|_$", "")
    lookup = F.create_map(*(F.lit(part) for entry in entries.items() for part in entry))
    return F.coalesce(F.try_element_at(lookup, normalized), F.lit(default))


def _build_type_weight(options: SignalOptions) -> Column:
    letters = _select_letters()
    default = F.when(letters.rlike(_NEGATIVE_TYPES), -1.0).when(letters.rlike(_NEUTRAL_TYPES), 0.0).otherwise(1.0)
    return map_event_type(F.col("type"), options.types, default)


def _is_named_purchase(options: SignalOptions) -> Column:
    """The highest weight of `signals.types` also names a purchase, unless it is below the default for one."""
    is_named, weight = F.coalesce(_select_letters().rlike(_PURCHASE_TYPES), F.lit(False)), _build_type_weight(options)
    return (is_named & (weight > 0)) | (weight >= max([PURCHASE_WEIGHT, *options.types.values()]))


def _select_letters() -> Column:
    return F.regexp_replace(F.lower("type"), r"[^\p{L}\p{N}]+", "")


def _is_low_rating(min_positive_rating: float | None) -> Column:
    return F.col("rating") < F.lit(min_positive_rating).cast("float")


def _find_quantile(counts: Mapping[float, int], fraction: float) -> float:
    levels, min_count = sorted(counts), fraction * sum(counts.values())
    totals = accumulate(counts[level] for level in levels)
    return next(level for level, total in zip(levels, totals, strict=True) if total >= min_count)
