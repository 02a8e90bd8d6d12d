"""The ranker's input features. Their names are stored in rankers, so a rename needs a migration.

Times are in hold-out windows and popularity is a share of the total, so a feature is comparable across folds, and
between a log of minutes and one of months. Most are logarithms, which suits the ranker's linear part.
"""

from functools import cached_property

import numpy as np
import torch
from scipy.sparse import eye_array
from torch import Tensor

from recjobs.data.catalog import HALF_LIVES, Catalog
from recjobs.data.history_tensors import HistoryTensors
from recjobs.kernels.array_ops import asinh, exp2, log, log1p, sqrt
from recjobs.kernels.pair_scores import compute_product_entries
from recjobs.kernels.ragged_tensor import gather, may_be_true, to_device
from recjobs.kernels.sparse_matrix import SparseMatrix
from recjobs.retrieve.cached_histories import CachedHistories
from recjobs.retrieve.candidates import CandidateSet
from recjobs.retrieve.content import MAX_HISTORY_EVENTS, ContentIndex

type Features = dict[str, Tensor]  # [users, C], or [users, 1] for a feature of the user; arbitrary for padding

# Absent, and read as 0, without event weights, ratings, item attributes, text or a rule that allows repeats.
OPTIONAL_FEATURES = {"item_weight", "item_rating", "content_similarity", "is_new_item", "is_repeat", "repeat_recency"}
OPTIONAL_FEATURES |= {"profile_similarity", "log_profile_similarity"}
_TREND_FEATURES = [f"trend_{half_life:g}".replace(".", "_") for half_life in HALF_LIVES]
_AVERAGED_FEATURES = ("popularity", "slow_growth", "item_age")


def list_feature_names(retrievers: list[str]) -> set[str]:
    """Return every feature that `FeatureCollector` can compute with these `retrievers`."""
    return OPTIONAL_FEATURES.union(
        (*_TREND_FEATURES, "popularity", "fast_growth", "slow_growth", "item_age", "item_recency"),
        ("history_length", "user_recency", "user_activity", "history_span", "mean_age_at_event"),
        (f"mean_{name}" for name in _AVERAGED_FEATURES),
        ("popularity_gap", "item_age_gap", "age_at_last_event", "launched_after_last_event"),
        ("user_recency_x_trend", "history_length_x_trend", "age_at_event_x_item_age"),
        ("history_similarity", "session_similarity", "recent_similarity", "negative_similarity"),
        (f"{model}.{name}" for model in retrievers for name in ("rank", "score", "min_max_score", "score_ratio")),
    )


