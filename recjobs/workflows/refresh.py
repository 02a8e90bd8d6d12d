"""Rescores the users whose data changed since the live publication, with the live model."""

from dataclasses import dataclass, replace

from pyspark.sql import DataFrame

from recjobs.datasets.history_table import HISTORIES
from recjobs.datasets.incremental import find_changed_histories
from recjobs.datasets.profile import estimate_source_counts
from recjobs.errors import ConflictError, GateError, unwrap_gate_errors
from recjobs.manifests.live import LivePublication, find_history_versions, get_run_fingerprint, require_live
from recjobs.manifests.run_store import RunStore
from recjobs.publishing import quality_gate
from recjobs.publishing.audit_tables import append_run
from recjobs.publishing.inputs import (
    build_updated_inputs,
    delete_expired_snapshots,
    open_id_maps,
    open_sources,
    read_erasures,
)
from recjobs.publishing.lineage import link_to_origin
from recjobs.publishing.publisher import Publisher
from recjobs.publishing.retention import vacuum_if_due
from recjobs.reporting.summary import format_checks
from recjobs.runtime.concurrency import retry_on_conflict
from recjobs.runtime.logs import logger
from recjobs.sources.change_set import ChangeSet, detect_changes
from recjobs.sources.digests import delete_other_digests, save_digests
from recjobs.sources.versions import is_same_table, pin_version
from recjobs.storage.delta_table import Commit, TableVersion
from recjobs.storage.lease import is_lease_held
from recjobs.storage.materialization import create_temp_path, use_temp_directory
from recjobs.storage.output_store import OutputStore
from recjobs.use_cases import RECOMMENDATIONS
from recjobs.workflows.common import Flags, start_timer
from recjobs.workflows.platform_limits import check_models
from recjobs.workflows.source_checks import apply_concurrent_erasures, check_sources, require_complete_sources

MAX_UNCOUNTED_ROWS_PER_USER = 0.05  # each may add a user, so this bounds how far the gate's counts lag


@dataclass(frozen=True)
class RefreshResult:
    run_id: str
    source_version: int | None
    """None for a source without history."""
    users: int | None = 0
    """The number of rescored users, or None for all."""
    seconds: float = 0
    """Until the lists were visible; 0 if there was nothing to do."""
    has_pending_changes: bool = False
    """Whether a dry run found something to do."""

    def __str__(self) -> str:
        if self.has_pending_changes:
            return f"The lists of run {self.run_id} are unchanged. Refresh without --dry-run to update them."
        if not self.seconds:
            state = "up to date" if self.source_version is None else f"at source version {self.source_version}"
            return f"Nothing changed: the lists of run {self.run_id} are {state}."
        users = "every user" if self.users is None else f"{self.users:,} users"
        version = "" if self.source_version is None else f" to version {self.source_version}"
        return f"Refreshed {users}{version} in {self.seconds:.1f} s, with run {self.run_id}."


def refresh_output(output: OutputStore, flags: Flags) -> RefreshResult:
    return retry_on_conflict(lambda: Refresh(output, flags, is_following=False).execute())


