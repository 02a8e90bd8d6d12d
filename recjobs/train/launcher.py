"""Runs training on executors. Each model is one Spark job, so models train concurrently as task slots allow.

A single worker is an ordinary task, and multiple workers are a barrier stage. On a cluster each takes a whole GPU,
or else its share of the cores.
A job has succeeded only if it wrote its `TrainingResult` to storage; otherwise it is retried from its checkpoint.
"""

import json
import re
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, replace

import pyarrow as pa
import torch
from pyspark import BarrierTaskContext, TaskContext
from pyspark.resource import ResourceProfile
from pyspark.sql import SparkSession

from recjobs.errors import InputError, RecjobsError, extract_root_cause
from recjobs.migrations.training import upgrade_training_result
from recjobs.models import MODELS
from recjobs.models.base import GradientModel
from recjobs.runtime import filesystem, preflight, scheduling, worker
from recjobs.runtime.concurrency import inherit_spark_context
from recjobs.runtime.core_share import CoreShare
from recjobs.runtime.logs import logger
from recjobs.runtime.worker_channel import WorkerChannel
from recjobs.train.distributed import SINGLE_WORKER, DistributedContext, WorkerLostError
from recjobs.train.process_group import init_distributed
from recjobs.train.spec import TrainingResult, TrainingSpec

type TrainFunction = Callable[[TrainingSpec, torch.device, DistributedContext], TrainingResult]

MAX_ATTEMPTS = 4
_POLL_INTERVAL_SECONDS = 1
# Matched by message: Spark (up to 4.3) defines no error condition for barrier scheduling failures.
_SLOT_COUNT_ERROR = r"SPARK-24819|BARRIER_.*SLOTS|more slots than"
_DYNAMIC_ALLOCATION_ERROR = r"SPARK-24942|BARRIER_.*DYN|dynamic resource allocation"
# torch raises `OutOfMemoryError` only for its own allocator, and not for the driver's or cuBLAS's allocations.
_OUT_OF_MEMORY_ERROR = r"OutOfMemoryError|CUDA.*out of memory|CUBLAS_STATUS_ALLOC_FAILED"


def run_training(
    spark: SparkSession, specs: list[TrainingSpec], train: TrainFunction, quiet: bool = False
) -> dict[str, TrainingResult]:
    """Return each model's result. Models with a stored result are skipped. The first failure stops the other jobs.

    In local mode the models share the machine's GPUs. One that runs out of GPU memory resumes alone, after the others.
    """
    pending = [spec for spec in specs if not filesystem.exists(spec.result_path)]
    channel = WorkerChannel(f"{specs[0].dataset.training_directory}/messages")
    is_local_mode = preflight.get_local_core_count(spark) is not None
    task_count = sum(_get_world_size(spec) for spec in pending if _uses_gradients(spec) or spec.name not in MODELS)
    plans = scheduling.plan_training_resources(spark, set(map(_get_world_size, pending)), max(task_count, 1))
    shares_gpu = is_local_mode and len(pending) > 1
    with ThreadPoolExecutor(len(specs)) as pool:
        running = set()
        try:
            # Slow jobs first, because Spark schedules FIFO.
            for job_index, spec in enumerate(sorted(pending, key=_uses_gradients, reverse=True)):
                profiles, core_share = plans[_get_world_size(spec)]
                task = _TrainingTask(spec, train, channel, core_share, is_local_mode, job_index, shares_gpu)
                running.add(pool.submit(inherit_spark_context(_run_with_retries), spark, task, list(profiles)))
                time.sleep(0.1)
            while running:
                finished, running = wait(running, _POLL_INTERVAL_SECONDS, FIRST_EXCEPTION)
                if not quiet:
                    channel.log_new_messages()
                for future in finished:
                    future.result()
        finally:
            if running:
                channel.request_stop()
    for spec in pending:
        if not filesystem.exists(spec.result_path):
            logger.warning(f"Training {spec.name} ran out of GPU memory beside other models, and resumes alone")
            run_training(spark, [spec], train, quiet)
    documents = {spec.name: json.loads(filesystem.read_bytes(spec.result_path)) for spec in specs}
    return {name: TrainingResult(**upgrade_training_result(document)) for name, document in documents.items()}


