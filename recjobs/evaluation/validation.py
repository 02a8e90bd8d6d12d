"""Scores a model on a held-out fold, for early stopping and for selecting among `Model.list_choices`."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch

from recjobs.data.catalog import Catalog, ItemRules
from recjobs.data.dataset import Fold, Shard
from recjobs.metrics import compute_user_metrics
from recjobs.models.base import Model
from recjobs.rank.scoring_pipeline import build_pipeline, upload_histories
from recjobs.retrieve.cached_histories import CachedHistories
from recjobs.retrieve.retrievers import PairScoringRetriever
from recjobs.train.distributed import SINGLE_WORKER, DistributedContext
from recjobs.train.fit import fit_model
from recjobs.train.spec import TrainingResult, TrainingSpec

MAX_VALIDATION_USERS = 5000


class Validator:
    """Runs the scoring path with no backfill (trending trains concurrently) and no pins, boosts or caps.

    Each worker reads its shards until it has its share of the users, and samples the last one by hash. A shard is
    itself a uniform sample of old and new users: those whose index has one remainder modulo the shard count.
    """

    def __init__(
        self, spec: TrainingSpec, context: DistributedContext, catalog: Catalog, fold: Fold = Fold.VALIDATION
    ) -> None:
        """`catalog` and the models end before `fold`."""
        self._spec, self._context, self._fold = spec, context, fold
        self._catalog = replace(catalog, rules=ItemRules(spans=catalog.rules.spans))

    def compute_ndcg(self, model: Model) -> float | None:
        return self._compute_ndcg(model, self._upload_queries(model.device))

    def compute_score(self, model: Model) -> float | None:
        """Return the value to maximize: NDCG, or -RMSE for a rating model. None if there are no validation users."""
        if not model.predicts_ratings:
            return self.compute_ndcg(model)
        retriever = build_pipeline({self._spec.name: model}, self._catalog).get_retriever(PairScoringRetriever)
        errors = [retriever.score_pairs(users, items) - ratings for users, items, ratings in self._rating_queries]
        mse = self._compute_mean([error**2 for error in errors])
        return mse and -(mse**0.5)

    def score_choices(self, model: Model) -> list[float]:
        """Return `compute_score` for each of the model's choices."""
        choice, scores, choice_count = int(model.choice), [], len(model.list_choices())
        batches = [] if model.predicts_ratings or not choice_count else self._upload_queries(model.device)
        for index in range(choice_count):  # `batches` keep their filtered histories and user vectors between choices
            model.choice.fill_(index)
            score = self.compute_score(model) if model.predicts_ratings else self._compute_ndcg(model, batches)
            scores.append(score or 0)
        model.choice.fill_(choice)
        return scores

    def _upload_queries(self, device: torch.device) -> list[CachedHistories]:
        return [upload_histories(users, self._catalog, device) for users, _ in self._list_queries]

    def _compute_ndcg(self, model: Model, batches: list[CachedHistories]) -> float | None:
        pipeline = build_pipeline({self._spec.name: model}, self._catalog)
        lists = [pipeline.compute_lists(users, self._spec.k).items for users in batches]
        pairs = zip(lists, self._list_queries, strict=True)
        return self._compute_mean(
            [compute_user_metrics(items.numpy(force=True), truth)["ndcg"] for items, (_, truth) in pairs]
        )

    @cached_property
    def _list_queries(self) -> list[tuple]:
        return self._sample_queries(partial(Shard.build_eval_queries, catalog=self._catalog))

    @cached_property
    def _rating_queries(self) -> list[tuple]:
        return self._sample_queries(Shard.build_rating_queries)

    def _sample_queries(self, build_queries: Callable[[Shard, Fold, int], tuple]) -> list[tuple]:
        dataset = self._spec.dataset.select_partition(self._context.rank, self._context.world_size)
        batches, remaining = [], MAX_VALIDATION_USERS // self._context.world_size
        for index in dataset.shards:
            if remaining and len((batch := build_queries(dataset.read_shard(index), self._fold, remaining))[0]):
                batches.append(batch)
                remaining -= len(batch[0])
        return batches

    def _compute_mean(self, batches: list[np.ndarray]) -> float | None:
        return self._context.all_reduce_mean(np.concatenate([np.zeros(0), *batches]))


def train_with_validation(
    spec: TrainingSpec, device: torch.device, context: DistributedContext = SINGLE_WORKER
) -> TrainingResult:
    """Train the model of `spec`, with early stopping on the validation fold."""
    return fit_model(spec, device, context, partial(Validator, spec, context))
