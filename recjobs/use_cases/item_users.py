"""`item_users`: the sample of each item's users from which neighbors are computed."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from recjobs.storage.output_store import ITEM_ID, RUN_ID, TableSpec
from recjobs.use_cases.base import RefreshMode, ScoringInputs, UseCase


class ItemUsers(UseCase):
    table = TableSpec(
        "item_users",
        {**ITEM_ID, "user_id": "A user who interacted with it; a popular item has only a sample of them", **RUN_ID},
        keys=("item_id", "user_id"),
        user_id_columns=("user_id",),
    )
    refresh_mode = RefreshMode.NEVER

    def is_enabled(self, inputs: ScoringInputs) -> bool:
        return bool(inputs.data.dataset.users_per_item)

    def build_rows(self, inputs: ScoringInputs) -> DataFrame:
        samples = inputs.data.read_parquet(inputs.sources.spark, "item_users")
        items = inputs.join_ids(samples, "item", "item_index", "item_id")
        user_index = F.explode(F.slice("users", 1, inputs.data.dataset.users_per_item or 0)).alias("user_index")
        return inputs.join_ids(items.select("item_id", user_index), "user", "user_index", "user_id")
