"""Concurrency on the driver: Spark actions in threads, and commits that conflict with another writer."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from pyspark.errors import PySparkRuntimeError
from pyspark.sql import SparkSession
from pyspark.util import inheritable_thread_target

from recjobs.errors import ConflictError

MAX_THREAD_COUNT = 4
MAX_COMMIT_ATTEMPTS = 5


def inherit_spark_context[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Wrap `function` to run in another thread with the calling thread's job group, local properties and tags.

    They are copied by this call, so wrap `function` once per thread. Without a Spark session it is returned unchanged.
    """
    try:
        spark = SparkSession.active()  # unlike getActiveSession(), also finds the session from a child thread
    except PySparkRuntimeError:
        return function
    decorator = inheritable_thread_target(spark)
    # With PYSPARK_PIN_THREAD=false there is nothing to inherit, and older versions of pyspark return their argument.
    return function if isinstance(decorator, SparkSession) else decorator(function)


def run_concurrently(*actions: Callable[[], Any]) -> list[Any]:
    """Run `actions` in threads and return their results in order. An exception is raised once all have finished.

    On small tables the cost of a Spark action is query planning on the driver, which threads overlap. Each call has
    its own thread pool, so nested calls cannot deadlock.
    """
    with ThreadPoolExecutor(MAX_THREAD_COUNT) as pool:
        futures = [pool.submit(copy_context().run, inherit_spark_context(action)) for action in actions]
        return [future.result() for future in futures]


def retry_on_conflict[T](action: Callable[[], T]) -> T:
    """Retry `action` on `ConflictError`, up to `MAX_COMMIT_ATTEMPTS` calls. Each call must reread its inputs."""
    for _ in range(MAX_COMMIT_ATTEMPTS - 1):
        with suppress(ConflictError):
            return action()
    return action()
