"""`recommendations`: each user's top-N list."""

import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from recjobs.placements.segments import SegmentBackfill
from recjobs.rank.batch_scoring import score_recommendations
from recjobs.runtime.concurrency import run_concurrently
from recjobs.storage.output_store import ITEM_ID, RANK, RUN_ID, USER_ID, TableSpec
from recjobs.use_cases.base import CheckResult, GateSample, RefreshMode, ScoringInputs, UseCase, require_valid_lists

MAX_CHECKED_RANK = 100
MIN_COVERAGE_RATIO, MIN_COVERAGE_USERS = 0.2, 25


class Recommendations(UseCase):
    table = TableSpec(
        "recommendations",
        {
            **USER_ID,
            **RANK,
            **ITEM_ID,
            "score": "The model's or the ranker's score; non-increasing by rank, and comparable within one list only",
            "source": "The model that retrieved this row, or new_items, pinned or trending_backfill",
            "because_of": "A similar item that the user liked and that the rules allow, or null if there is none",
            **RUN_ID,
            "generated_at": "When the list was scored",
        },
        keys=("user_id", "rank"),
        user_id_columns=("user_id",),
    )
    refresh_mode = RefreshMode.CHANGED_USERS

    def build_rows(self, inputs: ScoringInputs) -> DataFrame:
        model = inputs.get_model(inputs.models.published_model)
        model = SegmentBackfill(**vars(model)) if inputs.settings.popular.by else model
        return score_recommendations(inputs.select_users(), model, inputs.item_type, inputs.settings.top_n)

    def check_rows(self, sample: GateSample) -> list[CheckResult]:
        new, old = run_concurrently(
            lambda: _collect_lists(self.build_rows(sample.inputs)),
            lambda: (published := sample.read_published(self.table)) and _collect_lists(published),
        )
        return check_recommendations(new, old, sample.may_lose_coverage)


def check_recommendations(new: pd.DataFrame, old: pd.DataFrame | None, may_lose_coverage: bool) -> list[CheckResult]:
    """Check the sampled users' `new` lists for defects, and compare them with the published `old` ones."""
    require_valid_lists("recommendations", new, ["user_id"], "item_id")
    checks = [CheckResult(passed=True, text=f"The lists of {new.user_id.nunique():,} sampled users are valid.")]
    if old is None or old.empty:
        return checks
    if new.empty:
        return [CheckResult(passed=False, text="None of the sampled users would have a list.")]
    length = min(new["rank"].max(), old["rank"].max())
    new, old = (a[(a["rank"] <= length) & a.user_id.isin(b.user_id)] for a, b in ((new, old), (old, new)))
    if new.empty:
        return checks
    overlap = len(new.merge(old, on=["user_id", "item_id"])) / len(new)
    checks.append(CheckResult(passed=True, text=f"{1 - overlap:.0%} of their items are not in their published lists."))
    new_size, old_size = _count_effective_items(new), _count_effective_items(old)
    has_collapsed = old_size > 1.5 * length and new_size - length < MIN_COVERAGE_RATIO * (old_size - length)
    passed = not has_collapsed or may_lose_coverage or new.user_id.nunique() < MIN_COVERAGE_USERS
    text = f"Coverage: the effective number of items is {new_size:,.0f}, and was {old_size:,.0f}."
    return [*checks, CheckResult(passed=passed, text=text)]


def _collect_lists(rows: DataFrame) -> pd.DataFrame:
    return rows.where(F.col("rank") <= MAX_CHECKED_RANK).select("user_id", "rank", "item_id").toArrow().to_pandas()


def _count_effective_items(lists: pd.DataFrame) -> float:
    """Return the inverse Simpson index of the recommended items."""
    return 1 / (lists.item_id.value_counts(normalize=True) ** 2).sum()
