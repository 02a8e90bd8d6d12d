"""`user_interests` and `item_vectors`: the embeddings of a model that `exports_vectors`, for an inner-product index."""

from pyspark.sql import DataFrame

from recjobs.rank.batch_scoring import compute_item_vectors, compute_user_interests
from recjobs.rank.model_bundle import ModelReference
from recjobs.storage.output_store import ITEM_ID, RUN_ID, USER_ID, TableSpec
from recjobs.use_cases.base import RefreshMode, ScoringInputs, UseCase


class _VectorTable(UseCase):
    def is_enabled(self, inputs: ScoringInputs) -> bool:
        return bool(self.list_models(inputs))

    def list_models(self, inputs: ScoringInputs) -> list[ModelReference]:
        names = inputs.list_usable_models()
        return [inputs.get_model(name) for name in names if inputs.settings.get_model_class(name).exports_vectors]


class UserInterests(_VectorTable):
    table = TableSpec(
        "user_interests",
        {
            **USER_ID,
            "interest": "The number of one of the user's interests, from 1",
            "vector": "An item's score is its vector's largest dot product with one of these",
            **RUN_ID,
        },
        keys=("user_id", "interest"),
        user_id_columns=("user_id",),
    )
    refresh_mode = RefreshMode.CHANGED_USERS

    def build_rows(self, inputs: ScoringInputs) -> DataFrame:
        return compute_user_interests(inputs.select_users(), self.list_models(inputs)[0])


class ItemVectors(_VectorTable):
    table = TableSpec(
        "item_vectors",
        {**ITEM_ID, "vector": "Pairs with the user_interests of the same run, by dot product", **RUN_ID},
        keys=("item_id",),
    )
    refresh_mode = RefreshMode.WITH_ALL_USERS

    def build_rows(self, inputs: ScoringInputs) -> DataFrame:
        return compute_item_vectors(inputs.select_items(), self.list_models(inputs)[0], inputs.item_type)
