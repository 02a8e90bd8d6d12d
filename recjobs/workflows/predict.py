"""Predicts the ratings of user-item pairs with the live run's RBM."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from recjobs.datasets.history_table import HISTORIES
from recjobs.errors import InputError
from recjobs.manifests.live import find_live
from recjobs.manifests.run_store import RunStore
from recjobs.publishing.inputs import open_id_maps
from recjobs.rank.batch_scoring import predict_ratings
from recjobs.rank.model_bundle import ModelReference
from recjobs.sources.attributes import find_key_name, parse_key
from recjobs.sources.columns import require_column
from recjobs.storage.output_store import OutputStore

PREDICTION_COLUMN, _KEYS = "predicted_rating", ["_recjobs_user", "_recjobs_item"]


def predict_pairs(output: OutputStore, pairs: DataFrame) -> DataFrame:
    """Return `pairs` with `PREDICTION_COLUMN`, which is null for a user or an item that the run does not know."""
    run = live.run if (live := find_live(RunStore(output))) else None
    if not run or "rbm" not in run.settings.models or not run.settings.get_model_class("rbm").predicts_ratings:
        raise InputError(
            f"No model that predicts ratings is published in {output.location}. First: recjobs run ... "
            "--set models=rbm --set rbm.form=ratings --set columns.rating=NAME"
        )
    users, dataset = output[HISTORIES].read(), run.dataset
    items = open_id_maps(output, run).read("item").where(F.col("item_index") < dataset.item_count)
    user = parse_key(pairs, "user", users, run.settings, "pairs")
    item = parse_key(pairs, "item", items, run.settings, "pairs")
    known_pairs = pairs.select(user, item).join(items, "item_id", "inner")
    queries = known_pairs.groupBy("user_id").agg(F.collect_set("item_index").alias("query_items"))
    ratings = predict_ratings(users.join(queries, "user_id", "inner"), ModelReference("rbm", dataset))
    ratings = ratings.join(items, "item_index", "inner").select("user_id", "item_id", "rating")
    keyed = pairs.drop(PREDICTION_COLUMN).select("*", user.alias(_KEYS[0]), item.alias(_KEYS[1]))
    _, item_type = require_column(pairs, find_key_name(pairs, "item", run.settings, "pairs"), "columns.item", "pairs")
    if isinstance(item_type, T.ArrayType):  # each element has its own row
        keyed = keyed.withColumn("item_id", F.col(_KEYS[1]))
    return keyed.join(ratings.toDF(*_KEYS, PREDICTION_COLUMN), _KEYS, "left").drop(*_KEYS)
