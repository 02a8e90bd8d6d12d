"""Checks of the cluster that the driver runs before any expensive job."""

import re
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import version

import pyarrow as pa
from pyspark.sql import SparkSession, is_remote

from recjobs.errors import InputError, extract_root_cause
from recjobs.runtime import filesystem, resources, serverless


def get_local_core_count(spark: SparkSession) -> int | None:
    """Return the number of task slots in local mode, or None on a cluster."""
    match = re.fullmatch(r"local(?:\[(\d+|\*)(?:,.*)?\])?", serverless.get_conf(spark, "spark.master") or "")
    return match and (resources.get_core_count() if match[1] == "*" else int(match[1] or 1))


def check_task_slots(spark: SparkSession, worker_count: int) -> None:
    """In local mode, fail at once if there are too few task slots. Spark would wait ten minutes for more."""
    if worker_count > (slot_count := get_local_core_count(spark) or worker_count):
        raise InputError(f"training.workers = {worker_count} exceeds the session's {slot_count} task slots. Lower it.")


def preload_worker(spark: SparkSession) -> None:
    """In local mode, make a Python worker import torch while the driver plans queries on the other cores."""

    def import_modules(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        import_module("recjobs.worker_daemon")
        return batches

    if get_local_core_count(spark):
        spark.range(1, numPartitions=1).mapInArrow(import_modules, "id long").collect()


def check_executor_access(spark: SparkSession, url: str) -> None:
    """Check that an executor has the driver's recjobs version, and that both its JVM and its Python can read `url`."""
    if get_local_core_count(spark) and not is_remote():  # a Spark Connect server in local mode is another machine
        return
    driver_version = version("recjobs")

    def check_worker(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        if (executor_version := version("recjobs")) != driver_version:
            raise ImportError(f"found recjobs {executor_version}")
        filesystem.read_bytes(url)
        return batches

    try:
        lines = spark.read.text(filesystem.escape_glob(url))
        lines.mapInArrow(filesystem.bind_configuration(check_worker), "value string").collect()
    except Exception as error:  # matched by message: no Spark error condition identifies a Python exception's type
        if re.search(r"ImportError|ModuleNotFoundError|PackageNotFoundError", cause := extract_root_cause(error)):
            raise InputError(f"The executors need recjobs {driver_version} and its dependencies: {cause}") from None
        raise InputError(
            f"The executors cannot read {url}: {cause}. Set work_dir to a URL or a mounted directory that they share."
        ) from None
