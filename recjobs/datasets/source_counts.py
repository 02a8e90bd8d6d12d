"""The sizes of the sources, which the quality gate compares between publications."""

from functools import partial

from pydantic import BaseModel
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from recjobs.datasets.rule_columns import evaluate_item_rules
from recjobs.runtime.concurrency import run_concurrently
from recjobs.sources.events import estimate_counts
from recjobs.sources.snapshot import SourceSnapshot

HEAVY_USER_FRACTION, MAX_HEAVY_USERS = 0.01, 1000


class SourceCounts(BaseModel, frozen=True, extra="forbid"):
    events: int
    users: int
    items: int
    typical: dict[str, int] = {}
    """The events and items without anonymous events and the most active users, which is where bots are."""
    table_rows: dict[str, int] = {}
    """By the setting that names the table."""
    eligible_items: dict[str, int] = {}
    """By the condition of `rules.eligible`, so that counts under different conditions are not compared."""
    evaluated_items: dict[str, int] = {}
    """Likewise, the rows of `items` for which the condition is not null."""
    erasures: int = 0
    """The rows of the `erasures` table."""
    erased_users: int = 0
    """Those of users who had a history."""


def count_sources(
    sources: SourceSnapshot, events: DataFrame, event_counts: dict[str, int] | None = None
) -> SourceCounts:
    """`events` are the valid events. Without their exact `event_counts`, those are estimated."""
    event_counts = event_counts or estimate_counts(events)
    # `rules.blocked` is not counted, since a shorter blocklist is no data loss.
    tables = {key: rows for key, rows in sources.tables.items() if key not in ("events", "rules.blocked")}
    typical, item_counts, *row_counts = run_concurrently(
        partial(_count_typical, events, event_counts["users"]),
        partial(_count_items, sources),
        *(rows.count for rows in tables.values()),
    )
    table_rows = dict(zip(tables, row_counts, strict=True))
    erased = {"erasures": sources.erasures.count, "erased_users": sources.erasures.history_count}
    return SourceCounts(**event_counts, **item_counts, **erased, typical=typical, table_rows=table_rows)


def _count_typical(events: DataFrame, user_count: int) -> dict[str, int]:
    events = events.where(F.col("user_id").isNotNull())
    heavy_count = min(1 + int(HEAVY_USER_FRACTION * user_count), MAX_HEAVY_USERS)
    heavy_users = events.groupBy("user_id").count().orderBy(F.desc("count"), "user_id").limit(heavy_count)
    return estimate_counts(events.join(F.broadcast(heavy_users), "user_id", "left_anti"), ("events", "items"))


def _count_items(sources: SourceSnapshot) -> dict[str, dict[str, int]]:
    settings, items = sources.settings, sources.tables.get("items")
    if not (condition := settings.rules.eligible) or not (
        rules := evaluate_item_rules(items, sources.events, settings)
    ):
        return {}
    evaluated_count = sources.tables["items"].where(F.expr(condition).isNotNull()).count()
    return {
        "eligible_items": {condition: rules.where("eligible").count()},
        "evaluated_items": {condition: evaluated_count},
    }
