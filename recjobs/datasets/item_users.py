"""Sample each item's users, which yields the bounded user-item graph that every neighbor search uses.

`history.max_events` caps a user's degree and `history.users_per_item` caps an item's. A neighbor search therefore
costs at most the edge count times those two caps, and is never quadratic in the degree of a bot or a popular item.
"""

import numpy as np
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from recjobs.data.dataset import Fold, hash_index

MAX_EDGES = 30_000_000  # each worker holds the whole graph in memory


def compute_max_users(user_counts: np.ndarray, max_users: int) -> int:
    """Reduce `max_users` per item until items with these `user_counts` have at most `MAX_EDGES` edges in total."""
    while max_users > 1 and np.minimum(user_counts, max_users).sum() > MAX_EDGES:
        max_users = max_users * 9 // 10
    return max_users


def sample_item_users(shards: DataFrame, max_users: int) -> DataFrame:
    """Return one row per item. `max_users` applies per fold, so that no fold leaks into an earlier one."""
    optional_columns = (F.coalesce(name, F.array()).alias(name) for name in ("ratings", "weights"))
    arrays = F.arrays_zip("item_indices", "folds", "times", *optional_columns)
    events = shards.select("user_index", F.posexplode(arrays).alias("position", "event")).select(
        "user_index", "position", "event.*"
    )
    # One event represents a pair: in its earliest fold, prefer a rating, then a nonzero weight, then the latest time.
    priority = "folds", F.col("ratings").isNull(), F.col("weights").eqNullSafe(0), -F.col("times")
    is_positive = F.coalesce(F.col("weights") > 0, F.lit(True))
    # A pair that has a negative event up to a fold is positive in that fold only if a positive event follows it.
    names, last_positions, likes = [f"likes_{fold:d}" for fold in Fold], [], []
    for fold, name in zip(Fold, names, strict=True):
        position = F.when(F.col("folds") <= int(fold), F.col("position"))
        last_positions.append(F.max(F.when(F.col("weights") < 0, position)).alias(f"negative_{fold:d}"))
        last_positions.append(F.max(F.when(F.col("weights") > 0, position)).alias(f"positive_{fold:d}"))
        is_restored = F.coalesce(f"positive_{fold:d}", F.lit(-1)) > F.col(f"negative_{fold:d}")
        likes.append(F.coalesce(is_restored, "event.likes").alias(name))
    edges = (
        events.withColumnRenamed("item_indices", "item_index")
        .repartition("item_index")
        .groupBy("item_index", "user_index")
        .agg(F.min(F.struct(*priority, "ratings", is_positive.alias("likes"))).alias("event"), *last_positions)
        .select("item_index", "user_index", "event.folds", "event.ratings", *likes)
        .withColumn("user_hash", hash_index(F.col("user_index").cast("long")))
    )
    is_sampled = F.row_number().over(Window.partitionBy("item_index", "folds").orderBy("user_hash")) <= max_users
    edge = F.when(F.col("is_sampled"), F.struct("user_hash", "user_index", "folds", "ratings", *names))
    degrees = [F.count_if(F.col("folds") <= int(fold)).alias(f"degree_{fold:d}") for fold in Fold]
    sample = F.sort_array(F.collect_list(edge)).alias("edges")
    items = edges.withColumn("is_sampled", is_sampled).groupBy("item_index").agg(sample, *degrees)
    users = F.col("edges.user_index").alias("users")
    return items.select("*", users, "edges.folds", "edges.ratings", *(f"edges.{name}" for name in names)).drop("edges")
