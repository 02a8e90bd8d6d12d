"""The one commit sequence of run, refresh, rollback and promotion.

1. Write the publication's manifest.
2. Commit to `recommendations`. That commit publishes.
3. Write `histories` and the derived tables.
4. Mark the manifest complete. If that mark is missing, the next command rewrites every derived table.
"""

import time
from dataclasses import dataclass, replace
from functools import cached_property, partial

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from recjobs.datasets.history_table import HISTORIES
from recjobs.errors import RecjobsError
from recjobs.manifests.live import LivePublication, find_history_versions, get_run_fingerprint
from recjobs.manifests.publication import PublicationLog, PublicationManifest, RestorePoint
from recjobs.manifests.run import RunManifest
from recjobs.manifests.run_store import RunStore
from recjobs.publishing.inputs import build_updated_inputs
from recjobs.runtime import filesystem
from recjobs.runtime.concurrency import retry_on_conflict, run_concurrently
from recjobs.sources.change_set import ALL_USERS
from recjobs.storage.delta_table import DELETION_VECTORS, Commit, TableVersion
from recjobs.storage.materialization import materialize
from recjobs.storage.output_store import OutputStore, sort_by_user
from recjobs.use_cases import RECOMMENDATIONS, USE_CASES
from recjobs.use_cases.base import RefreshMode, ScoringInputs, UseCase


