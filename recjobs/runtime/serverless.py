"""Databricks serverless compute, which allows few Spark properties and limits a Python worker's memory."""

import os
from functools import lru_cache

from pyspark.sql import SparkSession, is_remote

from recjobs.errors import InputError

WORKER_MEMORY_LIMIT = 2**30  # in bytes

_UNLISTED_KEY, _LISTED_KEY = "spark.recjobs.probe", "spark.sql.session.timeZone"


def is_serverless(spark: SparkSession) -> bool:
    """Whether `spark` is serverless. The environment variable is set there, but not on a remote client's machine."""
    return is_remote() and (os.environ.get("IS_SERVERLESS", "").lower() == "true" or _rejects_unlisted_keys(spark))


def require_classic_compute(spark: SparkSession, feature: str) -> None:
    if is_serverless(spark):
        raise InputError(f"{feature} is not supported on serverless compute. Use a classic cluster.")


def get_conf(spark: SparkSession, key: str) -> str | None:
    """Return a Spark property, or None if it is unset. Serverless raises for most keys, so there all are None."""
    return None if is_serverless(spark) else spark.conf.get(key, None)


@lru_cache(maxsize=1)
def _rejects_unlisted_keys(spark: SparkSession) -> bool:
    try:
        spark.conf.get(_UNLISTED_KEY, None)
        spark.conf.set(_UNLISTED_KEY, "true")
        spark.conf.unset(_UNLISTED_KEY)
    except Exception:
        spark.conf.get(_LISTED_KEY)  # raises if the connection failed, and not the key
        return True
    return False
