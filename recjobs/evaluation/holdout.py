"""Evaluates a stored model on the test fold, on executors, through the scoring path that publishes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from recjobs.data.dataset import SHARD_COLUMNS, Fold, Shard
from recjobs.kernels.ragged import Ragged
from recjobs.metrics import LIST_METRICS, REVENUE_METRICS, Metric, compute_revenue_metrics, compute_user_metrics
from recjobs.rank.batch_scoring import get_rule_columns
from recjobs.rank.model_bundle import ModelReference
from recjobs.retrieve.retrievers import PairScoringRetriever
from recjobs.runtime.arrow_batches import ON_CPU, map_batches, to_list_array

MAX_TEST_USERS = 100_000  # gives a standard error of about 1% of an NDCG of 0.05
COMPARED_METRICS = ("ndcg", "recall", "hit_rate")


class Queries(NamedTuple):
    lists: list[np.ndarray]
    """For each model, [queries, k], padded with -1."""
    truth: Ragged


def sample_test_users(shards: DataFrame, user_count: int) -> DataFrame:
    """Return the rows of `shards` that have test events, sampled down to about `MAX_TEST_USERS`."""
    return sample_rows(shards.where(F.array_max("folds") == int(Fold.TEST)), user_count)


def sample_rows(rows: DataFrame, user_count: int, max_users: int | None = None) -> DataFrame:
    """`user_count` is an upper bound of the number of `rows`, which saves counting few."""
    max_users = max_users or MAX_TEST_USERS
    stride = -(-rows.count() // max_users) if user_count > max_users else 1
    return rows.where(F.pmod(F.xxhash64("user_index"), F.lit(stride)) == 0) if stride > 1 else rows


def compare_lists(
    rows: DataFrame, list_queries: Callable[[pa.RecordBatch], Queries], model_names: Sequence[str], k: int
) -> list[Metric]:
    """Return the `COMPARED_METRICS` of each model's lists. Queries with an empty ground truth are left out."""
    columns = {f"{model}_{name}": (model, name) for model in model_names for name in COMPARED_METRICS}

    def evaluate_batch(batch: pa.RecordBatch) -> list[pa.Array]:
        lists, truth = list_queries(batch)
        queries = np.flatnonzero(truth.lengths)
        results = [compute_user_metrics(items[queries], truth.take(queries)) for items in lists]
        return [pa.array(result[name]) for result in results for name in COMPARED_METRICS]

    values = map_batches(rows, evaluate_batch, k, ON_CPU, **dict.fromkeys(columns, T.DoubleType()))
    count, *moments = values.agg(F.count("*"), *(f(one) for one in columns for f in (F.mean, F.stddev))).collect()[0]
    return [
        Metric.from_estimate(model, name, k, mean, stddev and stddev / math.sqrt(count), count)
        for (model, name), mean, stddev in zip(columns.values(), moments[::2], moments[1::2], strict=True)
        if count
    ]