class Refresh:
    """One attempt, on top of the publication that is live when it is created."""

    def __init__(self, output: OutputStore, flags: Flags, is_following: bool, may_wait: bool = False) -> None:
        """With `may_wait`, a replaced source that has shrunk raises `SourceUnavailableError`, as it may be loading."""
        self._may_wait = may_wait
        self._output, self._flags, self._is_following = output, flags, is_following
        self._runs, self._get_seconds = RunStore(output), start_timer()
        self._live: LivePublication = require_live(self._runs)
        self.run = self._live.run
        model_names, counts = self.run.require_data().model_names, self._live.manifest.source_counts
        check_models(output.spark, self.run.settings, ["publish"], model_names, counts)
        self._sources = open_sources(output, self.run, self._live.manifest.sources).to_latest()

    def execute(self) -> RefreshResult:
        origin, manifest = self.run.spec.origin, self._live.manifest
        if origin and not (self._flags.dry_run or self._is_following):  # in case this output has moved
            link_to_origin(self._output, OutputStore(self._output.spark, origin[1]))
        if self._live.is_complete and self._sources.versions == manifest.sources and not self._has_new_erasures():
            return RefreshResult(self.run.run_id, self._sources.versions["events"].version)
        try:
            with unwrap_gate_errors(), use_temp_directory(self.run.directory):
                self._check_lease()
                self._sources = self._sources.copy_tables(create_temp_path())
                return self._publish()
        except GateError as error:
            if not self._flags.dry_run:
                append_run(self._output, self.run, "refresh refused", str(error), self._sources.versions["events"])
            raise
        except Exception as error:
            # A publication or a purge may have deleted the files that this attempt was reading.
            has_erased = read_erasures(self._output, self.run.spec).count != self._sources.erasures.count
            if has_erased or self._output[RECOMMENDATIONS.table].get_head() != self._live.head:
                raise ConflictError(f"A concurrent job wrote to {self._output.location}. Retry the command.") from error
            if table := self._find_recreated_table():
                raise ConflictError(f"{table} was recreated during the refresh. Retry the command.") from error
            raise

    def _find_recreated_table(self) -> str | None:
        pinned = (version for version in self._sources.versions.values() if isinstance(version, TableVersion))
        return next(
            (one.table for one in pinned if not is_same_table(one, pin_version(self._output.spark, one.table))), None
        )

    def _has_replaced_source(self) -> bool:
        pairs = ((version, self._live.manifest.sources[key]) for key, version in self._sources.versions.items())
        return any(new != old and not is_same_table(new, old) for new, old in pairs)

    def _publish(self) -> RefreshResult:
        output, run, live, sources = self._output, self.run, self._live, self._sources
        changes = self._detect_changes(history_head := output[HISTORIES].get_head())
        counts, uncounted_row_count = live.manifest.source_counts, live.manifest.uncounted_row_count + changes.row_count
        may_have_lost_users = (
            changes.has_removals or self._has_new_erasures() or (counts.erasures and not live.is_complete)
        )
        if may_have_lost_users or uncounted_row_count > MAX_UNCOUNTED_ROWS_PER_USER * counts.users:
            counts, uncounted_row_count = estimate_source_counts(sources, run.require_data().get_time_range(sources)), 0
        if may_have_lost_users:
            if self._may_wait and self._has_replaced_source():
                require_complete_sources(output, sources, counts, live)
            checks = check_sources(self._runs, run, sources, counts, live, self._flags)
            if forced := quality_gate.raise_on_failed_checks(checks, self._flags.force):
                logger.warning(forced)
        if self._flags.dry_run:
            return self._check_tables(changes)

        inputs, newest_event_us = build_updated_inputs(output, run, sources, changes, live.head)
        save_digests(sources, run.directory)
        self._check_lease()
        manifest = live.manifest.derive(
            published_by="refresh",
            sources=sources.versions,
            source_counts=counts,
            uncounted_row_count=uncounted_row_count,
            newest_event_us=newest_event_us,
        )
        publisher = Publisher(self._runs, run, inputs)
        self._live = publisher.commit(manifest, live)
        user_count = None if changes.users is None else changes.user_count
        result = RefreshResult(run.run_id, sources.versions["events"].version, user_count, self._get_seconds())
        publisher.write_derived_tables(self._live, history_head, rewrite_all=not live.is_complete)
        apply_concurrent_erasures(self._runs, run, sources.erasures.count)
        if run.settings.deletion_vectors and not live.is_complete:  # RESTORE also reverts table properties
            publisher.apply_deletion_vectors()
        delete_expired_snapshots(output, run, live.head)
        delete_other_digests(run.directory, [run.spec.sources, sources.versions])
        vacuum_if_due(self._runs, self._live, live.head)
        return result

    def _detect_changes(self, history_head: Commit | None) -> ChangeSet:
        """Compare with `histories` only if it matches the lists, which a run, a rollback or a crash can change."""
        output, run, published = self._output, self.run, self._live.manifest.sources
        stored = find_history_versions(self._runs, get_run_fingerprint(run), history_head)
        is_rollback = self._live.manifest.published_by == "rollback"
        is_comparable = stored and stored["events"] == published["events"] and not is_rollback

        def compare_histories() -> DataFrame:
            table = output[HISTORIES]
            rows = table.read_snapshot()
            if table.get_head() != history_head:
                raise ConflictError(f"A concurrent job wrote to {table.location}. Retry the command.")
            return find_changed_histories(open_id_maps(output, run), self._sources, run.require_data(), rows)

        compare = compare_histories if is_comparable else None
        return detect_changes(filter(None, [published, stored]), self._sources, run.directory, compare)

    def _check_tables(self, changes: ChangeSet) -> RefreshResult:
        output, run = self._output, self.run
        id_maps = replace(open_id_maps(output, run), staging_directory=create_temp_path())
        inputs, _ = build_updated_inputs(output, run, self._sources, changes, self._live.head, id_maps)
        checks = format_checks(quality_gate.check_tables(output, inputs, run, run))
        print(f"The quality gate passed. Nothing was published.\n{' ' * 13}{checks}")
        return RefreshResult(run.run_id, self._live.manifest.sources["events"].version, has_pending_changes=True)

    def _has_new_erasures(self) -> bool:
        return self._sources.erasures.count != self._live.manifest.source_counts.erasures

    def _check_lease(self) -> None:
        if self._is_following and is_lease_held(self.run.directory):
            raise ConflictError(f"A run is writing to {self._output.location}.")
