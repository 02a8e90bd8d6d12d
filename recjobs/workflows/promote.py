"""`publish --from`: publishes another output's trained models under this output's rules."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from recjobs.data.baskets import BASKET_DIRECTORY
from recjobs.data.catalog import BOOST_VALUES, ItemRules
from recjobs.data.dataset import Dataset
from recjobs.data.segments import SEGMENT_DIRECTORY
from recjobs.datasets.history_table import HistoryBuilder, add_weights
from recjobs.datasets.profile import estimate_source_counts, evaluate_item_rules, validate_rules
from recjobs.datasets.rule_columns import add_catalog_rules, get_dataset_rules
from recjobs.datasets.splitting import assign_folds
from recjobs.datasets.text_encoder import EMBEDDING_DIRECTORY
from recjobs.errors import InputError, extract_root_cause
from recjobs.manifests.live import find_live
from recjobs.manifests.run import EvaluationManifest, RunManifest
from recjobs.manifests.run_store import RunStore
from recjobs.publishing.inputs import STAGED_HISTORIES, build_updated_inputs, open_id_maps, open_sources
from recjobs.publishing.lineage import find_latest_run, link_to_origin
from recjobs.runtime import filesystem
from recjobs.runtime.logs import logger
from recjobs.settings import apply_overrides, is_serving_key, parse_settings
from recjobs.sources.change_set import ALL_USERS
from recjobs.sources.digests import save_digests
from recjobs.sources.events import clean_events
from recjobs.sources.snapshot import SourceSnapshot
from recjobs.sources.versions import is_same_table
from recjobs.storage.materialization import materialize
from recjobs.storage.output_store import OutputStore
from recjobs.storage.parquet_files import write_parquet
from recjobs.workflows.batch import BatchJob
from recjobs.workflows.common import Flags, start_timer
from recjobs.workflows.platform_limits import check_models
from recjobs.workflows.training import evaluate_models
from recjobs.workflows.use_case_models import plan_promoted_use_cases

_COPIED_DIRECTORIES: tuple[str, ...] = ("models", "item_users", "item_neighbors", "profile_tokens")
_COPIED_DIRECTORIES += (BASKET_DIRECTORY, SEGMENT_DIRECTORY, EMBEDDING_DIRECTORY)


def promote_run(
    spark: SparkSession, origin: OutputStore, output: OutputStore, overrides: Mapping[str, Any], flags: Flags
) -> RunManifest:
    """The models are copied, so they outlive the origin's runs. The origin's id maps are shared."""
    trained = find_latest_run(RunStore(origin))
    if not trained or not trained.evaluation:
        raise InputError(
            f"No model is trained in {origin.location}. First: recjobs run --events TABLE --output {origin.location}"
        )
    if output.location == origin.location:
        raise InputError("--from and --output are the same. To change its rules, give them to recjobs run.")
    changeable = {key: value for key, value in overrides.items() if is_serving_key(key) or key == "work_dir"}
    trained.require_settings({key: value for key, value in overrides.items() if key not in changeable})
    settings = parse_settings(
        apply_overrides(trained.get_resolved_settings(), changeable) | {"output": output.location}
    )
    root = trained.spec.origin or (trained.run_id, origin.location)
    job = BatchJob.start(spark, settings, flags, ["publish"], origin=root, purge_count=trained.spec.purge_count)
    for location in () if flags.dry_run else {origin.location, root[1]}:
        link_to_origin(output, OutputStore(spark, location))
    return _PromotionJob(job.runs, job.run, flags, trained=trained).execute("prepare", "publish")


@dataclass
class _PromotionJob(BatchJob):
    trained: RunManifest = field(kw_only=True)

    def prepare(self) -> None:
        """Take the models of `trained`, with the histories, catalog and metrics of this run's sources and rules."""
        if self.run.data:
            return
        data, get_seconds = self.trained.require_data(), start_timer()
        check_models(self.output.spark, self.run.settings, ["publish"], data.model_names, data.source_counts)
        with self.record_failure():
            sources, live = self.snapshot_sources(), find_live(self.runs)
            validate_rules(sources, sources.events)
            use_cases = plan_promoted_use_cases(sources, self.trained, live.run.data if live else None)
            self.validate_sources(counts := estimate_source_counts(sources, data.get_time_range(sources)), live)
            self.store_spec(live)
            dataset = _copy_dataset(self.trained, self.run.directory, sources)
            data = data.model_copy(
                update={"dataset": dataset, "id_map_output": self._origin[1], "use_cases": use_cases}
            )
            copy = self.run.add(data=data, models=self.trained.require_models().model_copy(update={"seconds": 0}))
            inputs, newest_event_us = build_updated_inputs(self.output, copy, sources, ALL_USERS, None)
            version = None
            if self.flags.dry_run:
                write_parquet(inputs.histories, f"{self.run.directory}/{STAGED_HISTORIES}")
            else:
                version = self.create_history_writer(live).write(lambda _: inputs.histories, sources, inputs.file_count)
                save_digests(sources, self.run.directory)
            update = {"snapshot": inputs.snapshot, "newest_event_us": newest_event_us, "history_version": version}
            data = data.model_copy(update=update | {"promoted_counts": counts, "seconds": get_seconds()})
            # `data` is stored last, since it makes the run resumable.
            self.run = self.run.save(models=copy.require_models(), evaluation=self._evaluate(copy, sources), data=data)

    @property
    def _origin(self) -> tuple[str, str]:
        assert self.run.spec.origin
        return self.run.spec.origin

    def _evaluate(self, run: RunManifest, sources: SourceSnapshot) -> EvaluationManifest:
        """Repeat the origin's evaluation, on the same held-out events, under the rules of `run`."""
        origin_runs = RunStore(OutputStore(self.output.spark, self._origin[1]))
        origin, previous = origin_runs.load(self._origin[0]), origin_runs.load(run.warm_start_run_id)
        if not origin or (run.warm_start_run_id and not previous) or not (shards := self._rebuild_shards(run, origin)):
            logger.warning("Quality is not measured: the origin no longer has the run or the events to measure on")
            return EvaluationManifest(metrics=[])
        previous_directory = f"{run.directory}/previous"
        previous_dataset = _copy_dataset(previous, previous_directory, sources) if previous else None
        evaluation = evaluate_models(self.output, run, previous_dataset, shards)
        filesystem.remove_path(previous_directory)
        return evaluation

    def _rebuild_shards(self, run: RunManifest, origin: RunManifest) -> DataFrame | None:
        """A user's last event depends on the source version. The other splits hold out the same events in any."""
        data, split, events_version = run.require_data(), run.dataset.split, origin.spec.sources["events"]
        sources = open_sources(self.output, run)
        if needs_old_version := split.kind == "leave_one_out" and events_version != run.spec.sources["events"]:
            if not is_same_table(events_version, run.spec.sources["events"]):
                return None
            sources = replace(sources, versions=sources.versions | {"events": events_version})
        try:
            rows = sources.events.where(F.col("time") <= data.watermark_us)
            events = clean_events(rows, data.profile.time_range_us, data.profile.row_count)
            events = assign_folds(add_weights(events, run.settings, data.signals), split, run.settings.seed)
            item_ids = data.read_parquet(sources.spark, "items").select("item_id", "item_index")
            user_ids = open_id_maps(self.output, run).read("user")
            return materialize(HistoryBuilder(sources, user_ids, item_ids, data.has_purchases).build_shard_rows(events))
        except Exception as error:
            if not needs_old_version:
                raise
            logger.info(f"Cannot read version {events_version.version} of the events: {extract_root_cause(error)}")
            return None


def _copy_dataset(run: RunManifest, directory: str, sources: SourceSnapshot) -> Dataset:
    """Copy the models of `run` and what they read. The catalog gets the rules of `sources`."""
    for name in _COPIED_DIRECTORIES:
        filesystem.copy_directory(f"{run.directory}/{name}", f"{directory}/{name}")
    items = run.require_data().read_parquet(sources.spark, "items").drop("eligible", BOOST_VALUES, *vars(ItemRules()))
    write_parquet(add_catalog_rules(items, evaluate_item_rules(sources), sources.settings.rules), f"{directory}/items")
    return run.dataset.model_copy(update={"directory": directory, **get_dataset_rules(sources.settings)})
