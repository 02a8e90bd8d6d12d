"""`similar_items`: each item's most similar eligible items, by the model that did best on validation."""

from pyspark.sql import DataFrame

from recjobs.rank.batch_scoring import score_similar_items
from recjobs.storage.output_store import ITEM_ID, RANK, RUN_ID, TableSpec
from recjobs.use_cases.base import RefreshMode, ScoringInputs, UseCase


class SimilarItems(UseCase):
    table = TableSpec(
        "similar_items",
        {
            **ITEM_ID,
            **RANK,
            "similar_item_id": "An eligible item that is similar to it",
            "score": "Their similarity; the cosine, for an embedding model or a new item",
            **RUN_ID,
        },
        keys=("item_id", "rank"),
    )
    refresh_mode = RefreshMode.WITH_ALL_USERS

    def is_enabled(self, inputs: ScoringInputs) -> bool:
        return inputs.find_similarity_model() is not None

    def build_rows(self, inputs: ScoringInputs) -> DataFrame:
        model = inputs.find_similarity_model()
        assert model
        return score_similar_items(inputs.select_items(), model, inputs.item_type, inputs.settings.top_n)
