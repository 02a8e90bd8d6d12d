"""Trains a run's models, blends them if there are several, and evaluates them on the test fold."""

from dataclasses import replace
from functools import partial
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from recjobs.data.dataset import Dataset, Fold
from recjobs.evaluation import holdout
from recjobs.evaluation.validation import train_with_validation
from recjobs.manifests.run import EvaluationManifest, RunManifest
from recjobs.metrics import Metric
from recjobs.models import MODELS
from recjobs.publishing.inputs import open_id_maps, open_sources
from recjobs.rank.blend import BLEND
from recjobs.rank.model_bundle import ModelReference
from recjobs.rank.ranker import Ranker
from recjobs.rank.ranker_trainer import train_ranker
from recjobs.runtime.concurrency import run_concurrently
from recjobs.runtime.logs import logger
from recjobs.storage.output_store import OutputStore
from recjobs.train.launcher import run_training
from recjobs.train.spec import ModelsManifest, TrainingResult, TrainingSpec
from recjobs.use_cases import get_trained_use_cases
from recjobs.use_cases.base import apply_source_rules, list_embedding_models
from recjobs.use_cases.trained import HoldoutInputs
from recjobs.workflows.common import start_timer
from recjobs.workflows.use_case_models import train_use_case


def create_training_spec(run: RunManifest, name: str, last_fold: Fold) -> TrainingSpec:
    settings, dataset = run.settings, run.dataset
    options, k = settings.get_options(name), settings.evaluation.k[0]
    if name in MODELS and dataset.split.kind != settings.evaluation.split:
        options = MODELS[name].adapt_to_untimed_log(options)
    return TrainingSpec(name, options, dataset, settings.training, settings.seed, k, last_fold)


def train_models(spark: SparkSession, run: RunManifest, previous: RunManifest | None) -> ModelsManifest:
    """`previous` is the run that a warm run starts from."""
    data, get_seconds = run.require_data(), start_timer()
    last_fold, is_blend = Fold.VALIDATION if run.spec.mode == "evaluate" else Fold.TEST, len(data.model_names) > 1
    names = dict.fromkeys([*data.model_names, "trending"])
    specs = [replace(create_training_spec(run, name, last_fold), is_blend_member=is_blend) for name in names]
    if previous:
        models = _fine_tune_models(spark, run, previous, specs)
        case_specs = [replace(spec, warm_start=previous.dataset) for spec in _create_use_case_specs(run, last_fold, ())]
        use_cases = run_training(spark, case_specs, _train_after_models) if case_specs else {}
        return models.model_copy(update={"use_cases": use_cases, "seconds": get_seconds()})
    results = run_training(spark, specs, train_with_validation)
    for name in (name for name in results if not results[name].usable):
        logger.warning(f"{name} has no training examples: no user has enough events")
    retrievers = tuple(name for name in data.model_names if results[name].usable) or ("trending",)
    specs = _create_use_case_specs(run, last_fold, list_embedding_models(run.settings, retrievers))
    if len(retrievers) > 1:
        specs.insert(0, replace(create_training_spec(run, BLEND, last_fold), retrievers=retrievers))
    results |= run_training(spark, specs, _train_after_models) if specs else {}
    use_cases = {name: results.pop(name) for name in data.use_cases}
    published_model = BLEND if len(retrievers) > 1 else retrievers[0]
    return ModelsManifest(published_model=published_model, results=results, use_cases=use_cases, seconds=get_seconds())


