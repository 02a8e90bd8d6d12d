"""Explains users' lists: each history, its items grouped by MIND's interests, and the recommendations."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np
from pyspark.sql import Column, DataFrame, Row
from pyspark.sql import functions as F

from recjobs.errors import InputError
from recjobs.manifests.run import RunManifest
from recjobs.publishing.inputs import open_id_maps
from recjobs.runtime.concurrency import run_concurrently
from recjobs.sources import attributes, columns
from recjobs.sources.versions import read_current
from recjobs.storage.output_store import OutputStore, TableSpec
from recjobs.use_cases.vectors import ItemVectors, UserInterests

MAX_EVENTS, MAX_INTEREST_ITEMS = 20, 8  # shown for one user
_TITLE_COLUMNS = ("title", "name", "product_name", "item_name", "description")


@dataclass(frozen=True)
class UserExplanation:
    history: Row
    """The user's row of `histories`, with times in microseconds."""
    interests: dict[int, list[Any]]
    """The history items that are closest to each interest, newest first. Empty if the run's vectors are not live."""
    recommendations: list[Row]
    titles: dict[Any, str]

    def format_lines(self) -> list[str]:
        item_ids = self.history.item_ids or []
        lines = ["History, newest first:" if item_ids else "No events."]
        lines += [f"  {self._format_event(index)}" for index in range(len(item_ids))[: -MAX_EVENTS - 1 : -1]]
        if len(item_ids) > MAX_EVENTS:
            lines.append(f"  and {len(item_ids) - MAX_EVENTS:,} more")
        if self.interests:
            lines += ["", "Interests, each with its closest history items:"]
        for number, items in self.interests.items():
            more = f", and {len(items) - MAX_INTEREST_ITEMS} more" if len(items) > MAX_INTEREST_ITEMS else ""
            lines.append(f"  {number}. {', '.join(map(self._format_item, items[:MAX_INTEREST_ITEMS]))}{more}")
        lines += ["", "List:" if self.recommendations else "No list: no eligible item is unseen."]
        for row in self.recommendations:
            reason = "" if row.because_of is None else f", because of {self._format_item(row.because_of)}"
            lines.append(f"  {row['rank']:>2}. {self._format_item(row.item_id)}: from {row.source}{reason}")
        return lines

    def _format_item(self, item_id: object) -> str:
        return f"{self.titles[item_id]} ({item_id})" if self.titles.get(item_id) else str(item_id)

    def _format_event(self, index: int) -> str:
        user = self.history
        time = user.times[index] and f"{datetime.fromtimestamp(user.times[index] / 1e6, UTC):%Y-%m-%d %H:%M}"
        rating = user.ratings and user.ratings[index] is not None and f"rated {user.ratings[index]:g}"
        parts = time, user.types and user.types[index], rating, self._format_item(user.item_ids[index])
        return "  ".join(str(part) for part in parts if part)


def explain_users(
    output: OutputStore, run: RunManifest, histories: DataFrame, lists: DataFrame
) -> list[UserExplanation]:
    """Explain each of a few `histories` rows. `lists` must include those users' recommendations."""

    def collect_run_rows(spec: TableSpec, condition: Column) -> list[Row]:
        table = output[spec]
        return table.read().where(condition & (F.col("run_id") == run.run_id)).collect() if table.exists() else []

    if not (users := histories.withColumn("times", F.transform("times", lambda time: F.unix_micros(time))).collect()):
        return []
    is_selected = F.col("user_id").isin([user.user_id for user in users])
    item_ids = list({item_id for user in users for item_id in user.item_ids or ()})
    rows, interests, vectors = run_concurrently(
        lists.where(is_selected).collect,
        lambda: collect_run_rows(UserInterests.table, is_selected),
        lambda: dict(row[:2] for row in collect_run_rows(ItemVectors.table, F.col("item_id").isin(item_ids))),
    )
    titles = _read_titles(output, run, [*item_ids, *(row.item_id for row in rows)])
    return [
        UserExplanation(
            user,
            _group_by_interest(user, [row for row in interests if row.user_id == user.user_id], vectors, run),
            sorted((row for row in rows if row.user_id == user.user_id), key=lambda row: row["rank"]),
            titles,
        )
        for user in users
    ]


def _group_by_interest(user: Row, interests: list[Row], vectors: dict, run: RunManifest) -> dict[int, list[Any]]:
    history, groups = user.item_ids or [], defaultdict(list)
    negative = {item for item, weight in zip(history, user.weights or (), strict=False) if weight <= 0}
    window = [item for item in history if item not in negative][: -run.settings.get_options("mind").window - 1 : -1]
    interest_vectors = np.array([row.vector for row in interests])
    for item in filter(vectors.__contains__, dict.fromkeys(window) if interests else ()):
        groups[interests[np.argmax(interest_vectors @ vectors[item])].interest].append(item)
    return dict(sorted(groups.items()))


def _read_titles(output: OutputStore, run: RunManifest, item_ids: list[Any]) -> dict[Any, str]:
    """Read the latest items table, if it is readable and has one of `_TITLE_COLUMNS`."""
    try:
        rows = read_current(output.spark, run.spec.sources["items"].table) if "items" in run.spec.sources else None
    except InputError:
        return {}
    name = next((name for name in _TITLE_COLUMNS if rows and columns.lookup_field(rows, name)), None)
    if not rows or not name:
        return {}
    item_id = attributes.parse_key(rows, "item", open_id_maps(output, run).read("item"), run.settings)
    titles = rows.select(item_id, columns.require_column(rows, name, "", "")[0].cast("string")).dropna()
    return {row[0]: row[1] for row in titles.where(F.col("item_id").isin(item_ids)).collect()}
