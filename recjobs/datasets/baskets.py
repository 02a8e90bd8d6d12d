"""Build baskets: one row for each user's order, with the items that were purchased in it."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from recjobs.data.dataset import Fold, Split
from recjobs.datasets.profile import SourceProfile
from recjobs.sources.events import filter_valid_rows
from recjobs.sources.signals import weigh_events
from recjobs.sources.snapshot import SourceSnapshot

MAX_BASKET_ITEMS = 1000  # a larger basket is a stock transfer or a placeholder id, and is left out
MAX_LINES = 20_000_000  # every worker holds them all, so a longer log is sampled


def select_lines(sources: SourceSnapshot, profile: SourceProfile) -> DataFrame:
    """Return the valid purchases that have a `basket`. They may have duplicates."""
    rows = filter_valid_rows(sources.events, (profile.time_range_us[0], profile.last_time_us))
    return weigh_events(rows, sources.settings, profile.signals).where(
        F.col("is_purchase") & F.col("basket").isNotNull()
    )


def build_baskets(
    sources: SourceSnapshot, profile: SourceProfile, split: Split, user_ids: DataFrame, item_ids: DataFrame
) -> DataFrame:
    """A basket is in one fold as a whole: by its last line's time or, without a time split, a tenth each by hash."""
    lines, basket_hash = select_lines(sources, profile), F.xxhash64("user_id", "basket")
    if profile.counts.events > MAX_LINES and (stride := -(-lines.count() // MAX_LINES)) > 1:
        sample_hash = F.when(F.col("user_id").isNull(), basket_hash).otherwise(F.xxhash64("user_id"))
        lines = lines.where(F.pmod(sample_hash, F.lit(stride)) == 0)
    baskets = (
        lines.join(item_ids, "item_id", "inner")
        .groupBy("user_id", "basket")
        .agg(F.sort_array(F.collect_set("item_index")).alias("item_indices"), F.max("time").alias("time"))
        .where(F.size("item_indices") <= MAX_BASKET_ITEMS)
    )
    if split.kind == "time":
        is_test, is_validation = (F.col("time") >= split.ends_us[fold] for fold in (Fold.VALIDATION, Fold.TRAIN))
    else:
        is_test, is_validation = (F.pmod(F.shiftright(basket_hash, 32), F.lit(10)) == digit for digit in (0, 1))
    fold = F.when(is_test, int(Fold.TEST)).when(is_validation, int(Fold.VALIDATION)).otherwise(int(Fold.TRAIN))
    return baskets.join(user_ids, "user_id", "left").select(
        F.coalesce("user_index", F.lit(-1)).alias("user_index"),
        "time",
        "item_indices",
        F.xxhash64("item_indices").alias("content_hash"),
        fold.cast("byte").alias("fold"),
    )