def _run_with_retries(spark: SparkSession, task: "_TrainingTask", profiles: list[ResourceProfile | None]) -> None:
    spec, channel, world_size = task.spec, task.channel, task.world_size
    for attempt in range(1, MAX_ATTEMPTS + 1):
        task, cause = replace(task, attempt_id=uuid.uuid4().hex), "the worker wrote no result"
        try:
            _run_job(spark, task, profiles)
        except Exception as error:
            if attempt > 1 and re.search(_SLOT_COUNT_ERROR, str(error)):
                raise RecjobsError(
                    f"Training {spec.name} lost executors that were not replaced, and fewer than training.workers = "
                    f"{world_size} task slots remain. Restore them, and run the same command to resume."
                ) from None
            if re.search(f"{_SLOT_COUNT_ERROR}|{_DYNAMIC_ALLOCATION_ERROR}", str(error)):
                raise InputError(
                    f"training.workers = {world_size} requires {world_size} concurrent task slots and no dynamic "
                    "allocation. Lower it, or give the job a fixed number of executors with that many slots."
                ) from None
            cause = "an executor was lost" if "ExecutorLostFailure" in str(error) else extract_root_cause(error)
        if filesystem.exists(spec.result_path) or channel.is_stop_requested():
            return
        if failure := channel.read_failure(task.attempt_id):
            cause = failure.message
            if failure.is_input_error:
                raise InputError(cause)
            if task.shares_gpu and re.search(_OUT_OF_MEMORY_ERROR, cause):
                return
        if attempt == MAX_ATTEMPTS or (not failure and "cancel" in cause):
            worker_error = Exception(f"Worker traceback:\n{failure.traceback}") if failure else None
            raise RecjobsError(f"Training {spec.name} failed: {cause}") from worker_error
        logger.warning(f"Training {spec.name} was interrupted (attempt {attempt} of {MAX_ATTEMPTS}), resuming: {cause}")


def _run_job(spark: SparkSession, task: "_TrainingTask", profiles: list[ResourceProfile | None]) -> None:
    """Run under the first of `profiles`. If Spark's wait for its task slots expires, remove it and use the next."""
    ranks, function = spark.range(task.world_size, numPartitions=task.world_size), filesystem.bind_configuration(task)
    while True:
        try:
            ranks.mapInArrow(function, "id long", barrier=task.world_size > 1, profile=profiles[0]).collect()
            return
        except Exception as error:
            if len(profiles) == 1 or not re.search(_SLOT_COUNT_ERROR, str(error)):
                raise
        del profiles[0]
        logger.warning(f"Training {task.spec.name} has too few executors, so its workers will share cores")


@dataclass(frozen=True)
class _TrainingTask:
    spec: TrainingSpec
    train: TrainFunction
    channel: WorkerChannel
    core_share: CoreShare
    is_local_mode: bool  # where Spark assigns no GPUs
    job_index: int  # distributes the jobs over the GPUs in local mode
    shares_gpu: bool
    attempt_id: str = ""

    @property
    def world_size(self) -> int:
        return _get_world_size(self.spec)

    @property
    def thread_count(self) -> int:
        task = TaskContext.get()
        assert task
        return max(task.cpus(), self.core_share.get_core_count())

    def __call__(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        batches, is_distributed = iter(list(batches)), self.world_size > 1
        with ExitStack() as exit_stack:  # outside `try`, so that a failure is written before the process group closes
            try:
                device = scheduling.select_device(self.is_local_mode, self.job_index)
                exit_stack.enter_context(worker.use_training_resources(device, self.thread_count))
                context = exit_stack.enter_context(init_distributed(device)) if is_distributed else SINGLE_WORKER
                exit_stack.enter_context(self.channel.redirect_logs(discard=context.rank > 0))
                if context.shares_gpu:
                    logger.warning(
                        f"Workers of {self.spec.name} share a GPU, so they use gloo, which is slower than NCCL. "
                        "Lower training.workers, or give each executor its own GPU."
                    )
                description = scheduling.describe_device(device)
                workers = BarrierTaskContext.get().allGather(description) if is_distributed else [description]
                logger.info(f"Training {self.spec.name} on {' and '.join(workers)}")
                result = self.train(self.spec, device, context)
                result.workers = workers
                if context.rank == 0:
                    filesystem.write_bytes(self.spec.result_path, result.model_dump_json().encode())
            except Exception as error:
                if not isinstance(error, WorkerLostError):
                    self.channel.write_failure(self.attempt_id, error)
                if is_distributed:  # Spark then kills the other tasks. It would retry a single task on any error.
                    raise
        return batches


def _get_world_size(spec: TrainingSpec) -> int:
    return spec.training.workers if _uses_gradients(spec) else 1


def _uses_gradients(spec: TrainingSpec) -> bool:
    return spec.name in MODELS and issubclass(MODELS[spec.name].get_variant(spec.options), GradientModel)
