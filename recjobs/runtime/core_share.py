"""Divides a cluster's cores among training tasks. Spark gives a task one core by default, and torch one thread."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from recjobs.runtime import resources

EXECUTOR_CPUS, MASTER, _EXECUTOR_COUNT = "spark.executor.cores", "spark.master", "spark.executor.instances"
_PARALLELISM_OVERRIDES = ("spark.default.parallelism", "spark.sql.leafNodeDefaultParallelism")
CONF_KEYS = (EXECUTOR_CPUS, MASTER, _EXECUTOR_COUNT, *_PARALLELISM_OVERRIDES)
_MAX_CORE_COUNT = 100_000


@dataclass(frozen=True)
class CoreShare:
    """The share of each of `task_count` tasks that are spread evenly over the executors."""

    cluster_core_count: int = 1
    executor_core_count: int | None = 1
    """None if an executor takes all of its machine's cores. Only a task can then compute the share."""
    task_count: int = 1

    def get_core_count(self) -> int:
        core_count = self.executor_core_count or min(resources.get_core_count(), self.cluster_core_count)
        executor_count = max(1, self.cluster_core_count // core_count)
        return max(1, core_count // math.ceil(self.task_count / executor_count))


def describe_cluster_cores(conf: Mapping[str, str], default_parallelism: int) -> CoreShare:
    """Return the share of a single task. Unless `conf` overrides it, `default_parallelism` is the registered cores."""
    core_count = int(conf.get(EXECUTOR_CPUS, 0))
    if conf.get(MASTER, "").startswith(("yarn", "k8s://")):  # some executors may still be starting
        core_count, requested_count = core_count or 1, int(conf.get(_EXECUTOR_COUNT, 1))
    else:
        requested_count = 1
    registered_core_count = 1 if any(key in conf for key in _PARALLELISM_OVERRIDES) else default_parallelism
    return CoreShare(max(registered_core_count, requested_count * core_count), core_count or None)


def get_default_parallelism(spark: SparkSession) -> int:
    """Count the partitions of a range, because Spark Connect has no `SparkContext`."""
    return len(spark.range(_MAX_CORE_COUNT).select(F.spark_partition_id()).distinct().collect())
