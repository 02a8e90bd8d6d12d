"""`refresh --follow`: refreshes whenever a source or the output has a new commit."""

import math
import time
from threading import Event

from recjobs.errors import ConflictError, SourceUnavailableError
from recjobs.manifests.live import require_live
from recjobs.manifests.run import RunManifest
from recjobs.manifests.run_store import RunStore
from recjobs.options import format_duration
from recjobs.runtime.logs import logger
from recjobs.sources.erasures import ERASURES
from recjobs.storage.commit_watcher import CommitWatcher
from recjobs.storage.delta_table import DeltaTable, TableVersion
from recjobs.storage.lease import is_lease_held
from recjobs.storage.output_store import OutputStore
from recjobs.use_cases import RECOMMENDATIONS
from recjobs.workflows.common import Flags
from recjobs.workflows.refresh import Refresh, RefreshResult, refresh_output

MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.2, 2
FULL_CHECK_SECONDS = 60  # finds what the watchers miss
SOURCE_TIMEOUT_SECONDS = 900  # for a source that is being recreated
UNWATCHED_IDLE_RATIO = 5  # of the wait to the duration of a full check, if some source cannot be watched


def follow_source(output: OutputStore, flags: Flags, stop: Event) -> RefreshResult:
    """Refresh until `stop` is set, with whichever model is live. `flags` apply only to the first refresh."""
    result, interval = refresh_output(output, flags), MIN_POLL_SECONDS
    logger.info(f"{result} Following the source")
    watch, next_check_time = _Watch(output, require_live(RunStore(output)).run), 0.0
    wait_deadline = math.inf
    while not stop.wait(interval):
        interval = min(1.5 * interval, MAX_POLL_SECONDS)
        if watch.poll():
            next_check_time = 0
        if (start_time := time.monotonic()) < next_check_time or is_lease_held(watch.run.directory):
            continue
        may_wait = start_time < wait_deadline
        try:
            result = (refresh := Refresh(output, Flags(), is_following=True, may_wait=may_wait)).execute()
        except ConflictError:
            continue
        except SourceUnavailableError as error:
            if not may_wait:
                raise
            if wait_deadline == math.inf:
                logger.warning(f"Waiting up to {format_duration(SOURCE_TIMEOUT_SECONDS)} for a source to load: {error}")
                wait_deadline = start_time + SOURCE_TIMEOUT_SECONDS
            next_check_time = watch.schedule_check(start_time)
            continue
        wait_deadline = math.inf
        if result.seconds:
            logger.info(result)
            interval = MIN_POLL_SECONDS
        elif refresh.run.run_id != watch.run.run_id:  # it may have other sources
            watch = _Watch(output, refresh.run)
        else:
            next_check_time = watch.schedule_check(start_time)
    return result


class _Watch:
    """The watchers of the tables that a refresh of `run` depends on."""

    def __init__(self, output: OutputStore, run: RunManifest) -> None:
        self.run, sources = run, run.spec.sources.values()
        self._has_only_delta_sources = all(isinstance(source, TableVersion) for source in sources)
        tables = [DeltaTable(output.spark, source.table) for source in sources if isinstance(source, TableVersion)]
        self._watchers = list(map(CommitWatcher, [*tables, output[RECOMMENDATIONS.table], output[ERASURES]]))

    def schedule_check(self, last_start_time: float) -> float:
        """Return the time of the next full check, after one that changed nothing and has just ended."""
        is_watched = self._has_only_delta_sources and all(watcher.is_supported for watcher in self._watchers)
        now = time.monotonic()
        return now + (FULL_CHECK_SECONDS if is_watched else UNWATCHED_IDLE_RATIO * (now - last_start_time))

    def poll(self) -> bool:
        return bool(sum(watcher.poll() for watcher in self._watchers))  # `any` would not advance them all
