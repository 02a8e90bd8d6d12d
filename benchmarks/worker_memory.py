"""The peak memory of a Python worker in neighbor search, training and scoring, beside its estimate. It needs no Spark.

python -m benchmarks.worker_memory --sizes 20000x1000 500000x100000 [--models mind als] [--compile]

Each task is a process that is forked after the imports. So its resident size is all the heap, and only those pages of
the libraries that the task uses.
"""

import argparse
import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from numba.core.caching import Cache

from benchmarks.gpu.event_log import EVENTS_PER_USER
from benchmarks.gpu.workload import BLEND_MEMBERS, SETTINGS, Workload
from recjobs.data.dataset import Fold
from recjobs.datasets.source_counts import SourceCounts
from recjobs.models import MODELS
from recjobs.models.similarity import InteractionGraph
from recjobs.rank.blend import BLEND
from recjobs.runtime import worker
from recjobs.workflows import worker_memory

VARIANTS = {
    "attrec-paper": {"form": "paper"},
    "rbm-user": {"form": "ratings"},
    "rbm-item": {"form": "ratings", "based": "item"},
    "mind-256": {"dimensions": 256},
    "als-256": {"dimensions": 256},
}
BATCH_ROWS = 2048  # as in `recjobs.runtime.arrow_batches`


def search_neighbors(workload):
    graph = InteractionGraph(workload.dataset.read_item_users(Fold.VALIDATION), worker.CPU)
    graph.find_item_neighbors(np.arange(min(BATCH_ROWS, workload.item_count)), SETTINGS.get_options("item_knn"))


def train_model(workload, name, options=None):
    workload.train(name, Fold.VALIDATION, options, max_steps=20, time_budget="3s")


def score_users(workload, name):
    users = workload.dataset.read_shard(0).get_histories(Fold.TEST)
    users = users.take(np.arange(min(BATCH_ROWS, len(users))))
    worker.clear_cache()  # returns the shard's memory: a scoring task receives only its rows
    workload.load_pipeline(name, Fold.VALIDATION).recommend(users, SETTINGS.top_n, True)


def measure_peak_mib(compiles_kernels, task, *arguments):
    if compiles_kernels:
        Cache.load_overload = Cache.save_overload = lambda *_: None
    with worker.use_training_resources(worker.CPU, 1):
        task(*arguments)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def measure_workload(submit, workload, variants):
    """Yield a variant's name, and each stage's measured and estimated MiB. The blend's members must precede it."""
    counts = SourceCounts(
        events=workload.event_count, users=workload.event_count // EVENTS_PER_USER, items=workload.item_count
    )
    estimate = worker_memory.estimate_neighbor_search(SETTINGS, counts)
    yield "neighbors", f"{submit(search_neighbors, workload).result()} of {estimate >> 20}"
    for variant in dict.fromkeys(["trending", *variants]):
        name, options = variant.partition("-")[0], VARIANTS.get(variant, {})
        data = workload.copy(variant) if options else workload
        if options:
            submit(train_model, data, "trending").result()
        peaks = submit(train_model, data, name, options).result(), submit(score_users, data, name).result()
        settings = SETTINGS.model_copy(update={name: type(SETTINGS.get_options(name))(**options)})
        names = BLEND_MEMBERS if name == BLEND else [name]
        estimates = (worker_memory.estimate_models(settings, names, counts, trains) for trains in (True, False))
        yield variant, *(f"{peak} of {estimate >> 20}" for peak, estimate in zip(peaks, estimates, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", metavar="EVENTSxITEMS", default=["20000x1000", "500000x5000"])
    parser.add_argument("--models", nargs="+", default=[*MODELS, *VARIANTS, BLEND])
    parser.add_argument("--compile", action="store_true", help="ignore numba's cache, as a new environment does")
    args, context = parser.parse_args(), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["pyspark.worker", "pandas", "recjobs.worker_daemon", "recjobs.workflows.worker_memory"]
    )
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            workload = Workload(Path(directory, "data"), worker.CPU, *map(int, size.split("x")))
            workload.write_dataset(Fold.VALIDATION, has_ratings=True)
            print(f"{size}: measured and estimated MiB in training, and in scoring")
            for row in measure_workload(partial(pool.submit, measure_peak_mib, args.compile), workload, args.models):
                print(*(f"{cell:<14}" for cell in row), flush=True)


if __name__ == "__main__":
    main()