class FeatureCollector:
    """`known_mask` is the catalog's, on the device. `model_masks` has the items that each model can score."""

    def __init__(self, content: ContentIndex, known_mask: Tensor, model_masks: dict[str, np.ndarray]) -> None:
        self._content, catalog = content, content.catalog
        self._catalog, self._known_mask, self._device = catalog, known_mask, known_mask.device
        self._now_us = float(min(catalog.now_us, np.nanmax(catalog.statistics["last"], initial=-np.inf)))
        ages, recencies = (self._compute_age(torch.tensor(catalog.statistics[name])) for name in ("first", "last"))
        self._item_ages, self._has_events = ages.to(self._device), to_device(catalog.counts > 0, self._device)
        self._item_features = {
            name: to_device(values.astype(np.float32), self._device)
            for name, values in _compute_item_features(catalog, ages.numpy(), recencies.numpy()).items()
        }
        masks = {name: np.append(mask, np.zeros(len(catalog), bool)) for name, mask in model_masks.items()}
        self._model_masks = {name: to_device(mask[: len(catalog)], self._device) for name, mask in masks.items()}
        self._is_untrained = to_device(~catalog.known_mask, self._device)

    def collect_features(self, users: CachedHistories, candidates: CandidateSet) -> Features:
        features = self._compute_history_features(users.keep_items(self._known_mask), candidates.items)
        if self._catalog.content.present_mask.any():
            features["content_similarity"] = self._content.compare_attributes(users, candidates.items)
            features["is_new_item"] = ~gather(self._has_events, candidates.items)
        if self._catalog.content.texts is not None or self._catalog.content.sketches is not None:
            features["profile_similarity"] = self._content.compare_profiles(users, candidates.items)
            features["log_profile_similarity"] = log(0.005 + features["profile_similarity"])
        for model_name in self._model_masks:
            features |= self._compute_model_features(model_name, candidates)
        return features

    def find_untrained(self, items: Tensor) -> Tensor:
        return gather(self._is_untrained, items) & (items >= 0)

    def _compute_history_features(self, users: HistoryTensors, items: Tensor) -> Features:
        all_positives = users.keep_positive().deduplicate()
        positives = all_positives.keep_newest(MAX_HISTORY_EVENTS)
        negatives = users.where(users.weights < 0).keep_newest(MAX_HISTORY_EVENTS)
        event_ages, history = self._compute_age(positives.times), positives.items
        recency = gather(event_ages, history.offsets[1:] - 1).where(history.lengths > 0, 100)
        time_to_last_event = (event_ages - gather(recency, history.row_indices)).clamp(min=0)
        decay, weights = exp2(-event_ages), 1 / sqrt(1 + history.reverse_positions.clamp(min=0).double())
        averaged = {
            "mean_age_at_event": log(0.1 + (gather(self._item_ages, history.values) - event_ages).clamp(min=0)),
            **{f"mean_{name}": gather(self._item_features[name], history.values) for name in _AVERAGED_FEATURES},
        }
        terms = torch.stack(
            [decay, time_to_last_event, weights, *(weights * values for values in averaged.values())], 1
        )
        activity, total_time, total_weight, *totals = history.sum_rows(terms).T
        user_features = {
            "history_length": log1p(users.seen.lengths.double()),
            "user_recency": log(0.1 + recency),
            "user_activity": log(0.1 + activity),
            "history_span": log(0.1 + total_time / history.lengths.clamp(min=1)),
            **{name: total / total_weight.clamp(min=1e-9) for name, total in zip(averaged, totals, strict=True)},
        }
        features = {name: gather(values, items) for name, values in self._item_features.items()}
        features |= {name: values.float()[:, None] for name, values in user_features.items()}
        age_at_last_event = (gather(self._item_ages, items) - recency[:, None]).float()
        if self._catalog.rules.spans is not None:  # a candidate may then be in the user's history
            repeat_decay = exp2(-self._compute_age(all_positives.times))
            features["is_repeat"] = _sum_over_history(
                all_positives, torch.ones_like(repeat_decay), self._identity, items
            )
            features["repeat_recency"] = _sum_over_history(all_positives, repeat_decay, self._identity, items)
        return features | {
            "popularity_gap": abs(features["popularity"] - features["mean_popularity"]),
            "item_age_gap": abs(features["item_age"] - features["mean_item_age"]),
            "age_at_last_event": asinh(age_at_last_event),
            "launched_after_last_event": age_at_last_event < 0,
            "user_recency_x_trend": features["user_recency"] * features["trend_1"],
            "history_length_x_trend": features["history_length"] * features["trend_1"],
            "age_at_event_x_item_age": features["mean_age_at_event"] * features["item_age"],
            "history_similarity": self._compute_similarity(positives, 1, items),
            "session_similarity": self._compute_similarity(positives, exp2(-20 * time_to_last_event), items),
            "recent_similarity": self._compute_similarity(positives, decay, items),
            "negative_similarity": self._compute_similarity(negatives, -1, items),
        }

    def _compute_model_features(self, name: str, candidates: CandidateSet) -> Features:
        """Some models' scores are logits and others' are counts, so the ranker gets them on several scales."""
        retrieval, items = candidates.retrievals[name], candidates.items
        is_unknown = ~gather(self._model_masks[name], items) & (items >= 0)
        if may_be_true(is_unknown):  # an unknown item scores its user's mean if it has events, and otherwise NaN
            is_known = ~is_unknown & (items >= 0)
            scores = retrieval.score_items(items.where(is_known, -1))
            totals = scores.where(is_known, 0).double().cumsum(1)[:, -1:]  # `sum` would round by the padded width
            means = (totals / is_known.sum(1, keepdim=True).clamp(min=1)).float()
            scores = scores.where(is_known, means.where(gather(self._has_events, items), torch.nan))
        else:
            scores = retrieval.score_items(items)
        is_listed = retrieval.items >= 0
        highest = retrieval.scores[:, :1].where(is_listed[:, :1], torch.nan)
        lowest = retrieval.scores.where(is_listed, torch.inf).amin(1, keepdim=True)
        min_max_scores = (scores - lowest) / (highest - lowest + 1e-6 * abs(highest) + 1e-30)
        return {
            f"{name}.rank": -log1p(candidates.ranks[name].float().clamp_(max=2 * is_listed.shape[1])),
            f"{name}.score": asinh(scores.nan_to_num()),
            f"{name}.min_max_score": asinh(min_max_scores.nan_to_num_(-1).clamp_(-10, 10).mul_(4)),
            f"{name}.score_ratio": log((scores / (abs(highest) + 1e-30)).nan_to_num_().clamp_(0.02, 5)),
        }

    def _compute_age(self, times_us: Tensor) -> Tensor:
        """Equal times must have equal ages, so this multiplies: devices round a division by a scalar differently."""
        return ((self._now_us - times_us.double()) * (1e-6 / self._catalog.window_seconds)).nan_to_num().clamp(min=0)

    def _compute_similarity(self, users: HistoryTensors, scales: Tensor | int, items: Tensor) -> Tensor:
        neighbors = self._catalog.get_neighbor_matrix(self._device)
        return log(1e-3 + _sum_over_history(users, users.weights * scales, neighbors, items))

    @cached_property
    def _identity(self) -> SparseMatrix:
        return SparseMatrix.from_scipy(eye_array(len(self._catalog), format="csr"), self._device)


def _compute_item_features(catalog: Catalog, ages: np.ndarray, recencies: np.ndarray) -> dict[str, np.ndarray]:
    features = {
        name: np.log(0.2 + counts * catalog.known_mask.sum() / max(counts.sum(), 1e-30))
        for name, counts in zip([*_TREND_FEATURES, "popularity"], [*catalog.trends, catalog.counts], strict=True)
    }
    features["fast_growth"] = features["trend_0_25"] - features["trend_1"]
    features["slow_growth"] = features["trend_4"] - features["popularity"]
    features["item_age"], features["item_recency"] = np.log(0.1 + ages), np.log(0.1 + recencies)
    for name in ("weight", "rating"):
        if not np.isnan(values := catalog.statistics[name]).all():  # shrunk to the global mean, with a prior of 5 users
            features[f"item_{name}"] = (
                np.nan_to_num(values - np.nanmean(values)) * catalog.counts / (5 + catalog.counts)
            )
    return features


def _sum_over_history(users: HistoryTensors, weights: Tensor, matrix: SparseMatrix, items: Tensor) -> Tensor:
    """Return, for each of `items`, the sum of `weights[event] * matrix[event's item, item]` over its user's events."""
    return compute_product_entries(SparseMatrix(users.items, weights.float(), len(matrix)), matrix, items)[0]
