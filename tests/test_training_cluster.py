"""The cores, network interfaces and retries of training jobs, without Spark. tests/hosts covers real hosts."""

import os
import socket
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from recjobs.errors import InputError, RecjobsError
from recjobs.runtime import core_share, filesystem, resources, scheduling
from recjobs.runtime.core_share import CoreShare
from recjobs.train import distributed, launcher, network_interface, process_group
from recjobs.train.spec import TrainingResult
from tests import synthetic_data

STANDALONE = {"spark.master": "spark://host:7077", "spark.executor.cores": "4"}
EXECUTOR_LOST = RuntimeError("Could not recover from a failed barrier ResultStage: ExecutorLostFailure")
TOO_FEW_SLOTS = RuntimeError("[SPARK-24819]: Barrier execution mode does not allow a stage that requires more slots")


@pytest.fixture
def plan_training(monkeypatch):
    """A function that returns the cores that a job requests, or None, and the threads of each of its tasks."""

    def plan(conf, registered_core_count, world_size, task_count):
        monkeypatch.setattr(scheduling, "_build_profile", lambda spark, request: request)
        monkeypatch.setattr(core_share, "get_default_parallelism", lambda spark: registered_core_count)
        monkeypatch.setattr(resources, "get_core_count", lambda: 8)
        job = scheduling.plan_training_resources(Mock(conf=conf), {world_size}, task_count)[world_size]
        return job.profiles[0] and job.profiles[0].cpus, job.core_share.get_core_count()

    return plan


@pytest.mark.parametrize(
    ("overrides", "registered_core_count", "world_size", "expected"),
    [
        ({}, 8, 1, (4, 4)),
        ({}, 8, 2, (4, 4)),
        ({}, 8, 3, (2, 2)),
        ({}, 8, 8, (None, 1)),
        ({"spark.task.cpus": "4"}, 8, 2, (None, 4)),
        ({"spark.default.parallelism": "200"}, 200, 2, (2, 2)),
        ({"spark.master": "yarn", "spark.executor.instances": "4"}, 4, 4, (4, 4)),
        ({"spark.master": "local[4]"}, 4, 2, (None, 2)),
    ],
)
def test_training_tasks_get_the_most_cores_that_let_all_run(
    plan_training, overrides, registered_core_count, world_size, expected
):
    assert plan_training(STANDALONE | overrides, registered_core_count, world_size, world_size) == expected


@pytest.mark.parametrize(
    ("conf", "expected_thread_count"),
    [
        (STANDALONE | {"spark.dynamicAllocation.enabled": "true"}, 4),
        ({"spark.master": "spark://host:7077"}, 4),
        ({"spark.master": "k8s://host"}, 1),
    ],
    ids=["dynamic_allocation", "whole_machine_executors", "default_container"],
)
def test_concurrent_tasks_divide_the_cores_that_they_cannot_reserve(plan_training, conf, expected_thread_count):
    assert plan_training(conf, 16, world_size=1, task_count=4) == (None, expected_thread_count)


def test_a_task_that_takes_a_gpu_by_default_keeps_it_and_uses_all_cores(plan_training):
    conf = STANDALONE | {"spark.executor.resource.gpu.amount": "1", "spark.task.resource.gpu.amount": "1"}
    assert plan_training(conf, 8, 2, 2) == (None, 4)


@pytest.fixture
def run_job(tmp_path, monkeypatch):
    """A function that trains on a fake session, whose first jobs raise `errors`. It returns the profiles used."""
    dataset = synthetic_data.write_dataset(tmp_path, synthetic_data.generate_log(user_count=20))
    spec = synthetic_data.create_spec(dataset, "mind", **{"training.workers": 2})
    plan = scheduling.TrainingResources(("whole executors", None), CoreShare())
    monkeypatch.setattr(scheduling, "plan_training_resources", lambda *_: {2: plan})

    def run(*errors):
        pending_errors, spark = list(errors), Mock(conf=STANDALONE)

        def collect():
            if pending_errors:
                raise pending_errors.pop(0)
            filesystem.write_bytes(spec.result_path, TrainingResult().model_dump_json().encode())

        map_in_arrow = spark.range.return_value.mapInArrow = Mock(return_value=SimpleNamespace(collect=collect))
        monkeypatch.setattr(launcher, "inherit_spark_context", lambda function: function)
        launcher.run_training(spark, [spec], None)
        return [call.kwargs["profile"] for call in map_in_arrow.call_args_list]

    return run


def test_workers_share_cores_once_the_wait_for_a_replacement_expires(run_job):
    assert run_job(EXECUTOR_LOST, TOO_FEW_SLOTS, EXECUTOR_LOST) == ["whole executors", "whole executors", None, None]


def test_too_few_slots_after_an_executor_loss_is_not_an_input_error(run_job):
    with pytest.raises(RecjobsError, match="lost executors that were not replaced") as exception_info:
        run_job(EXECUTOR_LOST, TOO_FEW_SLOTS, TOO_FEW_SLOTS)
    assert not isinstance(exception_info.value, InputError)


def test_too_few_slots_from_the_start_is_an_input_error(run_job):
    with pytest.raises(InputError, match="requires 2 concurrent task slots"):
        run_job(TOO_FEW_SLOTS, TOO_FEW_SLOTS)


@pytest.mark.parametrize(
    "message",
    [
        "[gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.5]:41234",
        "[gloo/transport/tcp/pair.cc:538] Read error [10.0.0.5]:41234: Connection reset by peer",
        "[gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 1800000ms for recv operation to complete",
        "NCCL error: remote process exited or there was a network error, NCCL version 2.27.3\nncclRemoteError",
    ],
)
def test_a_connection_error_is_a_lost_worker(message):
    with pytest.raises(distributed.WorkerLostError):
        distributed._run_collective(Mock(side_effect=RuntimeError(message)))


@pytest.mark.parametrize("message", ["ncclInvalidUsage: Duplicate GPU detected", "CUDA error: out of memory"])
def test_any_other_error_of_a_collective_is_reported_as_itself(message):
    with pytest.raises(RuntimeError, match=message):
        distributed._run_collective(Mock(side_effect=RuntimeError(message)))


@pytest.mark.parametrize(
    ("gpu_uuids", "expected"), [(["a", "b"], "cpu:gloo,cuda:nccl"), (["a", "a"], "gloo"), (["a"], "gloo"), ([], "gloo")]
)
def test_nccl_is_used_only_if_every_worker_has_its_own_gpu(gpu_uuids, expected):
    assert process_group.select_backend(gpu_uuids, world_size=2) == expected


def test_workers_on_one_host_use_its_address():
    assert network_interface.find_local_address(["127.0.0.1"] * 2, rank=1) == (socket.AF_INET, "127.0.0.1")


def test_an_address_identifies_its_interface():
    assert network_interface._find_interface("127.0.0.1") == socket.if_indextoname(1)


def test_the_interface_is_selected_only_where_unset_and_only_inside_the_block(monkeypatch):
    monkeypatch.setattr(network_interface, "_find_interface", {"10.0.0.4": "ens5"}.get)
    monkeypatch.setattr(os, "environ", {"GLOO_SOCKET_IFNAME": "ib0"})
    with network_interface.select_interface("10.0.0.4"):
        assert os.environ == {"GLOO_SOCKET_IFNAME": "ib0", "NCCL_SOCKET_IFNAME": "=ens5"}
    assert os.environ == {"GLOO_SOCKET_IFNAME": "ib0"}
