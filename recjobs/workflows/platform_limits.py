"""Refuses what the session's platform cannot run, before any work is done."""

from collections.abc import Collection

from pyspark.sql import SparkSession

from recjobs.datasets.source_counts import SourceCounts
from recjobs.errors import InputError
from recjobs.runtime.logs import logger
from recjobs.runtime.serverless import WORKER_MEMORY_LIMIT, is_serverless, require_classic_compute
from recjobs.settings import Settings
from recjobs.workflows import worker_memory

_EMPTY_LOG = SourceCounts(events=0, users=0, items=0)


def select_supported_models(
    spark: SparkSession, settings: Settings, steps: Collection[str], counts: SourceCounts | None = None
) -> list[str]:
    """Return the models of `settings` with which `steps` ("prepare", "train", "publish") can run, or refuse.

    Called before any work, and again with `counts` once the log is counted. A model that does not fit is refused if
    `models` is set, and otherwise left out.
    """
    names, counts = list(settings.models), counts or _EMPTY_LOG
    if is_serverless(spark) and "models" not in settings.model_fields_set and set(steps) != {"prepare"}:
        names = _remove_largest_models(settings, counts, trains="train" in steps)
    check_models(spark, settings, steps, names, counts)
    return names


def check_models(
    spark: SparkSession, settings: Settings, steps: Collection[str], model_names: Collection[str], counts: SourceCounts
) -> None:
    """Refuse `steps` on a run whose models are already selected. A refresh or a rollback is the step "publish"."""
    if not is_serverless(spark):
        return
    if "train" in steps and settings.training.workers > 1:  # it needs a barrier stage
        require_classic_compute(spark, f"training.workers = {settings.training.workers}")
    if "train" in steps and settings.training.reader == "petastorm":
        require_classic_compute(spark, 'training.reader = "petastorm"')
    if settings.attributes.encoder and set(steps) != {"train"}:  # the encoder does not fit in a worker's memory
        require_classic_compute(spark, "attributes.encoder")
    if settings.deletion_vectors and set(steps) != {
        "train"
    }:  # MERGE takes its transaction id only from session properties
        require_classic_compute(spark, "deletion_vectors = true")
    if set(steps) != {"prepare"}:
        _check_model_memory(settings, model_names, counts, trains="train" in steps)
    elif worker_memory.uses_neighbors(settings, model_names):
        task = f"Neighbor search for {', '.join(model_names)}"
        size = worker_memory.estimate_neighbor_search(settings, counts)
        _check_memory(task, size, counts, "lower history.users_per_item, or set models to one such as mind or als")


def _remove_largest_models(settings: Settings, counts: SourceCounts, trains: bool) -> list[str]:
    """Return the models that fit as a blend. One besides `trending` is always kept, even if it must be refused."""
    names = list(settings.models)

    def estimate_memory(*members: str) -> int:
        return worker_memory.estimate_models(settings, members, counts, trains)

    while len(names) > 1 and (size := estimate_memory(*names)) > WORKER_MEMORY_LIMIT:
        personalized = [name for name in names if name != "trending"]
        removed = max(personalized, key=estimate_memory) if len(personalized) > 1 else "trending"
        logger.info(f"{_format_excess(_format_task(names, trains), size, counts)} {removed} is left out.")
        names.remove(removed)
    return names


def _check_model_memory(settings: Settings, names: Collection[str], counts: SourceCounts, trains: bool) -> None:
    """Each model is checked alone first, so that the message names one that is too large by itself."""
    remedy = "choose fewer or smaller models, or narrow the log with where or lookback"
    for members in [*([name] for name in names), names]:
        size = worker_memory.estimate_models(settings, members, counts, trains)
        _check_memory(_format_task(members, trains), size, counts, remedy)


def _check_memory(task: str, size: int, counts: SourceCounts, remedy: str) -> None:
    if size > WORKER_MEMORY_LIMIT:
        raise InputError(f"{_format_excess(task, size, counts)} Use a classic cluster, {remedy}.")


def _format_task(names: Collection[str], trains: bool) -> str:
    return f"{'Training' if trains else 'Scoring with'} {'the blend of ' * (len(names) > 1)}{', '.join(names)}"


def _format_excess(task: str, size: int, counts: SourceCounts) -> str:
    log_size = f" for {counts.items:,} items, {counts.users:,} users and {counts.events:,} events" * bool(counts.events)
    return (
        f"{task} needs an estimated {size >> 20:,} MiB{log_size}, and serverless compute limits a Python worker to "
        f"{WORKER_MEMORY_LIMIT >> 20:,} MiB."
    )
