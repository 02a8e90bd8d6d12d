"""The data of a report. It is stored beside the page, so that the page can be rendered again from it alone."""

from typing import Any, Self

import numpy as np
import pyarrow.compute as pc
from pydantic import BaseModel
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from recjobs.data.dataset import Fold
from recjobs.datasets.history_table import HISTORIES
from recjobs.manifests.run import RunManifest
from recjobs.publishing.quality_gate import sample_users
from recjobs.reporting.explanations import UserExplanation, explain_users
from recjobs.runtime.concurrency import run_concurrently
from recjobs.storage.materialization import materialize
from recjobs.storage.output_store import OutputStore
from recjobs.use_cases import RECOMMENDATIONS

POPULARITY_BANDS = {"top 1%": 0.01, "next 9%": 0.1, "next 40%": 0.5, "the other half": 1.0}
SAMPLE_COUNT, MAX_ROWS, TYPICAL_EVENT_COUNT = 4, 10, 12


class RecommendedItem(BaseModel):
    item: str
    source: str
    because_of: str | None


class SampleUser(BaseModel):
    user_hash: int
    """Lets erasure find the user. It is not on the page."""
    groups: dict[str, list[str]]
    recommendations: list[RecommendedItem]


class ReportContent(BaseModel, frozen=True):
    run: RunManifest
    outcome: str
    message: str | None = None
    previous_run: RunManifest | None = None
    popularity_bias: dict[str, tuple[float, float]] = {}
    """For each of the `POPULARITY_BANDS`, its share of the interactions and of the first rows of the lists."""
    samples: list[SampleUser] = []

    def with_lists(self, output: OutputStore, histories: DataFrame, lists: DataFrame) -> Self:
        """Add the sections that describe the lists, from the rows of a sample of users."""
        lists = materialize(lists.where(F.col("rank") <= MAX_ROWS))
        users = histories.join(lists, "user_id", "left_semi").withColumn("user_hash", hash_user_id())
        distance = F.abs(F.size(F.coalesce("item_ids", F.array())) - TYPICAL_EVENT_COUNT)
        explanations, bias = run_concurrently(
            lambda: explain_users(output, self.run, users.orderBy(distance, "user_hash").limit(SAMPLE_COUNT), lists),
            lambda: _measure_popularity_bias(self.run, lists),
        )
        return self.model_copy(update={"popularity_bias": bias, "samples": list(map(_to_sample, explanations))})

    def with_live_lists(self, output: OutputStore) -> Self:
        tables = (output[spec].read() for spec in (HISTORIES, RECOMMENDATIONS.table))
        return self.with_lists(output, *(sample_users(rows, self.run.counts["users"]) for rows in tables))


def hash_user_id() -> Column:
    return F.xxhash64("user_id")


def _measure_popularity_bias(run: RunManifest, lists: DataFrame) -> dict[str, tuple[float, float]]:
    catalog, item_ids = run.dataset.read_catalog(Fold.TEST), lists.select("item_id").toArrow()[0]
    indices = pc.index_in(item_ids.cast(catalog.ids.type), catalog.ids).drop_null().to_numpy()
    order, list_counts = np.argsort(-catalog.counts, kind="stable"), np.bincount(indices, minlength=len(catalog))
    bounds = [int(np.ceil(share * catalog.known_mask.sum())) for share in POPULARITY_BANDS.values()][:-1]
    return {
        band: (catalog.counts[items].sum() / catalog.counts.sum(), list_counts[items].sum() / len(indices))
        for band, items in zip(POPULARITY_BANDS, np.split(order, bounds), strict=True)
        if len(indices)
    }


def _to_sample(user: UserExplanation) -> SampleUser:
    def get_title(item_id: Any) -> Any:
        return None if item_id is None else user.titles.get(item_id) or str(item_id)

    groups = {f"Interest {number}": items for number, items in user.interests.items()}
    grouped = {item for items in groups.values() for item in items}
    others = [item for item in dict.fromkeys(reversed(user.history.item_ids or [])) if item not in grouped]
    groups |= {"Other items" if groups else "History": others}
    return SampleUser(
        user_hash=user.history.user_hash,
        groups={label: list(map(get_title, items[:MAX_ROWS])) for label, items in groups.items() if items},
        recommendations=[
            RecommendedItem(item=get_title(row.item_id), source=row.source, because_of=get_title(row.because_of))
            for row in user.recommendations
        ],
    )
