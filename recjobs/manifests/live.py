"""Resolves what is published from the tables themselves."""

from dataclasses import dataclass

from pyspark.sql import functions as F

from recjobs.datasets.history_table import get_history_fingerprint
from recjobs.errors import InputError
from recjobs.manifests.publication import PublicationLog, PublicationManifest
from recjobs.manifests.run import RunManifest
from recjobs.manifests.run_store import RunStore
from recjobs.migrations import manifests as migrations
from recjobs.sources.versions import SourceVersions
from recjobs.storage.delta_table import Commit
from recjobs.use_cases import RECOMMENDATIONS


@dataclass(frozen=True)
class LivePublication:
    run: RunManifest
    manifest: PublicationManifest
    head: Commit
    is_complete: bool
    """Whether the derived tables are known to match. They may not after a crash, a RESTORE or log cleanup."""

    @property
    def published_at_us(self) -> int:
        return self.head.timestamp_us if self.head.metadata else round(self.manifest.created_at.timestamp() * 1e6)


def find_live(runs: RunStore) -> LivePublication | None:
    """Return the publication whose rows the `recommendations` table holds.

    The head commit names the manifest, which saves a scan. If Delta's log no longer has that commit, or the table was
    restored or cloned since, the rows' `run_id` and `generated_at` identify it.
    """
    table = runs.output[RECOMMENDATIONS.table]
    if not (head := table.get_head()):
        return None
    run_id, generated_at_us = head.metadata.get("run_id"), head.timestamp_us
    if not run_id and {"run_id", "generated_at"} <= set((rows := table.read()).columns):
        newest = F.max_by("run_id", "generated_at"), F.unix_micros(F.max("generated_at"))
        run_id, generated_at_us = rows.agg(*newest).collect()[0]
    if not (run := runs.load(run_id)):
        return None
    log = PublicationLog(run.directory)
    if manifest := log.load(head.metadata.get("publication_id", "")):
        return LivePublication(run, manifest, head, log.is_complete(manifest))
    if "edition" not in head.metadata and (manifest := log.find(generated_at_us)):
        return LivePublication(run, manifest, head, is_complete=False)
    if run.spec.format > 1:
        return None
    document, is_complete = migrations.read_publication(
        run.directory, head.metadata, generated_at_us, table.location, runs.get_table_identity
    )
    return LivePublication(run, PublicationManifest.model_validate(document), head, is_complete)


def require_live(runs: RunStore) -> LivePublication:
    if live := find_live(runs):
        return live
    raise InputError(
        f"Nothing is published in {runs.output.location}, or the directory of its run was deleted. "
        f"First: recjobs run --events TABLE --output {runs.output.location}"
    )


def find_history_versions(runs: RunStore, fingerprint: str, head: Commit | None) -> SourceVersions | None:
    """Return the source versions that `histories` reflects, from the manifest that its `head` commit names.

    None means that the table must be rebuilt: that manifest is unknown, or its run has another `fingerprint`.
    """
    run = runs.load(head.metadata.get("run_id")) if head else None
    if not head or not run or not run.data or fingerprint != get_run_fingerprint(run):
        return None
    publication_id = head.metadata.get("publication_id")
    manifest = PublicationLog(run.directory).load(publication_id) if publication_id else run.spec
    return {key: at for key, at in manifest.sources.items() if key in ("events", "users")} if manifest else None


def get_run_fingerprint(run: RunManifest) -> str:
    data = run.require_data()
    return get_history_fingerprint(
        run.settings, data.profile, data.min_positive_rating, data.id_map_output, data.has_purchases
    )
