"""A new output table is one class and one registry entry."""

import pytest
from pyspark.sql import functions as F

import recjobs
from recjobs.storage.output_store import RUN_ID, USER_ID, TableSpec
from recjobs.use_cases import USE_CASES
from recjobs.use_cases.base import CheckResult, RefreshMode, UseCase


class SeenCounts(UseCase):
    table = TableSpec(
        "seen_counts",
        {**USER_ID, "item_count": "The number of items that the user has seen", **RUN_ID},
        keys=("user_id",),
        user_id_columns=("user_id",),
    )
    refresh_mode = RefreshMode.CHANGED_USERS
    max_item_count = 100

    def build_rows(self, inputs):
        return inputs.histories.select("user_id", F.size("seen_indices").alias("item_count"))

    def check_rows(self, sample):
        largest = self.build_rows(sample.inputs).agg(F.max("item_count")).first()[0]
        return [CheckResult(passed=largest <= self.max_item_count, text=f"A user has seen {largest} items.")]


@pytest.fixture
def use_case():
    USE_CASES.append(use_case := SeenCounts())
    yield use_case
    USE_CASES.remove(use_case)


@pytest.fixture
def promoted(pipeline, use_case):
    recjobs.publish(pipeline.spark, pipeline.directory / "promoted", pipeline.output)
    return pipeline.directory / "promoted"


def test_a_registered_table_is_published_refreshed_and_erased(pipeline, promoted):
    pipeline.append_events([400, 400], [1, 2], 100)
    pipeline.execute_sql("DELETE FROM EVENTS WHERE user_id = 3")
    recjobs.refresh(pipeline.spark, promoted)
    rows = pipeline.read_table("../promoted/seen_counts")
    assert dict(zip(rows.user_id, rows.item_count, strict=True)) == dict.fromkeys(set(range(400)) - {3}, 12) | {400: 2}


def test_a_registered_check_can_refuse_a_publication(pipeline, use_case):
    use_case.max_item_count = 5
    with pytest.raises(recjobs.GateError, match="A user has seen 12 items"):
        recjobs.publish(pipeline.spark, pipeline.directory / "promoted", pipeline.output)
