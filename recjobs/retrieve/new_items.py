"""Ranks the items that no model knows, by their content and by the vectors that a model would give them."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from recjobs.data.dataset import hash_index
from recjobs.kernels.array_ops import log
from recjobs.kernels.constraints import UNCONSTRAINED, Constraints, ItemLabels
from recjobs.kernels.pair_scores import compute_max_dots
from recjobs.kernels.ragged_tensor import to_device
from recjobs.kernels.top_k import TopKIndex
from recjobs.models.base import Model
from recjobs.retrieve.cached_histories import CachedHistories
from recjobs.retrieve.candidates import Retrieval, Retriever, select_top_k, union_lists
from recjobs.retrieve.content import ContentIndex
from recjobs.retrieve.retrievers import EmbeddingRetriever

MIN_DEPTH = 50  # candidates by content, and as many by predicted vector
DEFAULT_WEIGHTS = {"log_profile_similarity": 0.5, "log_long_term_similarity": 0.5, "predicted_score": 0.7}
"""For a single model, and for a blend whose log is too small to fit them."""
FEATURE_NAMES = {*DEFAULT_WEIGHTS, "profile_similarity", "long_term_similarity"}
_JITTER = 0.01


def select_behavior_model(models: Mapping[str, type[Model]]) -> str | None:
    """Return the name of the model whose item vectors are predicted: `als`, or else the first that has any."""
    names = (name for name, model_class in models.items() if model_class.scores_by_vectors())
    return min(names, key=lambda name: name != "als", default=None)


class NewItemRetriever(Retriever):
    """A linear ranker of two candidate lists. `behavior` is the model whose item vectors are predicted, if any."""

    def __init__(
        self,
        content: ContentIndex,
        behavior: EmbeddingRetriever | None,
        labels: ItemLabels,
        weights: Mapping[str, float] | None = None,
    ) -> None:
        self._content, self._behavior, self._labels = content, behavior, labels
        self._weights, self._mask = weights or DEFAULT_WEIGHTS, content.catalog.new_mask & content.catalog.eligible

    def retrieve(self, users: CachedHistories, n: int, constraints: Constraints = UNCONSTRAINED) -> Retrieval:
        """The caps of `constraints` are ignored."""

        def score_items(items: Tensor) -> Tensor:
            # New items often have equal content, so a hash of the history and the item distributes ties among users.
            seeds = users.items.sum_rows(users.items.values + 1).long()[:, None]
            scores = (hash_index(hash_index(seeds % 2**31) >> 12 ^ items).double() * (_JITTER / 2**32)).float()
            for name, values in self.compute_features(users, items).items():
                scores += self._weights.get(name, 0) * values
            return scores

        candidates = self.collect_candidates(users, max(n, MIN_DEPTH), constraints._replace(capped_count=0))
        return Retrieval(*select_top_k(candidates, score_items(candidates), n), score_items)

    def find_reasons(self, users: CachedHistories, items: Tensor) -> Tensor:
        return self._content.find_reasons(users, items)

    def collect_candidates(self, users: CachedHistories, depth: int, constraints: Constraints) -> Tensor:
        lists = [self._content.search_new_items(users, depth, constraints)]
        if self._behavior:
            seen = users.keep_items(self._content.catalog_mask).seen
            lists.append(self._index.search(*self._behavior.encode_users(users), seen, depth, constraints)[0])
        return union_lists(torch.hstack(lists))[0]

    def compute_features(self, users: CachedHistories, items: Tensor) -> dict[str, Tensor]:
        features = {}
        for name, decay in {"profile_similarity": 0.5, "long_term_similarity": 0}.items():
            features[name] = self._content.compare_profiles(users, items, decay)
            features[f"log_{name}"] = log(0.003 + features[name])
        if self._behavior:  # in standard deviations of the user's scores, so that all models and users have one scale
            vectors, mask = self._behavior.encode_users(users)
            deviations = (vectors.double().square() * self._variances).cumsum(2)[..., -1].amax(1, keepdim=True).sqrt()
            scores = compute_max_dots(vectors, mask, self._vectors, items)[0]
            features["predicted_score"] = (scores / (deviations + 1e-30)).nan_to_num().float()
        return features

    @cached_property
    def _vectors(self) -> Tensor:
        assert self._behavior
        vectors = np.zeros((len(self._mask), self._behavior.item_vectors.shape[1]), np.float32)
        vectors[self._mask] = self._behavior.predict_vectors(self._content.catalog.content, np.flatnonzero(self._mask))
        return to_device(vectors, self._content.catalog_mask.device)

    @cached_property
    def _variances(self) -> Tensor:
        assert self._behavior
        vectors = self._behavior.item_vectors[self._behavior.catalog.known_mask]
        return to_device(vectors.var(0, dtype=np.float64), self._content.catalog_mask.device)

    @cached_property
    def _index(self) -> TopKIndex:
        return TopKIndex(self._vectors, self._mask, self._labels)
