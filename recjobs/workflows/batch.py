"""The batch job, as a whole or one step at a time. A step whose records exist does nothing."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from pyspark.sql import SparkSession, is_remote

from recjobs.datasets.builder import build_dataset, plan_dataset
from recjobs.datasets.history_table import HISTORIES, HistoryWriter
from recjobs.datasets.profile import profile_sources
from recjobs.datasets.source_counts import SourceCounts
from recjobs.errors import GateError, InputError, extract_root_cause, unwrap_gate_errors
from recjobs.manifests.live import LivePublication, find_history_versions, find_live
from recjobs.manifests.publication import PublicationManifest
from recjobs.manifests.run import GateResult, PublishResult, RunManifest
from recjobs.manifests.run_store import RunStore
from recjobs.publishing import audit_tables, quality_gate
from recjobs.publishing.inputs import build_prepared_inputs, open_id_maps, open_sources
from recjobs.publishing.publisher import Publisher
from recjobs.publishing.retention import vacuum_if_due
from recjobs.reporting.content import ReportContent
from recjobs.reporting.report_store import ReportStore
from recjobs.reporting.summary import format_summary
from recjobs.reporting.tracking import log_to_mlflow
from recjobs.runtime import filesystem
from recjobs.runtime.concurrency import retry_on_conflict, run_concurrently
from recjobs.runtime.logs import logger
from recjobs.runtime.preflight import check_executor_access, get_local_core_count
from recjobs.settings import Settings, diff_settings
from recjobs.sources.digests import save_digests
from recjobs.sources.snapshot import COPY_DIRECTORY, SourceSnapshot
from recjobs.sources.versions import describe_version
from recjobs.storage.lease import JOB_LEASE, hold_lease, renew_lease
from recjobs.storage.materialization import create_temp_path, use_temp_directory
from recjobs.storage.output_store import OutputStore, sort_by_user
from recjobs.use_cases import RECOMMENDATIONS
from recjobs.use_cases.base import ScoringInputs
from recjobs.workflows import training
from recjobs.workflows.common import Flags, start_run, start_timer
from recjobs.workflows.platform_limits import check_models, select_supported_models
from recjobs.workflows.source_checks import apply_concurrent_erasures, check_sources
from recjobs.workflows.use_case_models import plan_use_cases, plan_warm_use_cases
from recjobs.workflows.warm_start import plan_warm_start

ALL_STEPS, EVALUATION_STEPS = ("prepare", "train", "publish"), ("prepare", "train")


@dataclass
class BatchJob:
    runs: RunStore
    run: RunManifest
    """Replaced by a manifest with one more record after each stage."""
    flags: Flags = Flags()
    steps: tuple[str, ...] = EVALUATION_STEPS
    """Those that this command runs, which the platform must support."""
    _checked_inputs: ScoringInputs | None = None
    _report_path: str = ""

    @classmethod
    def start(
        cls,
        spark: SparkSession,
        settings: Settings,
        flags: Flags = Flags(),
        steps: Collection[str] = ALL_STEPS,
        **spec: object,
    ) -> Self:
        """Start a run, or resume the live or an interrupted run if it would give the same lists."""
        runs, run = start_run(spark, settings, steps, mode="dry run" if flags.dry_run else "publish", **spec)
        live, prepared = run_concurrently(partial(find_live, runs), runs.find_prepared)
        # A source without history can return to the live run's digest after a refresh has published another.
        live_run = (
            live.run if live and not (live.run.result and live.manifest.sources != live.run.spec.sources) else None
        )
        for other in filter(None, (live_run, None if prepared and prepared.result else prepared)):
            if other.spec.fingerprint == run.spec.fingerprint and not (flags.cold and other.warm_start_run_id):
                if not other.result:
                    logger.info(f"Resuming run {other.run_id}, which is {other.stage}")
                return cls(runs, other, flags)
        for key, (old, new) in diff_settings(live.run.settings if live else settings, settings).items():
            logger.info(f"{key} is {new!r}; in the last run it was {old!r}")
        return cls(runs, run, flags)

    @classmethod
    def start_evaluation(cls, spark: SparkSession, settings: Settings) -> Self:
        """Start a run that publishes nothing, and is never resumed."""
        return cls(*start_run(spark, settings, EVALUATION_STEPS, mode="evaluate"))

    @classmethod
    def resume(cls, spark: SparkSession, location: str, flags: Flags = Flags()) -> Self:
        """Resume the newest prepared run, with its stored settings."""
        if run := (runs := RunStore(OutputStore(spark, location))).find_prepared():
            return cls(runs, run, flags)
        raise InputError(
            f"Nothing is prepared in {location}. First: recjobs prepare --events TABLE --output {location}"
        )

    @property
    def output(self) -> OutputStore:
        return self.runs.output

    def execute(self, *steps: str) -> RunManifest:
        """Execute the named steps, and print a summary."""
        if self.run.result:
            run_id, source = self.run.run_id, self.run.spec.sources["events"]
            print(
                f"Nothing changed: run {run_id} already published {describe_version(source.version)} of {source.table}."
            )
            return self.run
        self.steps = EVALUATION_STEPS if steps == ("evaluate",) else steps
        if data := self.run.data:
            check_models(self.output.spark, self.run.settings, self.steps, data.model_names, data.source_counts)
        with self.use_directory():
            for step in steps:
                getattr(self, step)()
        print(format_summary(self.run, self.flags.dry_run, self._report_path))
        return self.run

    @contextmanager
    def use_directory(self) -> Iterator[None]:
        """Keep other jobs from deleting the run's directory, and clean up however the block ends."""
        try:
            with hold_lease(self.run.directory, JOB_LEASE), use_temp_directory(self.run.directory):
                yield
        finally:
            if self.run.spec.mode != "publish" or not filesystem.exists(f"{self.run.directory}/run.json"):
                filesystem.remove_path(self.run.directory)
            elif not self.run.result and not self.flags.dry_run:  # it may have written `histories`
                with use_temp_directory(self.run.directory):
                    apply_concurrent_erasures(self.runs, self.run, self.run.spec.erasure_count)

    def prepare(self) -> None:
        """A run that only evaluates is always cold, and has no gate."""
        if self.run.data:
            return
        get_seconds, sources, mode = start_timer(), self.snapshot_sources(), self.run.spec.mode
        live, warm_start = find_live(self.runs) if mode != "evaluate" else None, None
        with self.record_failure(), profile_sources(sources) as (events, profile):
            self.run = self.run.add(unfinished_profile=profile)
            model_names = select_supported_models(self.output.spark, self.run.settings, self.steps, profile.counts)
            spec = plan_dataset(self.run.directory, events, profile, sources.settings, model_names)
            spec = plan_use_cases(spec, sources, live.run.data if live else None)
            spec = replace(spec, live_directory=live.run.directory if live else None)
            if mode != "evaluate":
                self.validate_sources(profile.counts, live)
            self.store_spec(live)
            if live and not self.flags.cold:
                warm_spec = plan_warm_use_cases(spec, self.run.settings, live.run.require_data())
                warm_start = plan_warm_start(self.run, warm_spec, events, live.run, self.runs.find_prepared())
                spec = warm_spec if warm_start else spec
            writer = self.create_history_writer(live) if mode == "publish" else None
            data, _ = run_concurrently(
                partial(build_dataset, open_id_maps(self.output, self.run), sources, events, spec, writer, warm_start),
                lambda: save_digests(sources, self.run.directory) if writer else None,
            )
            self.run = self.run.save(data=data.model_copy(update={"seconds": get_seconds()}))

    def snapshot_sources(self) -> SourceSnapshot:
        """Copy the sources without history, and those that later steps read, by when they may have been recreated."""
        sources, is_local_mode = open_sources(self.output, self.run), get_local_core_count(self.output.spark)
        rule_keys = set(sources.list_rule_keys()) - sources.fixed_keys
        if rule_keys or sources.list_unversioned() or not is_local_mode or is_remote():
            renew_lease(self.run.directory, JOB_LEASE)  # once expired, it marks the files of a killed job
            filesystem.write_bytes(probe_path := create_temp_path(), b"probe")
            check_executor_access(self.output.spark, probe_path)
        sources = sources.copy_tables(f"{self.run.directory}/{COPY_DIRECTORY}", rule_keys)
        self.run = self.run.add(spec=self.run.spec.model_copy(update={"sources": sources.versions}))
        return sources

    def validate_sources(self, counts: SourceCounts, live: LivePublication | None) -> None:
        with hold_lease(live.run.directory if live and not self.flags.dry_run else None):
            checks = check_sources(self.runs, self.run, open_sources(self.output, self.run), counts, live, self.flags)
        self.run = self.run.add(gate=GateResult(checks=checks))
        quality_gate.raise_on_failed_checks(checks, self.flags.force)

    def store_spec(self, live: LivePublication | None) -> None:
        if self.run.spec.mode == "publish":
            self.runs.delete_expired_runs(self.run, live.run if live else None)
        renew_lease(self.run.directory, JOB_LEASE)  # other jobs see the run as soon as its spec is stored
        self.run.save(spec=self.run.spec)

    def create_history_writer(self, live: LivePublication | None) -> HistoryWriter:
        live_directory, find_versions = live.run.directory if live else None, partial(find_history_versions, self.runs)
        return HistoryWriter(self.output, self.run.run_id, live_directory, find_versions)

    def train(self) -> None:
        if self.run.evaluation:
            return
        with self.record_failure():
            previous = self.runs.load(previous_id := self.run.warm_start_run_id)
            if previous_id and not previous:
                raise InputError(f"This warm run starts from run {previous_id}, which was deleted. Rerun with --cold.")
            if not self.run.models:
                self.run = self.run.save(models=training.train_models(self.output.spark, self.run, previous))
            shards = self.run.require_data().read_parquet(self.output.spark, "shards")
            evaluation = training.evaluate_models(self.output, self.run, previous.dataset if previous else None, shards)
            self.run = self.run.save(evaluation=evaluation)
        filesystem.remove_path(self.run.dataset.training_directory)

    def evaluate(self) -> None:
        """Compare the models, and keep only the metrics and the report."""
        self.prepare()
        self.train()
        audit_tables.append_metrics(self.output, self.run)
        audit_tables.append_run(self.output, self.run, "evaluated")
        self._write_report("evaluated")

    def publish(self) -> None:
        if not self.run.evaluation:
            raise InputError(f"Run {self.run.run_id} is not trained. First: recjobs train --output {self.run.output}")
        get_seconds, live = start_timer(), find_live(self.runs)
        live_directory = live.run.directory if live and not self.flags.dry_run else None
        with self.record_failure(), hold_lease(live_directory):
            is_live = live is not None and live.run.run_id == self.run.run_id
            inputs = build_prepared_inputs(self.output, self.run)
            if not is_live:
                gate = quality_gate.check_run(self.runs, self.run, inputs, live)
                self.run, self._checked_inputs = self.run.save(gate=gate), inputs
                if not gate.passed and not self.flags.force:
                    print(format_summary(self.run, dry_run=True))
                quality_gate.raise_on_failed_checks(gate.checks, self.flags.force)
            if self.flags.dry_run:
                return self._write_report("dry run")
            with hold_lease(self.run.directory):
                publication, counts = self._publish_tables(inputs)
                apply_concurrent_erasures(self.runs, self.run, self.run.spec.erasure_count)
            result = PublishResult(counts=counts, seconds=get_seconds())
            origin = self.run.spec.origin and "The models are those of run {} in {}.".format(*self.run.spec.origin)
            forced = quality_gate.raise_on_failed_checks(self.run.gate.checks if self.run.gate else [], force=True)
            message = " ".join(filter(None, [origin, forced])) or None
            audit_tables.append_run(self.output, self.run.add(result=result), "published", message)
            self.run = self.run.save(result=result)
        self._write_report("published", message)
        self.runs.delete_expired_runs(self.run, self.run)
        vacuum_if_due(self.runs, publication, live.head if live else None)

    @contextmanager
    def record_failure(self) -> Iterator[None]:
        try:
            with unwrap_gate_errors():
                yield
        except Exception as error:
            outcome = "refused" if isinstance(error, GateError) else "failed"
            # An input error that is raised before anything is stored leaves no record.
            if outcome == "refused" or filesystem.exists(f"{self.run.directory}/run.json"):
                self._write_report(outcome, extract_root_cause(error))
                if self._report_path:
                    logger.info(f"The report is {self._report_path}")
                if not self.flags.dry_run:
                    with suppress(Exception):
                        audit_tables.append_run(self.output, self.run, outcome, extract_root_cause(error))
            raise

    def _publish_tables(self, inputs: ScoringInputs) -> tuple[LivePublication, dict[str, int]]:
        """Commit the lists unless an earlier attempt did, write the other tables, and count the lists."""
        run, history_head = self.run, self.output[HISTORIES].get_head()
        manifest = PublicationManifest(
            run_id=run.run_id,
            published_by="run",
            sources=run.spec.sources,
            source_counts=inputs.data.source_counts,
            newest_event_us=inputs.data.newest_event_us,
        )
        # Spark packs several files into a task, and each file of lists must hold one range of users.
        histories = sort_by_user(inputs.histories, inputs.file_count) if inputs.file_count > 2 else inputs.histories
        publisher = Publisher(self.runs, run, inputs)

        def commit_once() -> LivePublication:
            if (live := find_live(self.runs)) and live.run.run_id == run.run_id:
                return live
            logger.info(f"Scoring with {run.model}")
            return replace(publisher, inputs=replace(inputs, histories=histories)).commit(manifest, live)

        publication = retry_on_conflict(commit_once)
        is_pending = not publication.is_complete and publication.manifest.published_by == "run"  # not yet refreshed
        _, counts, *_ = run_concurrently(
            lambda: publisher.write_derived_tables(publication, history_head) if is_pending else None,
            partial(audit_tables.count_lists, self.output, run, inputs),
            partial(audit_tables.append_metrics, self.output, run),
            partial(audit_tables.archive_lists, self.output, run, publication.published_at_us),
        )
        if any(one and one.settings.deletion_vectors for one in (run, self.runs.load(run.previous_run_id))):
            publisher.apply_deletion_vectors()
        return publication, counts

    def _write_report(self, outcome: str, message: str | None = None) -> None:
        """A failure to write the report or to reach MLflow is logged, and does not fail the run."""
        try:
            live = None if outcome == "published" else find_live(self.runs)
            previous_run = live.run if live else self.runs.load(self.run.previous_run_id)
            content = ReportContent(run=self.run, outcome=outcome, message=message, previous_run=previous_run)
            if outcome == "published":
                content = content.with_live_lists(self.output)
            elif self._checked_inputs and outcome != "failed":
                sample = quality_gate.sample_inputs(self._checked_inputs)
                content = content.with_lists(self.output, sample.histories, RECOMMENDATIONS.build_rows(sample))
            self._report_path = ReportStore(self.run.work_dir).save(content).path
            log_to_mlflow(content)
        except Exception as error:
            problem = "Nothing was logged to MLflow" if self._report_path else "No report was written"
            logger.warning(f"{problem}: {extract_root_cause(error)}")
