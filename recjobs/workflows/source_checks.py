"""The gate's checks of the sources, and the erasure of the users who are no longer in them."""

from pyspark.sql import DataFrame

from recjobs.datasets.source_counts import SourceCounts
from recjobs.errors import SourceUnavailableError, extract_root_cause
from recjobs.manifests.live import LivePublication
from recjobs.manifests.run import RunManifest
from recjobs.manifests.run_store import RunStore
from recjobs.publishing.erasure import MissingUsers, find_missing_users, remove_users
from recjobs.publishing.inputs import open_sources, read_erasures
from recjobs.publishing.lineage import list_derived_outputs, open_derived_output
from recjobs.publishing.quality_gate import check_source_counts
from recjobs.reporting.report_store import ReportStore
from recjobs.runtime.logs import logger
from recjobs.sources.snapshot import SourceSnapshot
from recjobs.storage.output_store import OutputStore
from recjobs.use_cases.base import CheckResult
from recjobs.workflows.common import Flags

type Locations = tuple[str, ...]


def check_sources(
    runs: RunStore,
    run: RunManifest,
    sources: SourceSnapshot,
    counts: SourceCounts,
    live: LivePublication | None,
    flags: Flags,
) -> list[CheckResult]:
    """Return the checks. Deleted users are erased even if one fails, unless a mass loss of them may be the cause."""
    checks, missing = check_source_counts(live, counts, run.settings.gate), find_missing_users(runs.output, sources)
    if live and missing and all(check.passed for check in checks) and not (check := missing.check_user_count()).passed:
        checks = [check]
    if missing and not flags.dry_run:
        _erase_missing_users(runs, run, missing, flags.force or all(check.passed for check in checks))
    return checks


def require_complete_sources(
    output: OutputStore, sources: SourceSnapshot, counts: SourceCounts, live: LivePublication
) -> None:
    """Raise `SourceUnavailableError` if the gate would refuse `sources`, or more than a few users would be erased."""
    if failures := [one.text for one in check_source_counts(live, counts, sources.settings.gate) if not one.passed]:
        raise SourceUnavailableError(failures[0])
    if (missing := find_missing_users(output, sources)) and missing.deleted_count > missing.small_deletion_limit:
        raise SourceUnavailableError(f"{missing.deleted_count:,} users are missing from the sources.")


def erase_missing_users(
    runs: RunStore, run: RunManifest, sources: SourceSnapshot, accept_mass_loss: bool = False, visited: Locations = ()
) -> None:
    if missing := find_missing_users(runs.output, sources):
        _erase_missing_users(runs, run, missing, accept_mass_loss, visited)


def apply_concurrent_erasures(runs: RunStore, run: RunManifest, applied_count: int) -> None:
    """Call this after writing. `erase` records first and deletes second, so one of the two removes the users' rows."""
    if read_erasures(runs.output, run.spec).count != applied_count:
        erase_missing_users(runs, run, open_sources(runs.output, run))


def remove_from_output(runs: RunStore, users: DataFrame) -> None:
    for directory in runs.iterate_work_directories():
        ReportStore(directory).redact_users(users)
    remove_users(runs.output, users)


def _erase_missing_users(
    runs: RunStore, run: RunManifest, missing: MissingUsers, accept_mass_loss: bool, visited: Locations = ()
) -> None:
    """Derived outputs come first, so that an interrupted erasure is repeated. Each goes by its own sources."""
    if not (user_count := (users := missing.users if accept_mass_loss else missing.select_confirmed()).count()):
        return
    visited += (runs.output.location,)
    for location in list_derived_outputs(runs.output, run) - set(visited):
        try:
            if derived := open_derived_output(runs.output, run, location):
                derived_runs, derived_run = derived
                derived_sources = open_sources(derived_runs.output, derived_run)
                erase_missing_users(derived_runs, derived_run, derived_sources, accept_mass_loss, visited)
        except Exception as error:  # another team's output must not stop this one
            logger.warning(f"The deleted users stay in {location} until its next refresh: {extract_root_cause(error)}")
    remove_from_output(runs, users)
    logger.info(f"Erased {user_count:,} users who are no longer in the source from {runs.output.location}")
