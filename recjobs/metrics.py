"""Ranking metrics of each user's list against the ground truth."""

import numpy as np
from pydantic import BaseModel

from recjobs.kernels.ragged import Ragged

LIST_METRICS = ("ndcg", "recall", "hit_rate", "mrr", "map")
REVENUE_METRICS = ("revenue", "revenue_recall")


class Metric(BaseModel):
    """A mean over the test users, or over the queries of a table that is not by user."""

    model: str
    metric: str
    k: int | None
    value: float
    standard_error: float | None
    low: float | None
    high: float | None  # with `low`, the 95% confidence interval
    users: int
    seconds: float = 0  # the model's training and evaluation time

    @classmethod
    def from_estimate(
        cls, model: str, metric: str, k: int | None, value: float, error: float | None, users: int
    ) -> "Metric":
        low, high = (None, None) if error is None else (max(0, value - 1.96 * error), value + 1.96 * error)
        return cls(model=model, metric=metric, k=k, value=value, standard_error=error, low=low, high=high, users=users)

    @classmethod
    def from_values(cls, model: str, metric: str, k: int, values: np.ndarray) -> "Metric":
        error = float(values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else None
        return cls.from_estimate(model, metric, k, float(values.mean()), error, len(values))


def compute_ideal_dcg(relevant_counts: np.ndarray, k: int) -> np.ndarray:
    return np.cumsum(1 / np.log2(2 + np.arange(k)))[np.minimum(relevant_counts, k) - 1]


def compute_ndcg(
    gains: np.ndarray, ranks: np.ndarray, relevant_counts: np.ndarray, k: int, rows: np.ndarray | None = None
) -> np.ndarray:
    """Return each user's NDCG@k. `gains` and 1-based `ranks` are [users, n], or flat with their users in `rows`."""
    discounted = gains * (ranks <= k) / np.log2(1 + ranks)
    dcg = discounted.sum(1) if rows is None else np.bincount(rows, discounted, len(relevant_counts))
    return dcg / compute_ideal_dcg(relevant_counts, k)


def compute_user_metrics(items: np.ndarray, truth: Ragged) -> dict[str, np.ndarray]:
    """`items` is [users, k], padded with -1. Each row of `truth` is sorted and non-empty; duplicates count once.

    NDCG and MAP are normalized by the ideal list of length k, and recall by the size of the ground truth.
    """
    user_count, k = items.shape
    truth = truth.where(np.diff(truth.row_indices << 32 | truth.values, prepend=-1) > 0)
    hits, ranks = truth.contains(np.arange(user_count)[:, None], items) & (items >= 0), np.arange(1, k + 1)
    return {
        "ndcg": compute_ndcg(hits, ranks, truth.lengths, k),
        "recall": hits.sum(1) / truth.lengths,
        "hit_rate": hits.any(1).astype(float),
        "mrr": (hits / ranks).max(1),
        "map": (hits * hits.cumsum(1) / ranks).sum(1) / np.minimum(truth.lengths, k),
    }


def compute_revenue_metrics(items: np.ndarray, truth: Ragged, revenues: np.ndarray) -> dict[str, np.ndarray]:
    """Return the revenue of each user's hits, and its share of the user's `revenues`, aligned with `truth`."""
    hits = np.where(items >= 0, truth.find(np.arange(len(items))[:, None], items), -1)
    revenue = np.append(revenues, 0)[hits].sum(1, dtype=np.float64)
    return {"revenue": revenue, "revenue_recall": revenue / truth.sum_rows(revenues).clip(min=1e-9)}
