"""Reads and writes Delta through `deltalake`, which shares no code with the product's Spark writer."""

import pandas as pd
import pyarrow as pa
from deltalake import DeltaTable, QueryBuilder, write_deltalake


def write_table(path, rows, mode="overwrite", feed=False):
    table = pa.Table.from_pandas(rows, preserve_index=False) if isinstance(rows, pd.DataFrame) else rows
    write_deltalake(path, table, mode=mode, configuration={"delta.enableChangeDataFeed": "true"} if feed else None)
    return str(path)


def read_table(path):
    rows = QueryBuilder().register("t", DeltaTable(path)).execute("SELECT * FROM t").read_all()
    return pd.DataFrame({name: rows[name].to_pylist() for name in rows.column_names})


def get_versions(directory):
    return {log.parent.name: DeltaTable(log.parent).version() for log in directory.glob("*/_delta_log")}


def to_lists(rows):
    """Return each user's items, best first. Ranks must run from 1 without gaps, and scores must not increase."""
    lists = {}
    for user, user_rows in rows.sort_values("rank").groupby("user_id"):
        assert user_rows["rank"].tolist() == list(range(1, len(user_rows) + 1))
        assert user_rows.score.is_monotonic_decreasing
        assert user_rows.item_id.is_unique
        lists[user] = user_rows.item_id.tolist()
    return lists


def clear_log_cache(spark):
    """Make Spark read every Delta log again, after a test has replaced its files."""
    spark._jvm.org.apache.spark.sql.delta.DeltaLog.clearCache()


def expire_log(spark, path):
    """Leave only a checkpoint and one maintenance commit in the table's log, as Delta's cleanup does after 30 days."""
    spark.sql(f"ALTER TABLE delta.`{path}` SET TBLPROPERTIES ('delta.checkpointInterval' = '1')")
    latest = f"{DeltaTable(path).version():020d}"
    for file in (path / "_delta_log").iterdir():
        if file.is_file() and file.name.lstrip(".")[:20] < latest:
            file.unlink()
    clear_log_cache(spark)