@dataclass(frozen=True)
class Publisher:
    runs: RunStore
    run: RunManifest
    inputs: ScoringInputs

    @cached_property
    def output(self) -> OutputStore:
        return OutputStore(self.runs.output.spark, self.runs.output.location, self.run.work_dir)

    def commit(
        self, manifest: PublicationManifest, live: LivePublication | None, restored_rows: DataFrame | None = None
    ) -> LivePublication:
        """Rescore the changed users and publish, or raise `ConflictError` if `live` is no longer live.

        The other users keep their `restored_rows`, or else their live rows.
        """
        if not filesystem.exists(f"{self.run.directory}/run.json"):
            raise RecjobsError(
                f"Another job deleted run {self.run.run_id}, so nothing was published. Retry the command."
            )
        table, changes, file_count = RECOMMENDATIONS.table, self.inputs.changes, self.inputs.file_count
        generated_at_us = manifest.generated_at_us
        if changes.users is None or changes.user_count:
            generated_at_us = max(generated_at_us + 1, time.time_ns() // 1000)
        manifest = manifest.derive(generated_at_us=generated_at_us, restore_points=self._list_restore_points(live))
        PublicationLog(self.run.directory).save(manifest)

        rows = self._build_rows(RECOMMENDATIONS, self.inputs, manifest)
        if restored_rows is not None and changes.users is not None:
            retained = restored_rows.join(changes.users, "user_id", "left_anti")
            rows = retained.unionByName(materialize(rows)) if changes.user_count else restored_rows
            rows, changes = sort_by_user(rows, file_count, *table.keys[1:]), ALL_USERS
        self.output.record_properties(table)
        metadata = manifest.model_dump(include={"run_id", "publication_id", "sources"}) | {"model": self.run.model}
        head = live.head if live else self.output[table].get_head()
        head = changes.commit(self.output, table, rows, head, metadata, file_count)
        return LivePublication(self.run, manifest, head, is_complete=False)

    def write_derived_tables(
        self, publication: LivePublication, history_head: Commit | None, rewrite_all: bool = True
    ) -> None:
        """Write the tables that follow the commit. Repeating this after a crash gives the same tables.

        `history_head` is the head of `histories` from before the changes were detected.
        """
        manifest, inputs = publication.manifest, self.inputs
        self._write_histories(manifest, history_head)
        derived = [use_case for use_case in USE_CASES if use_case is not RECOMMENDATIONS]
        modes = set(RefreshMode) if rewrite_all else {RefreshMode.ALWAYS}
        if inputs.changes.users is None:
            modes |= {RefreshMode.CHANGED_USERS, RefreshMode.MERGED, RefreshMode.WITH_ALL_USERS}
        else:
            inputs = replace(inputs, histories=self.output[HISTORIES].read(), changes=ALL_USERS)
        rewrites = [partial(self._rewrite, case, inputs, manifest) for case in derived if case.refresh_mode in modes]
        updated = [case for case in derived if case.refresh_mode not in modes and self.inputs.changes.user_count]
        updated = [case for case in updated if case.is_enabled(inputs)]
        rewrites += [
            partial(self._merge, case, inputs, manifest) for case in updated if case.refresh_mode is RefreshMode.MERGED
        ]
        run_concurrently(*(partial(retry_on_conflict, rewrite) for rewrite in rewrites))
        for case in updated:  # sequentially, since a MERGE statement sets its transaction id on the whole session
            if case.refresh_mode is RefreshMode.CHANGED_USERS:
                rows, head = self._build_rows(case, self.inputs, manifest), self.output[case.table].get_head()
                self.inputs.changes.commit(self.output, case.table, rows, head, {}, inputs.file_count)
        PublicationLog(self.run.directory).mark_complete(manifest)

    def apply_deletion_vectors(self) -> None:
        """Apply the `deletion_vectors` setting to the tables that a refresh updates user by user."""
        specs = [HISTORIES, *(case.table for case in USE_CASES if case.refresh_mode is RefreshMode.CHANGED_USERS)]
        for table in map(self.output.__getitem__, specs):
            if table.exists():
                table.set_properties({DELETION_VECTORS: str(self.run.settings.deletion_vectors).lower()})

    def _list_restore_points(self, live: LivePublication | None) -> list[RestorePoint]:
        if not live or live.run.run_id == self.run.run_id:
            return live.manifest.restore_points if live else []
        table = self.output[RECOMMENDATIONS.table]
        version = TableVersion(table=table.location, table_id=table.get_identity()[0], version=live.head.version)
        point = RestorePoint(manifest=live.manifest.model_copy(update={"restore_points": []}), table_version=version)
        others = [other for other in live.manifest.restore_points if other.manifest.run_id != self.run.run_id]
        return [point, *(other for other in others if self.runs.load(other.manifest.run_id))]

    def _write_histories(self, manifest: PublicationManifest, head: Commit | None) -> None:
        changes, rows = self.inputs.changes, self.inputs.histories
        if not find_history_versions(self.runs, get_run_fingerprint(self.run), head):
            if changes.users is not None:
                changes = ALL_USERS
                rows = build_updated_inputs(self.output, self.run, self.inputs.sources, changes, None)[0].histories
        elif manifest.published_by != "refresh":  # the table is usable, and the next refresh brings it up to date
            return
        metadata = manifest.model_dump(include={"run_id", "publication_id"})
        changes.commit(self.output, HISTORIES, rows, head, metadata, self.inputs.file_count)

    def _rewrite(self, use_case: UseCase, inputs: ScoringInputs, manifest: PublicationManifest) -> None:
        if use_case.is_enabled(inputs):
            self.output.write(use_case.get_table(inputs.settings), self._build_rows(use_case, inputs, manifest))
        elif (table := self.output[use_case.table]).exists():
            table.write(table.read().limit(0))

    def _merge(self, use_case: UseCase, all_users: ScoringInputs, manifest: PublicationManifest) -> None:
        spec = use_case.get_table(all_users.settings)
        rows = use_case.merge_rows(self.inputs, self.output[spec].read()) or use_case.build_rows(all_users)
        self.output.write(spec, rows.withColumn("run_id", F.lit(manifest.run_id)))

    def _build_rows(self, use_case: UseCase, inputs: ScoringInputs, manifest: PublicationManifest) -> DataFrame:
        columns = {
            "run_id": F.lit(manifest.run_id),
            "generated_at": F.timestamp_micros(F.lit(manifest.generated_at_us)),
        }
        return use_case.build_rows(inputs).withColumns(columns)
