"""The `runs`, `metrics` and `archive` tables. Appending a run's rows again after a crash adds nothing."""

import json
from datetime import UTC, datetime
from functools import reduce
from operator import and_, or_

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema

from recjobs.data.content import SKETCH_COLUMN, TEXT_COLUMN
from recjobs.data.dataset import Fold
from recjobs.manifests.run import RunManifest
from recjobs.options import parse_duration
from recjobs.rank.blend import BACKFILL
from recjobs.retrieve.candidates import NEW_ITEMS
from recjobs.runtime.arrow_batches import get_task_count
from recjobs.runtime.concurrency import retry_on_conflict
from recjobs.sources.versions import SourceVersion
from recjobs.storage.output_store import ITEM_ID, RANK, RUN_ID, USER_ID, OutputStore, TableSpec, sort_by_user
from recjobs.use_cases import RECOMMENDATIONS
from recjobs.use_cases.base import ScoringInputs

RUNS = TableSpec(
    "runs",
    {
        "run_id": "Identifies the run in every other table",
        "outcome": "published, evaluated, refused, failed, refresh refused or restored",
        "message": "Why it failed or was refused, what --force overrode, or where its model came from",
        "model": "The model whose lists the run publishes, or blend",
        "source": "The event table",
        "source_version": "The Delta version of it that was read; null if it has no history",
        "started_at": "When the run started",
        "finished_at": "When it ended",
        "settings": "Every setting, as JSON",
        "counts": "Rows read and rejected by cause, events, users, items and lists",
        "seconds": "The duration of each stage",
    },
    compact_appends=True,
)
METRICS = TableSpec(
    "metrics",
    {
        **RUN_ID,
        "model": "The model that was measured; or a table such as buy_again, and that name with _baseline",
        "split": "How the test events were held out; previous_publication for a warm run, which measures that",
        "metric": "The metric's name",
        "k": "The list length at which it was measured; null for a rating error",
        "value": "Its mean over the test users; for coverage, the share of eligible items recommended to them",
        "standard_error": "Of the mean",
        "low": "The lower bound of the 95% confidence interval",
        "high": "Its upper bound",
        "users": "The number of test users",
        "seconds": "The time to train and evaluate the model",
    },
    compact_appends=True,
)
ARCHIVE = TableSpec(
    "archive",
    {
        **USER_ID,
        **RANK,
        **ITEM_ID,
        "source": "The model that retrieved this row",
        **RUN_ID,
        "published_at": "When the run's lists became visible",
    },
    user_id_columns=("user_id",),
)


def append_run(
    output: OutputStore, run: RunManifest, outcome: str, message: str | None = None, source: SourceVersion | None = None
) -> None:
    """`source` is the version of the events that was read, if not the run's own."""
    timestamp, source = pa.timestamp("us", "UTC"), source or run.spec.sources["events"]
    row = {
        "run_id": (run.run_id, pa.string()),
        "outcome": (outcome, pa.string()),
        "message": (message, pa.string()),
        "model": (run.model, pa.string()),
        "source": (source.table, pa.string()),
        "source_version": (source.version, pa.int64()),
        "started_at": (run.spec.started_at, timestamp),
        "finished_at": (datetime.now(UTC), timestamp),
        "settings": (json.dumps(run.settings.model_dump(mode="json")), pa.string()),
        "counts": (list(run.counts.items()), pa.map_(pa.string(), pa.int64())),
        "seconds": (list(run.seconds.items()), pa.map_(pa.string(), pa.float64())),
    }
    rows = pa.table({name: pa.array([value], data_type) for name, (value, data_type) in row.items()})
    keys = [F.col(name).eqNullSafe(F.lit(row[name][0])) for name in ("run_id", "outcome", "source_version", "message")]
    append_once(output, RUNS, rows, reduce(and_, keys))


def append_metrics(output: OutputStore, run: RunManifest) -> None:
    schema = dict.fromkeys(("run_id", "model", "split", "metric"), pa.string()) | {"k": pa.int32(), "users": pa.int64()}
    schema |= dict.fromkeys(("value", "standard_error", "low", "high", "seconds"), pa.float64())
    split = "previous_publication" if run.warm_start_run_id else run.dataset.split.kind
    rows = [{"run_id": run.run_id, "split": split, **metric.model_dump()} for metric in run.list_all_metrics()]
    append_once(output, METRICS, pa.Table.from_pylist(rows, pa.schema(schema)), F.col("run_id") == run.run_id)


def archive_lists(output: OutputStore, run: RunManifest, published_at_us: int) -> None:
    """Append the live lists to `archive`, and delete the rows that are older than the `archive` setting."""
    if not run.settings.archive:
        return
    is_own, retention_us = F.col("run_id") == run.run_id, round(1e6 * parse_duration(run.settings.archive))
    rows = output[RECOMMENDATIONS.table].read().where(is_own)
    rows = rows.withColumn("published_at", F.timestamp_micros(F.lit(published_at_us)))
    append_once(output, ARCHIVE, sort_by_user(rows, get_task_count(run.counts["users"]), "rank"), is_own)
    retry_on_conflict(lambda: output[ARCHIVE].delete_before("published_at", published_at_us - retention_us))


def count_lists(output: OutputStore, run: RunManifest, inputs: ScoringInputs) -> dict[str, int]:
    """Return the entries of `runs.counts` that describe the published lists."""
    rows, rank = output[RECOMMENDATIONS.table].read().where(F.col("run_id") == run.run_id), F.col("rank")
    conditions = [F.lit(True), F.col("source") == BACKFILL, rank == 1, rank == run.settings.top_n]
    conditions.append(F.col("source") == NEW_ITEMS)
    total, backfilled, lists, full, new_rows = rows.agg(*map(F.count_if, conditions)).collect()[0]
    short = inputs.select_users().count() - full
    counts = {"lists": lists, "short lists": short, "recommendations": total, "back-filled": backfilled}
    new_count = _count_new_items(inputs) if run.settings.items else 0
    return counts | ({"new items": new_count, "new item rows": new_rows} if new_count else {})


def append_once(output: OutputStore, spec: TableSpec, rows: pa.Table | DataFrame, is_duplicate: Column) -> None:
    if not output[spec].exists() or output[spec].read().where(is_duplicate).isEmpty():
        if isinstance(rows, pa.Table):  # Spark Connect infers no schema from an empty table
            rows = output.spark.createDataFrame(rows, from_arrow_schema(rows.schema)).coalesce(1)
        retry_on_conflict(lambda: output.write(spec, rows, append=True))


def _count_new_items(inputs: ScoringInputs) -> int:
    """Count the eligible items that have content and no events."""
    items = inputs.data.read_parquet(inputs.sources.spark, inputs.snapshot.path if inputs.snapshot else "items")
    has_content = [F.col(name).isNotNull() for name in (TEXT_COLUMN, SKETCH_COLUMN) if name in items.columns]
    is_new = reduce(or_, has_content, F.array_size("tokens") > 0) & (F.col(f"count_{Fold.TEST:d}") == 0)
    return items.where(is_new & F.col("eligible")).count()
