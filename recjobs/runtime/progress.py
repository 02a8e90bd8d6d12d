"""Shows Spark's task counts while a command runs: a progress bar on a terminal, otherwise a periodic log line."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from threading import Event, Thread

from recjobs.runtime.logs import logger

LOG_INTERVAL_SECONDS = 60  # the interval between log lines when standard error is not a terminal


@contextmanager
def show_progress() -> Iterator[None]:
    display, interval = (
        (_open_progress_bar(), 0.5) if sys.stderr.isatty() else (nullcontext(_log_tasks), LOG_INTERVAL_SECONDS)
    )
    stop_event = Event()

    def poll_tasks(report: Callable[[int, int], None]) -> None:
        while not stop_event.wait(interval):
            with suppress(Exception):  # Spark is starting or stopping, or is remote
                tracker = sys.modules["pyspark"].SparkContext._active_spark_context.statusTracker()
                stages = list(filter(None, map(tracker.getStageInfo, tracker.getActiveStageIds())))
                report(sum(stage.numCompletedTasks for stage in stages), sum(stage.numTasks for stage in stages))

    with display as report:
        Thread(target=poll_tasks, args=[report], daemon=True).start()
        try:
            yield
        finally:
            stop_event.set()


@contextmanager
def _open_progress_bar() -> Iterator[Callable[[int, int], None]]:
    from rich import console, progress

    columns = progress.SpinnerColumn(), progress.TimeElapsedColumn(), progress.BarColumn(), "{task.description}"
    terminal = console.Console(stderr=True, soft_wrap=True)
    with progress.Progress(
        *columns, console=terminal, transient=True, redirect_stdout=sys.stdout.isatty(), refresh_per_second=4
    ) as progress_bar:
        task_id = progress_bar.add_task("", total=None)
        yield lambda completed, total: progress_bar.update(
            task_id, completed=completed, total=max(total, completed + 1), description=_format_tasks(completed, total)
        )


def _log_tasks(completed: int, total: int) -> None:
    if total:
        logger.info(f"Progress: {_format_tasks(completed, total)}")


def _format_tasks(completed: int, total: int) -> str:
    return f"{completed:,} of {total:,} Spark tasks" if total else ""
