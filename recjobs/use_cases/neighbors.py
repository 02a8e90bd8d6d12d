"""`item_neighbors` and `user_neighbors`: nearest neighbors by co-occurrence. No model reads these tables."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from recjobs.data.dataset import Fold
from recjobs.datasets.neighbor_search import find_user_neighbors
from recjobs.runtime.arrow_batches import explode_ranked
from recjobs.storage.output_store import ITEM_ID, RANK, RUN_ID, USER_ID, TableSpec
from recjobs.use_cases.base import RefreshMode, ScoringInputs, UseCase

MAX_ROWS, MIN_NEIGHBORS = 2_000_000, 10
_SCORE = {"score": "Their similarity, under the weighting of item_knn or user_knn"}


class _NeighborTable(UseCase):
    refresh_mode = RefreshMode.NEVER

    def is_enabled(self, inputs: ScoringInputs) -> bool:
        return bool(inputs.data.dataset.users_per_item)

    def explode_neighbors(self, inputs: ScoringInputs, lists: DataFrame, kind: str) -> DataFrame:
        length = max(MIN_NEIGHBORS, MAX_ROWS // max(1, getattr(inputs.data.profile.counts, f"{kind}s")))
        lists = lists.withColumns({column: F.slice(column, 1, length) for column in ("members", "scores")})
        rows = explode_ranked(inputs.join_ids(lists, kind, f"{kind}_index", f"{kind}_id"), "neighbor", f"{kind}_id")
        return inputs.join_ids(rows, kind, "neighbor", "neighbor_id")


class ItemNeighbors(_NeighborTable):
    table = TableSpec(
        "item_neighbors",
        {**ITEM_ID, **RANK, "neighbor_id": "An item that shares its users", **_SCORE, **RUN_ID},
        keys=("item_id", "rank"),
    )

    def build_rows(self, inputs: ScoringInputs) -> DataFrame:
        lists = inputs.data.read_parquet(inputs.sources.spark, f"item_neighbors/upto={Fold.TEST:d}")
        return self.explode_neighbors(inputs, lists, "item")


class UserNeighbors(_NeighborTable):
    table = TableSpec(
        "user_neighbors",
        {**USER_ID, **RANK, "neighbor_id": "A user who shares their items", **_SCORE, **RUN_ID},
        keys=("user_id", "rank"),
        user_id_columns=("user_id", "neighbor_id"),
    )

    def build_rows(self, inputs: ScoringInputs) -> DataFrame:
        lists = find_user_neighbors(inputs.histories, inputs.data.dataset, inputs.settings.get_options("user_knn"))
        return self.explode_neighbors(inputs, lists, "user")
