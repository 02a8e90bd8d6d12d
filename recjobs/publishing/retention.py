"""Which versions of an output's tables must survive a vacuum, and when to vacuum."""

from collections import defaultdict

from recjobs.datasets.history_table import HISTORIES
from recjobs.errors import extract_root_cause
from recjobs.manifests.live import LivePublication
from recjobs.manifests.run_store import RunStore
from recjobs.publishing.tables import list_tables
from recjobs.runtime.logs import logger
from recjobs.storage.delta_table import Commit
from recjobs.storage.vacuum import RETAINED_VERSION_COUNT, PinnedVersions, vacuum_tables
from recjobs.use_cases import RECOMMENDATIONS

_DAY_US, _SEARCHED_COMMIT_COUNT = 86_400_000_000, 100


def vacuum_if_due(runs: RunStore, live: LivePublication, previous_head: Commit | None) -> None:
    """Vacuum on the first publication of a day, and every `RETAINED_VERSION_COUNT` versions of the lists."""

    def get_period(commit: Commit) -> tuple[int, int]:
        return commit.timestamp_us // _DAY_US, commit.version // RETAINED_VERSION_COUNT

    if previous_head and get_period(previous_head) != get_period(live.head):
        try:
            vacuum_tables(list_pinned_versions(runs, live))
        except Exception as error:  # the lists are published, and the next vacuum has the same files to delete
            logger.warning(f"Old table versions were not deleted: {extract_root_cause(error)}")


def list_pinned_versions(runs: RunStore, live: LivePublication | None) -> PinnedVersions:
    """Return every table, with the versions that a rollback restores, and those that a retained run reads."""
    output, all_runs, pinned = runs.output, runs.list_all_runs(), defaultdict(list)
    for point in live.manifest.restore_points if live else ():
        if runs.load(point.manifest.run_id):
            pinned[output[RECOMMENDATIONS.table].location].append(point.table_version.version)
    for source in (source for run in all_runs for source in run.spec.sources.values()):
        if source.version is not None:
            pinned[source.table].append(source.version)
    histories, unfinished = output[HISTORIES], {run.run_id: run.data for run in all_runs if not run.result}
    versions = [data.history_version for data in unfinished.values() if data]
    if None in unfinished.values() and histories.exists():  # a run is still being prepared
        commits = histories.get_history(_SEARCHED_COMMIT_COUNT)
        versions += [commit.version for commit in commits if commit.metadata.get("run_id") in unfinished]
    pinned[histories.location] += [version for version in versions if version is not None]
    return {table: pinned[table.location] for table in map(output.__getitem__, list_tables()) if table.exists()}
