"""`popular_items`: the list for an anonymous user."""

from pyspark.sql import DataFrame

from recjobs.rank.batch_scoring import score_popular_items
from recjobs.storage.output_store import ITEM_ID, RANK, RUN_ID, TableSpec
from recjobs.use_cases.base import RefreshMode, ScoringInputs, UseCase

MIN_LENGTH = 100  # so that a site can filter the list itself


class PopularItems(UseCase):
    table = TableSpec(
        "popular_items",
        {**RANK, **ITEM_ID, "score": "The number of visitors who interacted with the item, decayed by age", **RUN_ID},
        keys=("rank",),
    )
    refresh_mode = RefreshMode.ALWAYS

    def build_rows(self, inputs: ScoringInputs) -> DataFrame:
        length = max(inputs.settings.top_n, MIN_LENGTH)
        return score_popular_items(inputs.sources.spark, inputs.get_model("trending"), inputs.item_type, length)
