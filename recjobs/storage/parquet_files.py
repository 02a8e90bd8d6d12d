"""Spark's side of the Parquet directories in `work_dir`. See `data.committed_files`."""

from pyspark.sql import DataFrame, SparkSession

from recjobs.data import committed_files
from recjobs.runtime.filesystem import escape_glob


def write_parquet(rows: DataFrame, directory: str, *partition_columns: str) -> DataFrame:
    """Replace the content of `directory`, and return the stored rows."""
    rows.write.parquet(directory, mode="overwrite", partitionBy=list(partition_columns))
    stored = rows.sparkSession.read.schema(rows.schema).parquet(escape_glob(directory))
    depth = 1 + len(partition_columns)
    committed_files.save_file_list(directory, ["/".join(url.split("/")[-depth:]) for url in stored.inputFiles()])
    return stored


def read_parquet(spark: SparkSession, directory: str) -> DataFrame:
    """Return the rows without their partition columns."""
    return spark.read.parquet(*map(escape_glob, committed_files.list_urls(directory)))