def evaluate_lists(
    shards: DataFrame,
    model: ModelReference,
    cutoffs: list[int],
    eligible_count: int,
    list_length: int = 1,
    with_revenue: bool = False,
) -> list[Metric]:
    """Return every list metric at each cutoff, and the coverage of `eligible_count` items at the first cutoff.

    A list's prefix can depend on its length, so cutoffs up to `list_length` are measured on lists of that length,
    as published. Larger cutoffs share lists of length `max(cutoffs)`.
    """
    columns = {f"{name}_{k}": (name, k) for k in cutoffs for name in LIST_METRICS + REVENUE_METRICS * with_revenue}
    lengths = {k: list_length if k <= list_length else max(cutoffs) for k in cutoffs}

    def evaluate_batch(rows: pa.RecordBatch) -> list[pa.Array]:
        users, truth = Shard.from_arrow(rows).build_eval_queries(Fold.TEST, catalog=model.get_pipeline().catalog)
        lists = {n: model.recommend(users, n).items for n in set(lengths.values())}
        metrics = {k: compute_user_metrics(lists[n][:, :k], truth) for k, n in lengths.items()}
        if with_revenue:
            revenues = _sum_test_values(rows, users.users, truth)
            metrics = {
                k: metrics[k] | compute_revenue_metrics(lists[n][:, :k], truth, revenues) for k, n in lengths.items()
            }
        items = lists[lengths[cutoffs[0]]][:, : cutoffs[0]]
        arrays = [pa.array(metrics[k][name]) for name, k in columns.values()]
        return [*arrays, to_list_array(items >= 0, pa.array(items[items >= 0]))]

    inputs = shards.select(*dict.fromkeys(SHARD_COLUMNS + get_rule_columns(shards) + ["values"] * with_revenue))
    types = {**dict.fromkeys(columns, T.DoubleType()), "items": T.ArrayType(T.IntegerType())}
    rows = map_batches(inputs, evaluate_batch, max(lengths.values()), **types)
    # One aggregation: a user's metrics count on the row of their first item, or on the single row of an empty list.
    rows, is_first = rows.select(*columns, F.posexplode_outer("items")), F.coalesce("pos", F.lit(0)) == 0
    moments = (moment(F.when(is_first, F.col(column))) for column in columns for moment in (F.mean, F.stddev))
    user_count, item_count, *values = rows.agg(F.count_if(is_first), F.count_distinct("col"), *moments).collect()[0]
    if not user_count:
        return []
    means = [
        Metric.from_estimate(model.name, name, k, mean, stddev and stddev / math.sqrt(user_count), user_count)
        for (name, k), mean, stddev in zip(columns.values(), values[::2], values[1::2], strict=True)
    ]
    return [
        *means,
        Metric.from_estimate(model.name, "coverage", cutoffs[0], item_count / (eligible_count or 1), None, user_count),
    ]


def evaluate_ratings(shards: DataFrame, model: ModelReference) -> list[Metric]:
    """Return RMSE and MAE over the test ratings."""

    def evaluate_batch(rows: pa.RecordBatch) -> list[pa.Array]:
        users, items, ratings = Shard.from_arrow(rows).build_rating_queries(Fold.TEST)
        is_known = items.values < model.dataset.item_count
        retriever, items = model.get_pipeline().get_retriever(PairScoringRetriever), items.where(is_known)
        return [pa.array(retriever.score_pairs(users, items) - ratings[is_known]), pa.array(items.positions == 0)]

    errors = map_batches(shards.select(*SHARD_COLUMNS), evaluate_batch, error=T.DoubleType(), is_first=T.BooleanType())
    moments = (moment(loss) for loss in (F.col("error") ** 2, F.abs("error")) for moment in (F.mean, F.stddev_pop))
    summary = errors.agg(F.count("*"), F.count_if("is_first"), *moments)
    rating_count, user_count, mse, mse_stddev, mae, mae_stddev = summary.collect()[0]
    if not rating_count:
        return []
    rmse, sqrt_count = math.sqrt(mse), math.sqrt(rating_count)
    return [
        Metric.from_estimate(model.name, "rmse", None, rmse, rmse and mse_stddev / sqrt_count / (2 * rmse), user_count),
        Metric.from_estimate(model.name, "mae", None, mae, mae_stddev / sqrt_count, user_count),
    ]


def _sum_test_values(rows: pa.RecordBatch, users: np.ndarray, items: Ragged) -> np.ndarray:
    """Return the net revenue of each of the `users`' `items` in the test fold. `users` are in the order of `rows`."""
    events, folds, values = (Ragged.from_arrow(rows[name]) for name in ("item_indices", "folds", "values"))
    indices = events.locate(np.flatnonzero(np.isin(rows["user_index"].to_numpy(), users)))
    indices = indices.where(folds.values[indices.values] == Fold.TEST)
    pairs = items.find(indices.row_indices, events.values[indices.values])
    return np.bincount(pairs + 1, np.nan_to_num(values.values[indices.values]), len(items.values) + 1)[1:].clip(min=0)
