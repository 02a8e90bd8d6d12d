"""Measures every model's training time, scoring time for a tenth of the users, and worker memory, by log size.

Gradient models take a fixed number of steps, because their training time depends on the budget and not on the log.
"""

import argparse
import tempfile
from pathlib import Path

from pyspark.sql import functions as F
from pyspark.sql import types as T

from benchmarks.process import WorkerMemoryMonitor
from benchmarks.synthetic_log import SyntheticLog
from benchmarks.timing import time_call
from recjobs.data.dataset import Fold
from recjobs.datasets.history_table import HISTORIES
from recjobs.evaluation.validation import train_with_validation
from recjobs.models import MODELS
from recjobs.rank.batch_scoring import score_recommendations
from recjobs.rank.model_bundle import ModelReference
from recjobs.runtime import session
from recjobs.settings import load_settings
from recjobs.train.launcher import run_training
from recjobs.workflows.batch import BatchJob
from recjobs.workflows.training import create_training_spec


def measure_models(log, output, memory):
    settings = {"events": log.path, "output": output, "models": list(MODELS), "training.max_steps": 50}
    job, memory.peak_gb = BatchJob.start(log.spark, load_settings(None, settings)), 0
    with job.use_directory():
        prepare_seconds, _ = time_call(job.prepare)
    print(f"{log.size:,} events: prepare {prepare_seconds:.1f} s, {memory.peak_gb:.2f} GB", flush=True)
    users = job.output[HISTORIES].read().where("user_index % 10 = 0").repartition(2).localCheckpoint()
    for model in reversed(MODELS):  # trending first, because it backfills the other models' lists
        spec, memory.peak_gb = create_training_spec(job.run, model, Fold.TRAIN), 0
        result = run_training(log.spark, [spec], train_with_validation)[model]
        lists = score_recommendations(users, ModelReference(model, spec.dataset, Fold.TRAIN), T.LongType(), 100)
        seconds, (row_count,) = time_call(lists.agg(F.count("item_id")).first)
        assert row_count == users.count() * 100
        print(f"  {model}: train {result.seconds:.1f} s, score {seconds:.1f} s, {memory.peak_gb:.2f} GB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10**6, 10**7])
    args, spark, memory = parser.parse_args(), session.start_embedded_session(), WorkerMemoryMonitor()
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as directory:
            measure_models(SyntheticLog(spark, Path(directory), size), Path(directory, "output"), memory)


if __name__ == "__main__":
    main()
