"""Scoring on executors. A worker holds only per-item state; a user's state arrives in the user's row.

`users` are rows of `histories`, whose order is preserved. `items` are item indices from `create_index_range`.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from recjobs.data.catalog import Catalog
from recjobs.data.histories import HISTORY_COLUMNS, RULE_COLUMNS, Histories
from recjobs.kernels.ragged import Ragged
from recjobs.models import MODELS
from recjobs.rank.blend import BLEND, SOURCES
from recjobs.rank.lists import RecommendationBatch
from recjobs.rank.model_bundle import ModelReference
from recjobs.retrieve.retrievers import EmbeddingRetriever, ModelRetriever, PairScoringRetriever
from recjobs.runtime import arrow_batches
from recjobs.runtime.arrow_batches import explode_ranked, get_scored_types, map_batches, to_list_array, to_scored_lists

_VECTOR_TYPE = T.ArrayType(T.FloatType())


def score_recommendations(users: DataFrame, model: ModelReference, item_type: T.DataType, n: int) -> DataFrame:
    is_blend = model.name == BLEND
    has_reasons, reads_times = (
        is_blend or MODELS[model.name].has_item_similarity,
        is_blend or MODELS[model.name].reads_times,
    )

    def score_batch(rows: pa.RecordBatch) -> Iterator[pa.Array]:
        batch = model.recommend(Histories.from_arrow(rows), n, has_reasons)
        return _iterate_list_columns(rows["user_id"], batch, model.get_pipeline().catalog.ids)

    list_types = {"sources": T.ArrayType(T.ByteType())} | ({"reasons": T.ArrayType(item_type)} if has_reasons else {})
    types = {"user_id": users.schema["user_id"].dataType, **get_scored_types(item_type), **list_types}
    inputs = users.select(
        *dict.fromkeys(["user_id", *HISTORY_COLUMNS, *["times"] * reads_times, *get_rule_columns(users)])
    )
    rows = explode_ranked(map_batches(inputs, score_batch, n, **types), "item_id", "user_id", *list_types)
    source = F.get(F.lit(SOURCES), F.get("sources", F.col("rank") - 1).cast("int"))
    reason = F.get("reasons", F.col("rank") - 1) if has_reasons else F.lit(None).cast(item_type)
    return rows.select("user_id", "rank", "item_id", "score", source.alias("source"), reason.alias("because_of"))


def score_popular_items(spark: SparkSession, trending: ModelReference, item_type: T.DataType, n: int) -> DataFrame:
    """Return the list of a user with no history."""

    def score_batch(_: pa.RecordBatch) -> list[pa.Array]:
        batch = trending.recommend(Histories.for_anonymous_user(), n)
        return to_scored_lists(batch.items, batch.scores, trending.get_pipeline().catalog.ids)

    single_row = arrow_batches.create_index_range(spark, 1)
    return explode_ranked(map_batches(single_row, score_batch, n, **get_scored_types(item_type)), "item_id")


def score_similar_items(items: DataFrame, model: ModelReference, item_type: T.DataType, n: int) -> DataFrame:
    def score_batch(rows: pa.RecordBatch) -> list[pa.Array]:
        pipeline = model.get_pipeline()
        retriever = pipeline.get_retriever(ModelRetriever)  # type: ignore[type-abstract]
        known, new = _split_items(pipeline.catalog, rows)
        parts = [retriever.find_similar_items(known, n)] if len(known) or not len(new) else []
        parts += [pipeline.content.find_similar_items(new, n)] if len(new) else []
        (similar_items, scores), item_ids = map(np.vstack, zip(*parts, strict=True)), pipeline.catalog.ids
        return [item_ids.take(np.append(known, new)), *to_scored_lists(similar_items, scores, item_ids)]

    lists = map_batches(items, score_batch, n, item_id=item_type, **get_scored_types(item_type))
    return explode_ranked(lists, "similar_item_id", "item_id")


def compute_item_vectors(items: DataFrame, model: ModelReference, item_type: T.DataType) -> DataFrame:
    def embed_batch(rows: pa.RecordBatch) -> list[pa.Array]:
        catalog, retriever = model.get_pipeline().catalog, model.get_pipeline().get_retriever(EmbeddingRetriever)
        known, new = _split_items(catalog, rows)
        predicted = [retriever.predict_vectors(catalog.content, new)] if len(new) else []
        vectors = np.vstack([retriever.item_vectors[known], *predicted])
        return [catalog.ids.take(np.append(known, new)), _to_vector_array(vectors)]

    return map_batches(items, embed_batch, item_id=item_type, vector=_VECTOR_TYPE)


def compute_user_interests(users: DataFrame, model: ModelReference) -> DataFrame:
    def embed_batch(rows: pa.RecordBatch) -> list[pa.Array]:
        retriever = model.get_pipeline().get_retriever(EmbeddingRetriever)
        vectors = retriever.compute_user_vectors(Histories.from_arrow(rows))
        interests = pa.array(vectors.positions + 1, pa.int32())
        return [rows["user_id"].take(vectors.row_indices), interests, _to_vector_array(vectors.values)]

    types = {"user_id": users.schema["user_id"].dataType, "interest": T.IntegerType(), "vector": _VECTOR_TYPE}
    return map_batches(users.select("user_id", *HISTORY_COLUMNS), embed_batch, **types)


def predict_ratings(users: DataFrame, model: ModelReference) -> DataFrame:
    """Predict a rating for each item index in the array column `query_items` of `users`."""

    def predict_batch(rows: pa.RecordBatch) -> list[pa.Array]:
        retriever, items = (
            model.get_pipeline().get_retriever(PairScoringRetriever),
            Ragged.from_arrow(rows["query_items"]),
        )
        ratings = retriever.score_pairs(Histories.from_arrow(rows), items)
        return [rows["user_id"].take(items.row_indices), pa.array(items.values), pa.array(ratings, pa.float32())]

    types = {"user_id": users.schema["user_id"].dataType, "item_index": T.IntegerType(), "rating": T.FloatType()}
    return map_batches(users.select("user_id", "query_items", *HISTORY_COLUMNS), predict_batch, **types)


def get_rule_columns(users: DataFrame) -> list[str]:
    """Return the columns of `users` that the rules read. `spans` needs `times`."""
    columns = [name for name in RULE_COLUMNS if name in users.columns]
    return columns + ["times"] * ("spans" in columns)


def _iterate_list_columns(user_ids: pa.Array, batch: RecommendationBatch, item_ids: pa.Array) -> Iterator[pa.Array]:
    """A generator, so that `map_batches` can overlap this conversion with the next batch's device work."""
    valid_mask = batch.items >= 0
    yield user_ids
    yield from to_scored_lists(batch.items, batch.scores, item_ids)
    yield to_list_array(valid_mask, pa.array(batch.sources[valid_mask]))
    if batch.reasons is not None:
        reasons = batch.reasons[valid_mask]
        yield to_list_array(valid_mask, item_ids.take(pa.array(reasons, mask=reasons < 0)))


def _split_items(catalog: Catalog, rows: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray]:
    """Return the known and the new items of `rows`."""
    indices = rows["id"].to_numpy()
    return indices[catalog.known_mask[indices]], indices[catalog.new_mask[indices]]


def _to_vector_array(matrix: np.ndarray) -> pa.Array:
    return to_list_array(np.ones(matrix.shape, bool), pa.array(matrix.ravel(), pa.float32()))
