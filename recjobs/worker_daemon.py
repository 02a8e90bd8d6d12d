"""For `spark.python.daemon.module`. Spark forks every Python worker from this process, so torch is imported once."""

import gc

from pyspark import daemon

import recjobs.evaluation.validation
import recjobs.rank.ranker_trainer
import recjobs.train.launcher  # noqa: F401

if __name__ == "__main__":
    gc.freeze()  # Spark runs gc.collect() after each task, which would otherwise traverse all the imported modules
    daemon.manager()
