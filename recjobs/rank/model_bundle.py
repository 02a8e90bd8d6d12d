"""Loads a run's stored models into scoring pipelines, once per Python worker or device server."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from recjobs.data.catalog import Catalog
from recjobs.data.dataset import CatalogSnapshot, Dataset, Fold
from recjobs.data.histories import Histories
from recjobs.errors import GateError
from recjobs.models import Model, serialization
from recjobs.rank.blend import BLEND
from recjobs.rank.lists import RecommendationBatch
from recjobs.rank.ranker import Ranker
from recjobs.rank.scoring_pipeline import ScoringPipeline, build_pipeline
from recjobs.runtime.worker import get_cached, get_device


@dataclass(frozen=True)
class ModelReference:
    """Identifies a stored model or blend. Tasks serialize this, and never the weights."""

    name: str
    dataset: Dataset
    last_fold: Fold = Fold.TEST
    snapshot: CatalogSnapshot | None = None

    def get_pipeline(self) -> ScoringPipeline:
        return self._get_bundle().get_pipeline(self.name, self.snapshot)

    def get_catalog(self) -> Catalog:
        """Return the catalog under the rules of `snapshot`. Every run has trending, so `name` does not matter."""
        return self._get_bundle().get_pipeline("trending", self.snapshot).catalog

    def get_scorer[S](self, create: Callable[..., S], *arguments: Hashable) -> S:
        """Return `create(self, *arguments)`, which is cached like a pipeline."""
        return self._get_bundle().get_cached((create, *arguments), self.snapshot, partial(create, self, *arguments))

    def recommend(self, users: Histories, n: int, with_reasons: bool = False) -> RecommendationBatch:
        batch = self.get_pipeline().recommend(users, n, with_reasons)
        if not np.isfinite(batch.scores[batch.items >= 0]).all():
            raise GateError(f"Model {self.name} produced a NaN or infinite score.")
        return batch

    def _get_bundle(self) -> "ModelBundle":
        key = f"{self.dataset.directory} up to {self.last_fold}"
        return get_cached(key, lambda: ModelBundle(self.dataset, self.last_fold, get_device()))


class ModelBundle:
    """Caches one run's models, and their pipelines and scorers for the last requested catalog snapshot."""

    def __init__(self, dataset: Dataset, last_fold: Fold, device: torch.device) -> None:
        self._dataset, self._last_fold, self._catalog = dataset, last_fold, dataset.read_catalog(last_fold)
        self._device = device
        self._models: dict[str, Model] = {}
        self._snapshot: CatalogSnapshot | None = None
        self._cache: dict[Hashable, Any] = {}

    def get_cached[T](self, key: Hashable, snapshot: CatalogSnapshot | None, create: Callable[[], T]) -> T:
        if snapshot != self._snapshot:
            self._snapshot, self._cache = snapshot, {}
        if key not in self._cache:
            self._cache[key] = create()
        return self._cache[key]

    def get_pipeline(self, name: str, snapshot: CatalogSnapshot | None) -> ScoringPipeline:
        return self.get_cached(name, snapshot, partial(self._build_pipeline, name, snapshot))

    def _build_pipeline(self, name: str, snapshot: CatalogSnapshot | None) -> ScoringPipeline:
        if name != "trending" and self._dataset.users_per_item and self._catalog.item_neighbors is None:
            self._catalog = self._dataset.with_neighbors(self._catalog, self._last_fold)
        catalog = self._catalog
        if snapshot:  # the pipelines share its content vectors
            key = CatalogSnapshot, catalog.item_neighbors is None
            catalog = self.get_cached(key, snapshot, partial(self._dataset.read_snapshot, catalog, snapshot))
        ranker = Ranker.load(self._dataset, self._last_fold) if name == BLEND else None
        models = {key: self._get_model(key, catalog) for key in (ranker.retrievers if ranker else [name])}
        return build_pipeline(models, catalog, ranker, self._get_model("trending", catalog))

    def _get_model(self, name: str, serving_catalog: Catalog) -> Model:
        if name not in self._models:
            self._models[name] = serialization.load_model(name, self._dataset, self._last_fold, self._catalog)
        self._models[name].to(self._device).update_serving_catalog(serving_catalog)
        return self._models[name]
