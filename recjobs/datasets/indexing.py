"""Assign dense indices to ids. Id maps are append-only, so an index stays valid for every trained model."""

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

_BUCKET_COUNT = 256
_MAX_SINGLE_TASK_IDS = 1_000_000


def assign_indices(ids: DataFrame, entity: str, start: int, id_count: int) -> DataFrame:
    """Index the `id_count` distinct `ids` from `start`, in hash order. A large input is sorted one bucket per task."""
    id_column, index_column = f"{entity}_id", f"{entity}_index"
    hashed = ids.select(id_column, F.xxhash64(id_column).alias("hash"))
    bucketed = hashed.withColumn("bucket", F.pmod("hash", F.lit(_BUCKET_COUNT)))
    if id_count <= _MAX_SINGLE_TASK_IDS:  # yields the same indices
        offset = F.row_number().over(Window.partitionBy(F.lit(0)).orderBy("bucket", "hash", id_column)) - 1
        return bucketed.coalesce(1).select(id_column, (start + offset).cast("int").alias(index_column))
    preceding = Window.partitionBy(F.lit(0)).orderBy("bucket").rowsBetween(Window.unboundedPreceding, -1)
    bucket_start = start + F.coalesce(F.sum("count").over(preceding), F.lit(0))
    bucket_starts = bucketed.groupBy("bucket").count().select("bucket", bucket_start.alias("start"))
    offset = F.row_number().over(Window.partitionBy("bucket").orderBy("hash", id_column)) - 1
    index = (F.col("start") + offset).cast("int").alias(index_column)
    return bucketed.join(F.broadcast(bucket_starts), "bucket", "inner").select(id_column, index)
