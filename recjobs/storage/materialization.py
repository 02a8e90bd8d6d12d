"""Intermediate results that a command computes once and reads several times.

A local checkpoint is lost with its executor, and serverless compute has neither that nor a cache. So except in local
mode, such rows are files in a run's directory, which the command deletes when it ends.
"""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from pyspark.sql import DataFrame

from recjobs.runtime import filesystem
from recjobs.runtime.preflight import get_local_core_count
from recjobs.storage.parquet_files import write_parquet

TEMP_DIRECTORY = "temp"

_directory = ContextVar[str]("temp_directory")


@contextmanager
def use_temp_directory(run_directory: str) -> Iterator[None]:
    """Scope `materialize` and `create_temp_path`, also in the threads of `run_concurrently`."""
    token = _directory.set(directory := f"{run_directory}/{TEMP_DIRECTORY}/{uuid.uuid4().hex}")
    try:
        yield
    finally:
        _directory.reset(token)
        filesystem.remove_path(directory)


def create_temp_path() -> str:
    return f"{_directory.get()}/{uuid.uuid4().hex}"


def materialize(rows: DataFrame, partition: Callable[[DataFrame], DataFrame] = lambda rows: rows) -> DataFrame:
    """Compute `rows` now. Files do not preserve a partitioning, so give any that matters as `partition`."""
    path = create_temp_path()
    if _has_executor_storage(rows) and get_local_core_count(rows.sparkSession):
        return partition(rows).localCheckpoint()
    return partition(write_parquet(rows, path))


def cache_rows(rows: DataFrame) -> DataFrame:
    """Like `materialize` for deterministic `rows`, whose lost partitions Spark can compute again."""
    return rows.persist() if _has_executor_storage(rows) else materialize(rows)


def uncache_rows(rows: DataFrame) -> None:
    if _has_executor_storage(rows):
        rows.unpersist()


def _has_executor_storage(rows: DataFrame) -> bool:
    """A Spark Connect server may refuse it."""
    return not type(rows).__module__.startswith("pyspark.sql.connect")
