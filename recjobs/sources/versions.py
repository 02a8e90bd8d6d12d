"""Identifies the state of a source: by its Delta version, or by a digest of its rows if it has no history.

A view, a Parquet table or directory, and a table with a row filter or a column mask have none.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from pydantic import BaseModel
from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from recjobs.errors import InputError, SourceUnavailableError, extract_root_cause
from recjobs.runtime import filesystem
from recjobs.runtime.concurrency import run_concurrently
from recjobs.storage.delta_table import DeltaTable, TableVersion, is_path, quote_identifier

_JSON_OPTIONS = dict.fromkeys(("timestampFormat", "timestampNTZFormat"), "yyyy-MM-dd HH:mm:ss.SSSSSS")


class ContentVersion(BaseModel, frozen=True):
    table: str
    digest: str
    version: None = None


type SourceVersion = TableVersion | ContentVersion
type SourceVersions = dict[str, SourceVersion]
"""The version of each source table, by the setting that names it."""


def describe_version(version: int | None) -> str:
    return "a snapshot" if version is None else f"version {version}"


def invalidate_digests(versions: SourceVersions) -> SourceVersions:
    """Return versions that no later state of a source without history equals."""
    return {
        key: version.model_copy(update={"digest": "unknown"}) if isinstance(version, ContentVersion) else version
        for key, version in versions.items()
    }


def is_same_table(*versions: SourceVersion) -> bool:
    """Whether all `versions` are in the history of one Delta table."""
    table_ids = {version.table_id if isinstance(version, TableVersion) else None for version in versions}
    return len(table_ids) == 1 and None not in table_ids


def pin_versions(spark: SparkSession, locations: Mapping[str, str]) -> SourceVersions:
    versions = run_concurrently(*(partial(pin_version, spark, location) for location in locations.values()))
    return dict(zip(locations, versions, strict=True))


def pin_version(spark: SparkSession, location: str) -> SourceVersion:
    table = DeltaTable(spark, location)
    try:
        try:
            return table.get_version()
        except (InputError, PySparkException):  # how a catalog refuses the history depends on the platform
            if not (table.has_other_files() if is_path(location) else table.exists()):
                raise
        return digest_content(table.location, read_current(spark, location))
    except InputError as error:
        raise SourceUnavailableError(str(error)) from error.__cause__


def read_current(spark: SparkSession, location: str) -> DataFrame:
    """Return the rows of a source of any kind, unpinned."""
    table = DeltaTable(spark, location)
    if is_path(location):
        return _read_parquet_directory(spark, table.location) if table.has_other_files() else table.read()
    with suppress(PySparkException):  # serverless compute has no such call, and caches no listing
        spark.catalog.refreshTable(table.name)
    rows = table.read()
    void_names = [field.name for field in rows.schema if isinstance(field.dataType, T.NullType)]
    return (
        rows.withColumns(dict.fromkeys(void_names, F.lit(None).cast("string"))) if void_names else rows
    )  # for Parquet


def digest_content(location: str, rows: DataFrame) -> ContentVersion:
    try:
        row_count, total = rows.agg(F.count("*"), sum_hashes(hash_row(rows))).collect()[0]
    except Exception as error:
        raise InputError(f"Cannot read {location}: {extract_root_cause(error)}") from error
    return ContentVersion(table=location, digest=f"{row_count}-{int(total or 0) % 2**64:016x}")


def hash_row(rows: DataFrame) -> Column:
    """`xxhash64` alone skips nulls, and refuses maps and variants."""
    values = [F.lit(rows.schema.simpleString())]
    for field in rows.schema:
        column = F.col(quote_identifier(field.name))
        is_nested = isinstance(field.dataType, T.StructType | T.ArrayType | T.MapType | T.VariantType)
        values += [column.isNull(), F.to_json(column, _JSON_OPTIONS) if is_nested else column]
    return F.xxhash64(*values)


def sum_hashes(hashes: Column) -> Column:
    """Aggregate in any order, without overflow. With XOR, duplicate rows would cancel."""
    return F.sum(hashes.cast("decimal(20, 0)"))


def _check_parquet_layout(directory: str) -> None:
    """Spark silently skips the files in a subdirectory that is no partition, and those beside partitions."""
    paths = [path for path in filesystem.describe_files(directory) if not re.search(r"/(\.|_[^/=]*(/|$))", path)]
    parents = {path.rpartition("/")[0] for path in paths}
    unpartitioned = [parent for parent in parents if not re.fullmatch(r"(/[^/=]+=[^/]*)*", parent)]
    if unpartitioned or len({parent.count("/") for parent in parents}) > 1:
        raise InputError(
            f"{directory} has the subdirectory {max(unpartitioned or parents).lstrip('/')}, but its files are not all "
            f"in key=value partitions. Give one table, or load the files: recjobs ingest {directory} --into TABLE"
        )


def _read_parquet_directory(spark: SparkSession, directory: str) -> DataFrame:
    if (root := re.sub(r"(/[^/]*(=[^/]*|\.parquet))+$", "", directory)) != directory and DeltaTable(
        spark, root
    ).exists():
        raise InputError(f"{directory} is a part of the Delta table {root}. Give that table, and filter it with where.")
    _check_parquet_layout(directory)
    try:
        rows = spark.read.option("mergeSchema", True).parquet(filesystem.escape_glob(directory))
        _ = rows.schema  # Spark Connect analyzes lazily
    except Exception:
        raise InputError(
            f"{directory} is neither a Delta table nor Parquet files of one schema. "
            f"Load it first: recjobs ingest {directory} --into TABLE"
        ) from None
    return rows