def evaluate_models(
    output: OutputStore, run: RunManifest, previous: Dataset | None, shards: DataFrame
) -> EvaluationManifest:
    """Nothing is held out from a warm run, so it evaluates the models of the `previous` run on the events since."""
    data, settings, results, get_seconds = run.require_data(), run.settings, run.require_models().results, start_timer()
    now_us = data.dataset.split.ends_us[Fold.VALIDATION]
    sources, id_maps = open_sources(output, run), open_id_maps(output, run)
    all_shards = apply_source_rules(shards, sources, id_maps, now_us)
    shards, has_values = holdout.sample_test_users(all_shards, data.profile.counts.users), bool(settings.columns.value)
    dataset, last_fold = (previous, Fold.TEST) if previous else (data.dataset, Fold.VALIDATION)
    catalog = dataset.read_catalog(last_fold)
    eligible_count = int((catalog.present_mask & catalog.eligible).sum())

    def evaluate_model(model: ModelReference) -> list[Metric]:
        get_model_seconds, list_length = start_timer(), settings.top_n if model.name == run.model else 1
        metrics = holdout.evaluate_lists(shards, model, settings.evaluation.k, eligible_count, list_length, has_values)
        if model.name != BLEND and settings.get_model_class(model.name).predicts_ratings:
            metrics += holdout.evaluate_ratings(shards, model)
        seconds = round(results[model.name].seconds + get_model_seconds(), 2)
        return [metric.model_copy(update={"seconds": seconds}) for metric in metrics]

    def evaluate_use_case(name: str) -> list[Metric]:
        embedding_models = list_embedding_models(settings, (one for one in data.model_names if results[one].usable))
        inputs = HoldoutInputs(
            sources, id_maps, data, ModelReference(name, dataset, last_fold), all_shards, embedding_models
        )
        get_case_seconds, metrics = start_timer(), get_trained_use_cases()[name].evaluate(inputs)
        seconds = round(run.require_models().use_cases[name].seconds + get_case_seconds(), 2)
        return [metric.model_copy(update={"seconds": seconds}) for metric in metrics]

    published_model = str(run.model)
    usable = [name for name in results if results[name].usable]
    names = dict.fromkeys([published_model, "trending"] if previous or run.spec.origin else usable)
    metrics = [metric for name in names for metric in evaluate_model(ModelReference(name, dataset, last_fold))]
    use_case_metrics = run_concurrently(*(partial(evaluate_use_case, name) for name in data.use_cases))
    use_cases = dict(zip(data.use_cases, use_case_metrics, strict=True))
    in_sample_ndcg = evaluate_model(ModelReference(published_model, data.dataset))[0] if previous and metrics else None
    return EvaluationManifest(
        metrics=metrics, use_cases=use_cases, in_sample_ndcg=in_sample_ndcg, seconds=get_seconds()
    )


def _create_use_case_specs(run: RunManifest, last_fold: Fold, retrievers: tuple[str, ...]) -> list[TrainingSpec]:
    spec = replace(create_training_spec(run, "trending", last_fold), retrievers=retrievers)
    return [replace(spec, name=name) for name in run.require_data().use_cases]


def _train_after_models(spec: TrainingSpec, *arguments: Any) -> TrainingResult:
    """The blend's ranker and the tables' own models read the stored models, and train concurrently."""
    return train_ranker(spec, *arguments) if spec.name == BLEND else train_use_case(spec)


def _fine_tune_models(
    spark: SparkSession, run: RunManifest, previous: RunManifest, specs: list[TrainingSpec]
) -> ModelsManifest:
    """Validation's choices are kept, and so is the ranker, whose features do not depend on the date."""
    source, inherited = previous.dataset, previous.require_models().results
    has_new_events = len({(one.spec.sources["events"], one.settings.as_of) for one in (run, previous)}) > 1
    specs = [replace(spec, warm_start=source, has_new_events=has_new_events) for spec in specs]
    results = {
        name: result.model_copy(update=inherited[name].model_dump(include={"choice", "validation_ndcg"}))
        for name, result in run_training(spark, specs, train_with_validation).items()
    }
    if previous.model == BLEND:
        Ranker.load(source, Fold.TEST).save(specs[0].dataset, Fold.TEST)
        results[BLEND] = inherited[BLEND].model_copy(update={"seconds": 0})
    return ModelsManifest(published_model=str(previous.model), results=results)
