"""Features of user-item pairs that compare across users.

A model's score orders one user's items, on a scale of that user's own. So each is also standardized against the same
user's scores for the trending items, and the user's rate of first interactions tells how likely any of them is.
"""

import numpy as np
from scipy.sparse import csr_array

from recjobs.data.catalog import HALF_LIVES, Catalog
from recjobs.data.histories import Histories
from recjobs.kernels.ragged_tensor import to_device
from recjobs.placements.classifier import PRIOR, Features
from recjobs.placements.item_regression import ItemRegression
from recjobs.placements.user_items import UserItems, compute_ages
from recjobs.retrieve.cached_histories import CachedHistories
from recjobs.retrieve.retrievers import EmbeddingRetriever

REFERENCE_ITEM_COUNT = 200
USER_HALF_LIVES = (0.5, 3, 12)  # in holdout windows


class AudienceFeatureCollector:
    """Pairs every user with each of `items`, which are distinct item indices."""

    def __init__(
        self, items: np.ndarray, catalog: Catalog, retrievers: dict[str, EmbeddingRetriever], regression: ItemRegression
    ) -> None:
        self._items, self._catalog, self._retrievers = items, catalog, retrievers
        self._reference_items = sort_by_trend(catalog, catalog.known_mask)[:REFERENCE_ITEM_COUNT]
        self._regression_items, self._period_shares = regression.items, regression.select_period_shares(items)
        reference_weights = regression.select_weights(self._reference_items).sum(1) / REFERENCE_ITEM_COUNT
        self._regression_weights = np.column_stack([regression.select_weights(items), reference_weights])
        self._item_features, self._tokens = _compute_item_features(catalog), catalog.content.attribute_vectors.sign()
        token_shares = (self._tokens.T @ catalog.counts + 10) / (catalog.counts.sum() + 10)
        self._token_weights = csr_array(self._tokens[items].multiply(token_shares**-0.75 / 100).T, dtype=np.float32)

    def collect_features(self, users: Histories) -> Features:
        """Each result broadcasts to [users, items]."""
        pairs = UserItems.from_histories(users, self._catalog)
        features = {name: values[self._items] for name, values in self._item_features.items()}
        features |= {name: values[:, None] for name, values in self._compute_user_features(users, pairs).items()}
        features |= self._compute_pair_features(pairs) | self._compute_model_features(users)
        prior = features["trend"] + 0.5 * features["user_rate_12"] + 3 * features["regression"]
        for name in self._retrievers:
            prior += features[f"{name}.standard_score"] / len(self._retrievers)
        return features | {PRIOR: prior - 6}

    def _compute_pair_features(self, pairs: UserItems) -> Features:
        """`exposure` is how often the user would have tried the item by now, at its popularity of each period."""

        def decay_positives(half_life: float) -> csr_array:
            return pairs.positives.to_matrix(len(self._catalog), np.exp2(-pairs.last_ages / half_life))

        histories = pairs.seen.to_matrix(len(self._catalog)), decay_positives(3)
        sums, recent_sums = (history[:, self._regression_items] @ self._regression_weights for history in histories)
        reference = 0.02 + sums[:, -1:].clip(min=0)
        exposure = pairs.count_by_period(pairs.positives.row_indices, len(pairs.positives)) @ self._period_shares
        features = {
            "regression": np.arcsinh(10 * sums[:, :-1]),
            "recent_regression": np.arcsinh(10 * recent_sums[:, :-1]),
            "relative_regression": np.arcsinh(sums[:, :-1] / reference),
            "reference_regression": np.log(reference),
            "exposure": np.log1p(exposure),
            "log_exposure": np.log(0.02 + exposure),
            "adoption_rate": np.log(1e-4 + self._period_shares[:2].mean(0)),
        }
        for half_life in (1, 12):
            matches = ((history := decay_positives(half_life)) @ self._tokens @ self._token_weights).toarray()
            features[f"attributes_{half_life}"] = np.log(1e-3 + matches)
            features[f"mean_attributes_{half_life}"] = np.log(1e-3 + matches / (1 + history.sum(1)[:, None]))
        return features

    def _compute_user_features(self, users: Histories, pairs: UserItems) -> Features:
        ages, events, positives = compute_ages(users.times, self._catalog), users.items, pairs.positives
        is_visit = (np.diff(users.times, prepend=0) > 1e6 * self._catalog.window_seconds / 64) | (events.positions == 0)
        padded_ages, has_events, visit_counts = np.append(ages, 0), events.lengths > 0, events.sum_rows(is_visit)
        recencies = np.where(has_events, padded_ages[events.offsets[1:] - 1], 100)
        first_ages = padded_ages[events.offsets[:-1]] * has_events
        amounts = {
            "user_recency": recencies,
            "user_age": first_ages,
            "user_items": 1 + users.seen.lengths,
            "user_items_per_visit": (1 + positives.lengths) / (1 + visit_counts),
            "user_trending_items": 1 + users.seen.sum_rows(np.isin(users.seen.values, self._reference_items)),
        }
        for half_life in USER_HALF_LIVES:
            amounts[f"user_rate_{half_life}"] = positives.sum_rows(np.exp2(-pairs.first_ages / half_life))
            amounts[f"user_visits_{half_life}"] = events.sum_rows(is_visit * np.exp2(-ages / half_life))
        features = {name: np.log(0.1 + values) for name, values in amounts.items()}
        for name in ("trend", "slow_growth"):
            totals = positives.sum_rows(self._item_features[name][positives.values])
            features[f"user_mean_{name}"] = totals / (positives.lengths + 1)
        frequencies = np.log((visit_counts + 0.5) / (first_ages + 2))
        overdue = np.log(recencies + 0.5) + frequencies
        return features | {
            "user_frequency": frequencies,
            "user_overdue": overdue,
            "user_distance_to_due": abs(overdue),
            "user_just_visited": np.exp2(-2 * recencies),
        }

    def _compute_model_features(self, users: Histories) -> Features:
        """An item that the models do not know scores its user's mean."""
        is_known, features = self._catalog.known_mask[self._items], {}
        items = np.tile(
            np.append(np.where(is_known, self._items, -1), self._reference_items).astype(np.int32), (len(users), 1)
        )
        for name, retriever in self._retrievers.items():
            tensors = CachedHistories.from_histories(users, device := retriever.model.device)
            all_scores = retriever.score_items(tensors, to_device(items, device)).nan_to_num(0, 0, 0).numpy(force=True)
            scores, reference = np.split(all_scores, [len(self._items)], 1)
            means = reference.sum(1, keepdims=True) / max(1, reference.shape[1])
            deviations = np.sqrt(((reference - means) ** 2).sum(1, keepdims=True) / max(1, reference.shape[1]))
            scores = np.where(is_known, scores, means)
            features[f"{name}.score"] = np.arcsinh(scores)
            features[f"{name}.standard_score"] = np.arcsinh((scores - means) / (deviations + 1e-6))
        return features


def sort_by_trend(catalog: Catalog, item_mask: np.ndarray) -> np.ndarray:
    items = np.flatnonzero(item_mask)
    return items[np.argsort(-catalog.get_popularity(HALF_LIVES.index(1))[items], kind="stable")]


def _compute_item_features(catalog: Catalog) -> Features:
    counts = catalog.trends[HALF_LIVES.index(0.25)], catalog.trends[HALF_LIVES.index(1)], catalog.counts
    fast, trend, total = (
        np.log(0.2 + one * catalog.known_mask.sum() / max(one.sum(), 1e-30)).astype(np.float32) for one in counts
    )
    return {"trend": trend, "fast_growth": fast - trend, "slow_growth": trend - total}
