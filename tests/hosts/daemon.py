"""A Python worker daemon with fault points in training and scoring."""

import runpy

from pyspark import TaskContext

from recjobs.models import serialization
from recjobs.train.step import TrainingStep
from tests.hosts import faults

run_step, load_model = TrainingStep.run, serialization.load_model


def report_and_run_step(self, batch, step, learning_rate):
    name = f"rank {TaskContext.get().partitionId()} at step {step}"
    if name in (faults.RANK_0_TRAINING, faults.RANK_1_TRAINING):
        faults.report_fault_point(name)
    run_step(self, batch, step, learning_rate)


def report_and_load_model(*args, **kwargs):
    faults.report_fault_point(faults.SCORING)
    return load_model(*args, **kwargs)


if __name__ == "__main__":
    TrainingStep.run, serialization.load_model = report_and_run_step, report_and_load_model
    runpy.run_module("recjobs.worker_daemon", run_name="__main__")
