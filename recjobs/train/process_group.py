"""Creates a torch process group from the tasks of a barrier stage.

TorchDistributor is not used: it starts two more Python processes per task, which is slower (docs/benchmarks.md),
discards a worker's exit status and error, and requires executors to connect to the driver.
"""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import torch
from pyspark import BarrierTaskContext
from torch import distributed

from recjobs.train import network_interface
from recjobs.train.distributed import DistributedContext

# The other ranks block while rank 0 writes a checkpoint. They do not wait this long for a lost executor, because Spark
# then kills the stage's other tasks.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)


@contextmanager
def init_distributed(device: torch.device) -> Iterator[DistributedContext]:
    task = BarrierTaskContext.get()
    hosts, rank = [info.address.rsplit(":", 1)[0].strip("[]") for info in task.getTaskInfos()], task.partitionId()
    family, address = network_interface.find_local_address(hosts, rank)
    gpu_uuid = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
    gpu_uuids = list(filter(None, task.allGather(gpu_uuid)))  # a device index differs between containers
    backend = select_backend(gpu_uuids, len(hosts))
    store = _create_store(task, family, address, len(hosts))
    with network_interface.select_interface(address):
        distributed.init_process_group(
            backend, timeout=COLLECTIVE_TIMEOUT, world_size=len(hosts), rank=rank, store=store
        )
        # Before torch 2.8 the group's destructor joins gloo's threads while holding the GIL, which they need to free
        # their last tensors. The backend's own destructor releases the GIL, so the backend must outlive the group.
        assert distributed.group.WORLD
        gloo_backend = distributed.group.WORLD._get_backend(torch.device("cpu"))
        try:
            yield DistributedContext(rank, len(hosts), shares_gpu=len(set(gpu_uuids)) < len(gpu_uuids))
        finally:
            distributed.destroy_process_group()
            del gloo_backend


def select_backend(gpu_uuids: list[str], world_size: int) -> str:
    """CUDA tensors use NCCL if every worker has its own GPU, which NCCL requires. All other tensors use gloo."""
    return "cpu:gloo,cuda:nccl" if len(set(gpu_uuids)) == world_size else "gloo"


def _create_store(
    task: BarrierTaskContext, family: socket.AddressFamily, address: str, world_size: int
) -> distributed.TCPStore:
    """The server, on rank 0, binds only to that worker's `address`."""
    listener = socket.create_server((address, 0), family=family) if task.partitionId() == 0 else None
    server_address, port = task.allGather(f"{address} {listener.getsockname()[1]}" if listener else "")[0].split()
    create = partial(distributed.TCPStore, server_address, int(port), world_size, bool(listener), COLLECTIVE_TIMEOUT)
    listen_fd = listener.detach() if listener else None
    try:
        return create(master_listen_fd=listen_fd)
    except NotImplementedError:  # in torch 2.7 the libuv store does not accept an open socket
        return create(master_listen_fd=listen_fd, use_libuv=False)
