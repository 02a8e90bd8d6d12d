"""Temporary overrides of Delta's session properties. Serverless compute allows none."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from threading import Lock

from pyspark.sql import SparkSession

from recjobs.runtime.serverless import is_serverless

VACUUM_RETENTION_CHECK = "retentionDurationCheck.enabled"
TIME_TRAVEL_RETENTION_CHECK = "vacuum.enforceTimeTravelWithinDeletedFileRetentionDuration"
"""Refuses a version that was written over a week ago, even if it was replaced a moment ago and its files exist."""

_lock = Lock()
_holder_counts = Counter[tuple[SparkSession, str]]()
_overrides: dict[tuple[SparkSession, str], ExitStack] = {}


@contextmanager
def override_delta_conf(spark: SparkSession, overrides: Mapping[str, str]) -> Iterator[None]:
    conf = {f"spark.databricks.delta.{key}": value for key, value in overrides.items()}
    original = {key: spark.conf.get(key, None) for key in conf}
    try:
        for key, value in conf.items():
            spark.conf.set(key, value)
        yield
    finally:
        for key, previous in original.items():
            spark.conf.unset(key) if previous is None else spark.conf.set(key, previous)


@contextmanager
def disable_delta_check(spark: SparkSession, check: str) -> Iterator[None]:
    """Disable `check` where the platform allows it. Of overlapping blocks, the last to end restores it."""
    key = spark, check
    with _lock:
        if not _holder_counts[key]:
            _overrides[key] = ExitStack()
            _overrides[key].enter_context(override_delta_conf(spark, {} if is_serverless(spark) else {check: "false"}))
        _holder_counts[key] += 1
    try:
        yield
    finally:
        with _lock:
            _holder_counts[key] -= 1
            if not _holder_counts[key]:
                del _holder_counts[key]
                _overrides.pop(key).close()
