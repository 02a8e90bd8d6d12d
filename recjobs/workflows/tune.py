"""Searches each model's settings on the validation fold. The test fold is never read."""

from collections.abc import Mapping
from pathlib import Path
from time import monotonic
from typing import Any

import optuna
from pyspark.sql import SparkSession

from recjobs.config.loader import write_settings
from recjobs.data.dataset import Fold
from recjobs.datasets.builder import write_item_neighbors
from recjobs.errors import InputError
from recjobs.evaluation.validation import train_with_validation
from recjobs.manifests.run import RunManifest
from recjobs.options import parse_duration
from recjobs.runtime import filesystem
from recjobs.runtime.logs import logger
from recjobs.settings import load_settings
from recjobs.train.launcher import run_training
from recjobs.workflows.batch import BatchJob
from recjobs.workflows.platform_limits import check_models
from recjobs.workflows.training import create_training_spec

MIN_TRIALS = 8  # one trial may take at most the budget divided by this


def tune_models(spark: SparkSession, overrides: dict[str, Any], budget: str, config: Path) -> dict[str, Any]:
    """Write `overrides` and the settings that improve on them to `config`, and return the latter."""
    try:
        deadline = monotonic() + (budget_seconds := parse_duration(budget))
    except ValueError as error:
        raise InputError(f"The budget cannot be {budget!r}: {error}.") from None
    if config.exists() or not config.parent.is_dir():
        raise InputError(f"{config} exists, or its directory does not. Give --into a new file.")
    job = BatchJob.start_evaluation(spark, load_settings(None, overrides))
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with job.use_directory():
        job.prepare()
        names = job.run.require_data().model_names
        searches = [_ModelSearch(spark, job.run, name, overrides, budget_seconds / MIN_TRIALS) for name in names]
        if not (searches := [search for search in searches if search.space]):
            raise InputError("These models have no setting to search. Set models to others, or set fewer settings.")
        # The model with the least total time goes next, if its longest trial would end before the deadline.
        while eligible := [search for search in searches if monotonic() + max(search.durations, default=0) < deadline]:
            min(eligible, key=lambda search: sum(search.durations)).run_trial()
    best_settings = {key: value for search in searches for key, value in search.best_settings.items()}
    write_settings(config, overrides | best_settings)
    print(f"Wrote {config}. Next: recjobs run --config {config}")
    print("\n".join(f"  {search.name:<10} {search.format_progress()}" for search in searches))
    return best_settings


class _ModelSearch:
    """The first trial uses the user's settings. Those that the user set are not searched."""

    def __init__(
        self, spark: SparkSession, run: RunManifest, name: str, overrides: Mapping[str, Any], timeout: float
    ) -> None:
        self._spark, self._run, self.name = spark, run, name
        self._overrides = {"training.time_budget": f"{timeout:.3f}s", **overrides}
        space = run.settings.get_options(name).search_space
        self.space = {key: values for key, values in space.items() if f"{name}.{key}" not in overrides}
        sampler = optuna.samplers.TPESampler(seed=run.settings.seed % 2**32)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        self._scores: list[float] = []
        self.durations: list[float] = []
        self.best_settings: dict[str, Any] = {}

    def run_trial(self) -> None:
        start, trial = monotonic(), self._study.ask() if self._scores else None
        values = {f"{self.name}.{key}": _suggest_value(trial, key, self.space[key]) for key in self.space if trial}
        try:
            score = self._evaluate(values)
        except InputError:  # the model diverged, or is too large
            if not trial:
                raise
            score = -1e9
        if trial:
            self._study.tell(trial, score)
        if score > max(self._scores, default=score):
            self.best_settings = values
        self._scores.append(score)
        self.durations.append(monotonic() - start)
        logger.info(f"{self.name}: {self.format_progress()}")

    def format_progress(self) -> str:
        if not self._scores:
            return "no trial fit in the budget"
        initial, best, metric = abs(self._scores[0]), abs(max(self._scores)), "RMSE" if self._scores[0] < 0 else "NDCG"
        return f"validation {metric} {initial:.4f} as given, {best:.4f} at best of {len(self._scores)} trials"

    def _evaluate(self, values: dict[str, Any]) -> float:
        settings = load_settings(None, self._overrides | values)
        check_models(self._spark, settings, ["train"], [self.name], self._run.require_data().source_counts)
        run = self._run.add(spec=self._run.spec.model_copy(update={"settings": settings}))
        spec = create_training_spec(run, self.name, Fold.TRAIN)
        filesystem.remove_path(spec.dataset.training_directory)
        if self.name == "item_knn":
            write_item_neighbors(self._spark, spec.dataset, settings, Fold.TRAIN)
        result = run_training(self._spark, [spec], train_with_validation, quiet=True)[self.name]
        if result.validation_ndcg is None:
            raise InputError(
                "Cannot tune: no returning user interacted with an unseen item in the validation window. "
                "Set a longer evaluation.window, or use a log with more events."
            )
        if settings.get_model_class(self.name).predicts_ratings:
            return max(check.score for check in result.curve if check.score is not None)
        return result.validation_ndcg


def _suggest_value(trial: optuna.Trial, key: str, space: list | tuple) -> Any:
    if isinstance(space, list):
        return trial.suggest_categorical(key, space)
    if isinstance(space[0], int):
        return trial.suggest_int(key, *space, log=True)
    return float(f"{trial.suggest_float(key, *space, log=space[0] > 0):.3g}")
