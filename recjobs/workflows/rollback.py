"""Makes an earlier run live again: its model, and its lists as of its last publication."""

from collections.abc import Mapping
from typing import Any

from pyspark.sql import DataFrame

from recjobs.datasets.history_table import HISTORIES
from recjobs.datasets.id_maps import ID_MAPS
from recjobs.datasets.profile import evaluate_item_rules
from recjobs.errors import InputError
from recjobs.manifests.live import LivePublication, require_live
from recjobs.manifests.publication import PublicationLog, PublicationManifest
from recjobs.manifests.run import RunManifest
from recjobs.manifests.run_store import RunStore
from recjobs.publishing.audit_tables import append_run
from recjobs.publishing.inputs import build_updated_inputs, open_sources
from recjobs.publishing.publisher import Publisher
from recjobs.runtime.concurrency import retry_on_conflict
from recjobs.runtime.logs import logger
from recjobs.sources.attributes import parse_key
from recjobs.sources.change_set import ALL_USERS, MAX_CHANGED_USERS, ChangeSet
from recjobs.sources.snapshot import SourceSnapshot
from recjobs.sources.versions import invalidate_digests
from recjobs.storage.delta_table import TableVersion
from recjobs.storage.lease import hold_lease
from recjobs.storage.materialization import create_temp_path, materialize, use_temp_directory
from recjobs.storage.output_store import OutputStore
from recjobs.use_cases import RECOMMENDATIONS
from recjobs.workflows.platform_limits import check_models
from recjobs.workflows.source_checks import apply_concurrent_erasures, erase_missing_users

type RollbackTarget = tuple[RunManifest, PublicationManifest, TableVersion | None]


def roll_back(output: OutputStore, run_id: str | None, overrides: Mapping[str, Any] = {}) -> RunManifest:
    """`overrides` must equal the settings of the live or of the restored run."""
    live = require_live(runs := RunStore(output))
    # Repeating an interrupted rollback must finish it, and not go back a second time.
    is_interrupted = live.manifest.published_by == "rollback" and bool(live.head.metadata) and not live.is_complete
    if run_id == live.run.run_id or (is_interrupted and not run_id):
        live.run.require_settings(overrides)
        if not live.is_complete:
            _restore(runs, live, live.run, live.manifest, live.head.version)
        print(
            f"Run {live.run.run_id} is already live{'' if live.is_complete else '; its other tables were rewritten'}."
        )
        return live.run
    candidates = list_restorable_runs(runs, live)
    if (target := run_id or live.run.previous_run_id) not in candidates:
        remedy = f"Give --to one of {', '.join(candidates)}." if candidates else "No other run is retained."
        raise InputError(f"There is no {f'run {run_id}' if run_id else 'earlier run'} to roll back to. {remedy}")
    run, manifest, version = candidates[str(target)]
    try:
        live.run.require_settings(overrides)
    except InputError:
        run.require_settings(overrides)
    table_id = output[RECOMMENDATIONS.table].get_identity()[0]
    _restore(runs, live, run, manifest, version.version if version and version.table_id == table_id else None)
    print(f"Restored run {run.run_id}, replacing {live.run.run_id}. The next refresh brings its lists up to date.")
    return run


def list_restorable_runs(runs: RunStore, live: LivePublication) -> dict[str, RollbackTarget]:
    """Return them by run id, newest first. A run that RESTORE reverted has no restore point, and so no version."""
    targets: dict[str, RollbackTarget] = {}
    for other in runs.iterate_runs(live.run.work_dir):
        if (
            other.result
            and other.run_id != live.run.run_id
            and (manifest := PublicationLog(other.directory).load_last())
        ):
            targets[other.run_id] = other, manifest, None
    for point in live.manifest.restore_points:
        if run := runs.load(point.manifest.run_id):
            targets[run.run_id] = run, point.manifest, point.table_version
    return dict(sorted(targets.items(), reverse=True))


def _restore(
    runs: RunStore, live: LivePublication, run: RunManifest, manifest: PublicationManifest, version: int | None
) -> None:
    """Publish the lists of `version`, without erased users. Lists that the rules no longer allow are rescored."""
    output, data = runs.output, run.require_data()
    check_models(output.spark, run.settings, ["publish"], data.model_names, manifest.source_counts)
    with hold_lease(live.run.directory), hold_lease(run.directory), use_temp_directory(run.directory):
        sources = open_sources(output, run, manifest.sources).to_latest().copy_tables(create_temp_path())
        erase_missing_users(runs, run, sources)
        is_promoted = run.spec.origin or live.run.spec.origin
        rows = _read_lists(output, version, output[HISTORIES if is_promoted else ID_MAPS["user"]].read())
        changes, history_head = _find_invalid_lists(rows, sources) if rows else ALL_USERS, output[HISTORIES].get_head()
        publisher = Publisher(runs, run, build_updated_inputs(output, run, sources, changes, live.head)[0])
        # Some rows may reflect the current sources, and a source without history can return to its earlier digest.
        manifest = manifest.derive(published_by="rollback", sources=invalidate_digests(manifest.sources))
        publication = retry_on_conflict(lambda: publisher.commit(manifest, require_live(runs), rows))
        message = f"As version {publication.head.version} of recommendations."
        append_run(output, run, "restored", message, manifest.sources["events"])
        publisher.write_derived_tables(publication, history_head)
        apply_concurrent_erasures(runs, run, sources.erasures.count)


def _read_lists(output: OutputStore, version: int | None, known_users: DataFrame) -> DataFrame | None:
    try:
        if version is not None:
            rows = output[RECOMMENDATIONS.table].read(version)
            return materialize(rows.join(known_users.select("user_id"), "user_id", "left_semi"))
    except Exception:  # the version was vacuumed, or is no longer in the log
        pass
    logger.warning("The table no longer has that run's lists, so every user is rescored")
    return None


def _find_invalid_lists(lists: DataFrame, sources: SourceSnapshot) -> ChangeSet:
    """Return the users whose lists hold an item that is now ineligible or blocked, or may predate their erasure."""
    settings, listed = sources.settings, lists.select("user_id")
    users = listed.subtract(sources.erasures.exclude(listed)) if sources.erasures.count else listed.limit(0)
    if settings.rules.eligible and (item_rules := evaluate_item_rules(sources)):
        users = users.union(lists.join(item_rules.where("eligible"), "item_id", "left_anti").select("user_id"))
    if blocked := sources.tables.get("rules.blocked"):
        pairs = blocked.select(*(parse_key(blocked, kind, lists, settings) for kind in ("user", "item")))
        users = users.union(lists.join(pairs, ["user_id", "item_id"], "left_semi").select("user_id"))
    user_count = (users := materialize(users.distinct())).count()
    return ChangeSet(users, user_count) if user_count <= MAX_CHANGED_USERS else ALL_USERS
