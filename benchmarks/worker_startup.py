"""Times starting two training workers and summing one number, with recjobs's barrier stage and TorchDistributor."""

import os
import statistics

import torch
from pyspark.ml.torch.distributor import TorchDistributor

from benchmarks.timing import time_call
from recjobs.runtime import session
from recjobs.train.process_group import init_distributed


def sum_in_barrier_task(batches):
    with init_distributed(torch.device("cpu")) as context:
        assert context.all_gather(1).sum() == 2
    return batches


def sum_in_torch_distributor():
    torch.distributed.init_process_group("gloo")
    torch.distributed.all_reduce(total := torch.ones(1))
    torch.distributed.destroy_process_group()
    return total.item()


def main():
    os.environ.update(SPARK_SCALA_VERSION="2.13", GLOO_SOCKET_IFNAME="lo")
    without_delta = {"spark.sql.extensions": "", "spark.sql.catalog.spark_catalog": "builtin"}
    spark = session.start_embedded_session(overrides={"spark.master": "local-cluster[2,1,1024]"} | without_delta)
    launchers = {
        "recjobs": lambda: spark.range(0, 2, 1, 2).mapInArrow(sum_in_barrier_task, "id long", barrier=True).collect(),
        "TorchDistributor": lambda: TorchDistributor(2, local_mode=False, use_gpu=False).run(sum_in_torch_distributor),
    }
    for name, launcher in launchers.items():
        durations, results = zip(*(time_call(launcher) for _ in range(4)), strict=True)
        assert all(results)
        print(f"{name}: {statistics.median(durations[1:]):.1f} s, after a first launch of {durations[0]:.1f} s")


if __name__ == "__main__":
    main()
