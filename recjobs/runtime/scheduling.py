"""Decides which Spark stages request a GPU or several cores, and which device a task uses.

Where executors have GPUs and tasks do not request one by default, training and scoring stages get a task-only
`ResourceProfile`. Where they have none, training stages get one with more cores. Such a profile runs on the existing
executors and works with barrier stages. Spark supports it on standalone, YARN and Kubernetes clusters without dynamic
allocation, also through Spark Connect.
"""

import math
import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import torch
from pyspark import TaskContext
from pyspark.errors import PySparkException
from pyspark.resource import ResourceProfile, ResourceProfileBuilder, TaskResourceRequests
from pyspark.sql import SparkSession, is_remote

from recjobs.runtime import core_share, preflight, serverless
from recjobs.runtime.core_share import EXECUTOR_CPUS, MASTER, CoreShare
from recjobs.runtime.logs import logger
from recjobs.runtime.worker import CPU

_EXECUTOR_GPUS, _TASK_GPUS = "spark.executor.resource.gpu.amount", "spark.task.resource.gpu.amount"
_TASK_CPUS, _DYNAMIC_ALLOCATION = "spark.task.cpus", "spark.dynamicAllocation.enabled"
_CONF_KEYS = (_EXECUTOR_GPUS, _TASK_GPUS, _TASK_CPUS, _DYNAMIC_ALLOCATION, *core_share.CONF_KEYS)
_PROFILE_MASTERS = ("spark://", "local-cluster", "yarn", "k8s://")
_DEFAULT_TASKS_PER_GPU = 4  # for an executor that takes all of its machine's cores, whose number is not in the conf


class TaskRequest(NamedTuple):
    cpus: int
    gpus: float


@dataclass(frozen=True)
class GpuProfiles:
    """The `profile` arguments of `mapInArrow`. None is the session's default profile."""

    training: ResourceProfile | None = None
    scoring: ResourceProfile | None = None


class TrainingResources(NamedTuple):
    profiles: tuple[ResourceProfile | None, ...]
    """In order of preference. Each requests less than the one before, for a cluster that has lost executors."""
    core_share: CoreShare
    """Sets the number of threads, which is the same under every profile, so that the results are too."""


@lru_cache(maxsize=1)
def get_gpu_profiles(spark: SparkSession) -> GpuProfiles:
    """Cached, because Spark never removes a profile, and rejects a stage that has two, even with equal requests."""
    requests = plan_gpu_requests(_read_conf(spark))
    return GpuProfiles(*(request and _build_profile(spark, request) for request in requests))


def plan_training_resources(
    spark: SparkSession, world_sizes: set[int], task_count: int
) -> dict[int, TrainingResources]:
    """Return the resources of a job for each of `world_sizes`.

    Where a stage cannot reserve cores, `task_count` concurrent tasks divide them without Spark's knowledge.
    """
    if core_count := preflight.get_local_core_count(spark):
        return dict.fromkeys(world_sizes, TrainingResources((None,), CoreShare(core_count, core_count, task_count)))
    conf = _read_conf(spark)
    if (gpu_profile := get_gpu_profiles(spark).training) or not conf or not world_sizes:
        return dict.fromkeys(world_sizes, TrainingResources((gpu_profile,), CoreShare()))
    cluster = core_share.describe_cluster_cores(conf, core_share.get_default_parallelism(spark))

    def plan_job(world_size: int) -> TrainingResources:
        share = replace(cluster, task_count=world_size)
        if request := plan_cpu_request(conf, share):
            return TrainingResources((_build_profile(spark, request), None), share)
        return TrainingResources((None,), replace(cluster, task_count=task_count))

    return {world_size: plan_job(world_size) for world_size in world_sizes}


