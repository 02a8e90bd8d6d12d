"""The keys of the rows that changed in a Delta table, from its log."""

from collections.abc import Callable

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from recjobs.errors import extract_root_cause
from recjobs.runtime import filesystem
from recjobs.runtime.logs import logger
from recjobs.storage.delta_table import DeltaTable, TableVersion, is_path
from recjobs.storage.materialization import create_temp_path


def stream_changed_keys(
    spark: SparkSession, start: TableVersion, select_key: Callable[[DataFrame], Column]
) -> DataFrame | None:
    """Return the key of each row that a commit after `start` added or `removed`, or None if Delta cannot tell.

    Without a change feed Delta streams only appends and fails on other commits; the options that skip them lose data.
    The checkpoint serves this one query, since the publication manifest records the progress.
    """
    table = DeltaTable(spark, start.table)
    has_feed = table.get_properties().get("delta.enableChangeDataFeed", "").lower() == "true"
    for use_feed in [True, False] if has_feed else [False]:  # the feed may have been enabled after `start`
        options = {"startingVersion": start.version + 1, "readChangeFeed": use_feed, "maxFilesPerTrigger": 10**9}
        reader, directory = spark.readStream.format("delta").options(**options), create_temp_path()
        try:
            rows = reader.load(table.location) if is_path(table.location) else reader.table(table.name)
            removed = F.col("_change_type").isin("delete", "update_preimage") if use_feed else F.lit(False)
            keys = rows.select(select_key(rows), removed.alias("removed"))
            sink = keys.writeStream.trigger(availableNow=True).option("checkpointLocation", f"{directory}/checkpoint")
            sink.format("parquet").start(f"{directory}/keys").awaitTermination()
        except Exception as error:
            cause = extract_root_cause(error)
        else:
            return spark.read.schema(keys.schema).parquet(filesystem.escape_glob(f"{directory}/keys"))
    # The query's own condition is STREAM_FAILED, and Delta's is only in the message.
    reason = "it has updates or deletes, and no change feed" if "DELTA_SOURCE_" in cause else cause[:300]
    logger.info(f"Cannot stream {table.location} after version {start.version}: {reason}")
    return None
