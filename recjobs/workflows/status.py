"""What is live and how fresh it is. Ages are measured by the driver's clock, so a stalled source is visible."""

from datetime import UTC, datetime
from typing import NamedTuple

from pydantic import BaseModel
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from recjobs.errors import InputError
from recjobs.manifests.live import require_live
from recjobs.manifests.run_store import RunStore
from recjobs.options import format_duration
from recjobs.publishing.audit_tables import RUNS
from recjobs.runtime.concurrency import run_concurrently
from recjobs.sources.versions import SourceVersion, is_same_table, pin_version
from recjobs.storage.delta_table import DeltaTable, TableVersion
from recjobs.storage.output_store import OutputStore
from recjobs.workflows.rollback import list_restorable_runs

_MAINTENANCE_OPERATIONS = ("OPTIMIZE", "VACUUM", "SET TBLPROPERTIES", "REORG")


class Status(BaseModel):
    run_id: str
    model: str | None
    trained_at: datetime
    published_at: datetime
    published_by: str
    source: str
    source_version: int | None
    """None for a source without history."""
    newest_event: datetime | None
    newest_event_age_seconds: float | None
    source_idle_seconds: float | None
    """Since data was last committed to the source; None if it has no history, or cannot be read."""
    commits_behind: int | None
    """Without history, 1 if the source has changed."""
    lag_seconds: float | None
    """The age of the oldest source commit that the lists do not reflect."""
    last_outcome: str | None
    last_message: str | None
    restorable: list[str]

    def __str__(self) -> str:
        def format_time(time: datetime) -> str:
            return f"{time:%Y-%m-%d %H:%M:%S} UTC, {format_duration((datetime.now(UTC) - time).total_seconds())} ago"

        lag = "unknown: the source cannot be read"
        if self.source_idle_seconds is not None:
            lag = f"{self.commits_behind:,} commits, for {format_duration(self.lag_seconds or 0)}"
            lag = lag if self.commits_behind else "none"
            lag += f"; the source last received data {format_duration(self.source_idle_seconds)} ago"
        elif self.commits_behind is not None:
            lag = "the source has changed" if self.commits_behind else "none"
        version = "without history" if self.source_version is None else f"version {self.source_version}"
        fields = {
            "live": f"run {self.run_id} ({self.model}), started {format_time(self.trained_at)}",
            "published": f"by {self.published_by}, {format_time(self.published_at)}",
            "source": f"{self.source}, {version}",
            "newest event": format_time(self.newest_event) if self.newest_event else "unknown: the log has no times",
            "lag": lag,
            "last outcome": ": ".join(filter(None, [self.last_outcome, self.last_message])),
            "rollback to": ", ".join(self.restorable) or "nothing",
        }
        return "\n".join(f"{label:<13} {text}" for label, text in fields.items() if text)

    __repr__ = __str__


def get_status(output: OutputStore) -> Status:
    live, runs_table = require_live(runs := RunStore(output)), output[RUNS]
    source, newest_us = live.manifest.sources["events"], live.manifest.newest_event_us
    lag, last_row = run_concurrently(
        lambda: _measure_lag(output.spark, source),
        lambda: runs_table.read().orderBy(F.desc("finished_at")).first() if runs_table.exists() else None,
    )
    return Status(
        run_id=live.run.run_id,
        model=live.run.model,
        trained_at=live.run.spec.started_at,
        published_at=datetime.fromtimestamp(live.published_at_us / 1e6, UTC),
        published_by=live.manifest.published_by,
        source=source.table,
        source_version=source.version,
        newest_event=datetime.fromtimestamp(newest_us / 1e6, UTC) if newest_us else None,
        newest_event_age_seconds=_get_age(newest_us) if newest_us else None,
        **lag._asdict(),
        last_outcome=last_row and last_row.outcome,
        last_message=last_row and last_row.message,
        restorable=list(list_restorable_runs(runs, live)),
    )


class _Lag(NamedTuple):
    commits_behind: int | None = None
    lag_seconds: float | None = None
    source_idle_seconds: float | None = None


def _measure_lag(spark: SparkSession, published: SourceVersion) -> _Lag:
    try:
        if not isinstance(latest := pin_version(spark, published.table), TableVersion):
            return _Lag(0, 0) if latest == published else _Lag(1)
        history = DeltaTable(spark, latest.table).get_history(max(0, latest.version - (published.version or 0)) + 100)
    except InputError:
        return _Lag()
    commits = [commit for commit in history if not commit.operation.startswith(_MAINTENANCE_OPERATIONS)]
    is_recreated = not is_same_table(latest, published)
    pending = [commit for commit in commits if is_recreated or commit.version > (published.version or 0)]
    lag_seconds = _get_age(pending[-1].timestamp_us) if pending else 0
    return _Lag(len(pending), lag_seconds, _get_age((commits or history[-1:])[0].timestamp_us))


def _get_age(time_us: int) -> float:
    return round(max(0, datetime.now(UTC).timestamp() - time_us / 1e6), 1)