def plan_cpu_request(conf: Mapping[str, str], share: CoreShare) -> TaskRequest | None:
    """Return the request of a training task on executors without GPUs, or None where the default in `conf` applies."""
    supports_profiles = conf.get(MASTER, "").startswith(_PROFILE_MASTERS) and not _has_dynamic_allocation(conf)
    if not supports_profiles or int(conf.get(_EXECUTOR_GPUS, 0)) or not share.executor_core_count:
        return None
    return TaskRequest(cpus, 0) if (cpus := share.get_core_count()) > float(conf.get(_TASK_CPUS, 1)) else None


def plan_gpu_requests(conf: Mapping[str, str]) -> tuple[TaskRequest | None, TaskRequest | None]:
    """Return the requests of a training task and of a scoring task, or None where the default in `conf` applies.

    A training task takes a whole GPU, which NCCL requires, and that GPU's share of the executor's cores. Scoring tasks
    share the GPUs and use all cores, because most of their time goes to reading and writing rows in the JVM.
    """
    executor_gpus, task_gpus = int(conf.get(_EXECUTOR_GPUS, 0)), float(conf.get(_TASK_GPUS, 0))
    if not executor_gpus or task_gpus >= 1 or not conf.get(MASTER, "").startswith(_PROFILE_MASTERS):
        return None, None
    if _has_dynamic_allocation(conf):
        # A profile would get executors of its own, which wait for the GPUs that the default executors hold.
        if not task_gpus:
            logger.warning(f"No task will use a GPU. Set {_TASK_GPUS} to 1, or {_DYNAMIC_ALLOCATION} to false.")
        return None, None
    task_cpus = math.ceil(float(conf.get(_TASK_CPUS, 1)))
    cores_per_gpu = int(conf.get(EXECUTOR_CPUS, 0)) / executor_gpus
    tasks_per_gpu = math.ceil(cores_per_gpu / task_cpus) or _DEFAULT_TASKS_PER_GPU
    training = TaskRequest(max(task_cpus, int(cores_per_gpu)), 1)
    return training, None if task_gpus else TaskRequest(task_cpus, 1 / tasks_per_gpu)


def _read_conf(spark: SparkSession) -> dict[str, str]:
    try:
        return {key: value for key in _CONF_KEYS if (value := serverless.get_conf(spark, key)) is not None}
    except PySparkException:  # a managed platform may hide some of them
        return {}


def _has_dynamic_allocation(conf: Mapping[str, str]) -> bool:
    return conf.get(_DYNAMIC_ALLOCATION, "").lower() == "true"


@lru_cache(maxsize=16)
def _build_profile(spark: SparkSession, request: TaskRequest) -> ResourceProfile:
    requests = TaskResourceRequests().cpus(request.cpus)
    if request.gpus:
        requests.resource("gpu", request.gpus)
    profile = ResourceProfileBuilder().require(requests).build
    if is_remote():  # reading the id registers the profile through the thread's session, which 4.0 does not inherit
        spark._set_default_and_active_session(spark)  # type: ignore[attr-defined]
        _ = profile.id
    return profile


def get_assigned_device() -> torch.device:
    """Return the GPU that Spark assigned to this task, or the CPU. An address indexes the executor's visible GPUs."""
    task = TaskContext.get()
    gpu = task.resources().get("gpu") if task else None
    return torch.device(f"cuda:{gpu.addresses[0]}") if gpu else CPU


def select_device(is_local_mode: bool, offset: int = 0) -> torch.device:
    """Return this task's device. Local mode assigns no GPUs, so there the partition id plus `offset` selects one."""
    if not torch.cuda.is_available():
        return CPU
    if is_local_mode and (task := TaskContext.get()):
        return torch.device("cuda", (task.partitionId() + offset) % torch.cuda.device_count())
    return get_assigned_device()


def describe_device(device: torch.device) -> str:
    if (assigned_device := get_assigned_device()).type != device.type == "cpu":
        return f"{socket.gethostname()} {device} (Spark assigned {assigned_device}, but CUDA is not available to torch)"
    return f"{socket.gethostname()} {device}"
