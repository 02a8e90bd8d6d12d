"""Build histories: one row per user, with the latest events in order and the set of all seen items."""

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from recjobs.config.schema import JobSettings
from recjobs.data.dataset import Fold, Split
from recjobs.sources.events import VISITOR_KEYS, get_order_keys

_PER_EVENT_COLUMNS = ["item_ids", "item_indices", "times", "ratings", "types", "weights", "values"]
MAX_PURCHASE_EVENTS = 200_000  # of one user, in which purchases are searched. Only a bot has more.


def aggregate_histories(events: DataFrame, settings: JobSettings, with_purchases: bool = False) -> DataFrame:
    """Group `events` by user. `history.max_events` applies per fold, so that no fold leaks into an earlier one."""
    (time, order, tie_breaker), has_values = get_order_keys(), bool(settings.columns.value)
    keys = time, order, F.col("weight") < 0, tie_breaker  # a return follows a purchase that has the same time
    newest_first = Window.partitionBy(*VISITOR_KEYS, "fold").orderBy(*(key.desc() for key in keys))
    sort_keys = [key.alias(f"key{i}") for i, key in enumerate(keys)]
    event = F.struct(*sort_keys, "item_index", "item_id", "rating", "type", "weight", "fold", *["value"] * has_values)
    fold_items = {fold.name: F.when(F.col("fold") == int(fold), F.col("item_index")) for fold in Fold}
    item_sets = [F.collect_set(item).alias(name) for name, item in fold_items.items()]
    is_negative = (F.col("weight") < 0).alias("is_negative")
    is_listed = (F.col("is_purchase") | is_negative) & (F.col("recency") <= MAX_PURCHASE_EVENTS)
    purchase = F.when(is_listed, F.struct("item_index", time.alias("time_us"), is_negative))
    purchases = [F.sort_array(F.collect_list(purchase)).alias("purchases")] * with_purchases
    recent_event = F.when(F.col("recency") <= settings.history.max_events, event)
    users = (
        events.where(F.col("user_id").isNotNull())
        .withColumn("recency", F.row_number().over(newest_first))
        .groupBy(*VISITOR_KEYS)
        .agg(F.sort_array(F.collect_list(recent_event)).alias("events"), *item_sets, *purchases)
    )
    train, validation, test = (F.col(fold.name) for fold in Fold)
    return users.select(
        "user_id",
        F.col("events.item_id").alias("item_ids"),
        F.col("events.item_index").alias("item_indices"),
        F.col("events.key0").alias("times"),
        F.when(F.lit(bool(settings.columns.rating)), F.col("events.rating")).alias("ratings"),
        F.when(F.lit(bool(settings.columns.type)), F.col("events.type")).alias("types"),
        F.when(F.lit(settings.columns.has_weights), F.col("events.weight")).alias("weights"),
        *[F.col("events.value").cast("array<float>").alias("values")] * has_values,
        *["purchases"] * with_purchases,
        F.col("events.fold").alias("folds"),
        F.sort_array(F.array_distinct(F.concat(train, validation, test))).alias("seen_indices"),
        F.sort_array(F.array_except(validation, train)).alias("validation_items"),
        F.sort_array(F.array_except(test, F.concat(train, validation))).alias("test_items"),
    )


def add_profiles(histories: DataFrame, profiles: DataFrame | None, user_ids: DataFrame) -> DataFrame:
    """Add the columns `profile` and `user_index`, and a row for each user who has a profile but no events."""
    if profiles is None:
        users = histories.withColumn("profile", F.lit(None).cast("array<long>"))
    else:
        users = histories.join(profiles.select("user_id", F.col("tokens").alias("profile")), "user_id", "full")
    return users.join(user_ids, "user_id", "inner")


def assign_shards(users: DataFrame, shard_count: int) -> DataFrame:
    return users.select("*", (F.col("user_index") % shard_count).alias("shard")).repartition(shard_count, "shard")


def to_table_rows(users: DataFrame, settings: JobSettings) -> DataFrame:
    """Convert shard rows to rows of the `histories` table, which have at most `history.max_events` events."""

    def slice_latest(name: str) -> Column:
        length = F.least(F.greatest(F.size(name), F.lit(1)), F.lit(settings.history.max_events))
        return F.slice(name, -length, length)

    rows = users.withColumns({name: slice_latest(name) for name in _PER_EVENT_COLUMNS if name in users.columns})
    rows = rows.withColumn("times", F.transform("times", lambda time: F.timestamp_micros(time)))
    return rows.drop("folds", "validation_items", "test_items")


def to_shard_rows(table_rows: DataFrame, split: Split) -> DataFrame:
    """Convert rows of the `histories` table to shard rows, for a `split` with a test window and no validation one."""
    rows = table_rows.withColumn("times", F.transform("times", lambda time: F.unix_micros(time)))
    test_start_us, test_fold = split.ends_us[Fold.VALIDATION], int(Fold.TEST)
    folds = F.transform("times", lambda time: F.when(time >= test_start_us, test_fold).otherwise(0).cast("byte"))
    train_count = F.size(F.filter("times", lambda time: time < test_start_us))
    later_items = F.slice("item_indices", train_count + 1, F.size("times"))
    return rows.select(
        "*",
        folds.alias("folds"),
        F.array().cast("array<int>").alias("validation_items"),
        F.sort_array(F.array_except(later_items, F.slice("item_indices", 1, train_count))).alias("test_items"),
    )
