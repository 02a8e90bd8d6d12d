"""Trains the blend's rankers from the models that are stored at each fold.

models up to TRAIN, labeled by VALIDATION                -> the ranker that is evaluated on TEST
those, and models up to VALIDATION, labeled by TEST      -> the ranker that is published
"""

import time
from dataclasses import replace
from functools import cache, partial

import lightgbm
import numpy as np
import torch

from recjobs.config.schema import BlendOptions
from recjobs.data.dataset import Fold, hash_index
from recjobs.models import Model
from recjobs.models.serialization import load_model
from recjobs.rank.blend import BlendScorer
from recjobs.rank.conditional_logit import ConditionalLogit
from recjobs.rank.new_item_trainer import collect_hidden_items
from recjobs.rank.ranker import MAX_LEAVES, Ranker, Tree, TreeEnsemble
from recjobs.rank.ranker_dataset import RankerDataset
from recjobs.rank.scoring_pipeline import build_pipeline
from recjobs.retrieve.candidates import NEW_ITEMS
from recjobs.retrieve.new_items import select_behavior_model
from recjobs.retrieve.retrievers import TimedRetriever
from recjobs.runtime import resources
from recjobs.train.distributed import SINGLE_WORKER, DistributedContext
from recjobs.train.spec import RetrieverContribution, TrainingResult, TrainingSpec

MIN_USERS = 150  # with a positive candidate, to fit a ranker
MIN_NEW_ITEM_POSITIVES = 30  # to train the ranker on new items
MIN_RETRIEVER_GAIN = 0.005  # relative NDCG gain to keep a retriever; an uninformative one measures up to 0.003
MIN_LEAVES, USERS_PER_LEAF = 8, 250  # larger trees fit the noise of one window
CROSS_VALIDATION_FOLDS = 3
_BOOSTING = {"objective": "lambdarank", "learning_rate": 0.08, "max_bin": 63}
_REGULARIZATION = {"min_data_in_leaf": 300, "extra_trees": True, "feature_fraction": 0.5, "lambda_l2": 700}
_REGULARIZATION["lambdarank_norm"] = False  # so that `lambda_l2` shrinks the trees of a small log, and only those
LIGHTGBM_PARAMETERS = _BOOSTING | _REGULARIZATION | {"deterministic": True, "force_col_wise": True, "verbose": -1}


def train_ranker(spec: TrainingSpec, device: torch.device, _: DistributedContext = SINGLE_WORKER) -> TrainingResult:
    start_time, trainer, result = time.monotonic(), RankerTrainer(spec), TrainingResult()
    for fold in list(Fold)[1 : spec.last_fold + 1]:
        milliseconds = trainer.add_fold(fold, device)
        ranker, result = trainer.fit_ranker()
        ranker.new_item_weights = trainer.fit_new_item_weights(ranker.retrievers, fold, device)
        for name, contribution in result.retrievers.items():
            contribution.milliseconds = milliseconds[name]
        ranker.save(spec.dataset, fold)
    return result.model_copy(update={"seconds": round(time.monotonic() - start_time, 2)})


class RankerTrainer:
    def __init__(self, spec: TrainingSpec) -> None:
        assert isinstance(spec.options, BlendOptions)
        self._spec, self._options, self._names = spec, spec.options, list(spec.retrievers)
        self._dataset: RankerDataset | None = None
        self._model_classes: dict[str, type[Model]] = {}
        self._collect_hidden_items = cache(partial(collect_hidden_items, spec.dataset))

    def add_fold(self, fold: Fold, device: torch.device) -> dict[str, float]:
        """Add the candidates labeled by `fold` to the dataset. Return each retriever's milliseconds per user."""
        dataset, last_fold = self._spec.dataset, Fold(fold - 1)
        catalog = dataset.read_catalog(last_fold, neighbors=True).for_training()
        models = {name: load_model(name, dataset, last_fold, catalog).to(device) for name in self._names}
        self._model_classes = {name: type(model) for name, model in models.items()}
        pipeline = build_pipeline(models, catalog, self._create_ranker(self._names, {}, new_items=True))
        assert isinstance(pipeline.scorer, BlendScorer)
        timers = {name: TimedRetriever(pipeline.scorer.generator.retrievers[name], device) for name in models}
        pipeline.scorer.generator.retrievers.update(timers)
        batches, query_count = RankerDataset.collect(pipeline, dataset, fold, self._options.candidates)
        milliseconds = {name: 1000 * timers[name].seconds / max(1, query_count) for name in timers}
        del catalog, models, pipeline, timers
        resources.release_memory()
        if parts := (batches if self._dataset is None else [self._dataset, *batches]):
            self._dataset = RankerDataset.concatenate(parts)
        return milliseconds

    def fit_ranker(self) -> tuple[Ranker, TrainingResult]:
        dataset = self._dataset
        totals = {name: self._evaluate_retriever(dataset, name).sum() if dataset else 0 for name in self._names}
        best_model = max(totals, key=totals.__getitem__)
        if not dataset or len(dataset) < MIN_USERS:
            # A pseudocount of one hit keeps a few observed hits from dominating the weights.
            weights = {f"{name}.rank": ((1 + total) / (1 + totals[best_model])) ** 4 for name, total in totals.items()}
            choice = f"ranks are fused, because a ranker needs {MIN_USERS} users with a positive candidate"
            return self._create_ranker(self._names, weights), TrainingResult(choice=choice)

        is_new = dataset.get_source_mask(NEW_ITEMS)
        ranks_new_items = bool(np.count_nonzero(dataset.gains.values[is_new]) >= MIN_NEW_ITEM_POSITIVES)
        dataset = dataset if ranks_new_items else dataset.where(~is_new)
        contributions = self._select_retrievers(dataset)
        selected = [name for name, contribution in contributions.items() if contribution.used]
        unused = self._list_unused_features(dataset, selected)
        dataset = replace(dataset, features={name: row for name, row in dataset.features.items() if name not in unused})

        deficit = self._evaluate_retriever(dataset, best_model) - self._cross_validate(dataset, selected)
        if deficit.mean() > 2 * deficit.std() / len(deficit) ** 0.5:
            choice = f"ranks as {best_model} alone, because that beat the ranker"
            return self._create_ranker([best_model], {f"{best_model}.rank": 1}), TrainingResult(choice=choice)
        ranker = self._fit_boosted_ranker(dataset.where(dataset.get_source_mask(*selected, NEW_ITEMS)), selected)
        ranker.ranks_new_items = ranks_new_items
        return ranker, TrainingResult(choice=f"ranker fitted on {len(dataset):,} users", retrievers=contributions)

    def fit_new_item_weights(self, retrievers: list[str], last_fold: Fold, device: torch.device) -> dict[str, float]:
        """Return nothing if the folds up to `last_fold` have too few users with a hidden item."""
        model_name = select_behavior_model({name: self._model_classes[name] for name in retrievers})
        folds = list(Fold)[1 : last_fold + 1]
        parts = [part for fold in folds for part in self._collect_hidden_items(fold, model_name, device)]
        if sum(map(len, parts)) < MIN_USERS:
            return {}
        return ConditionalLogit(RankerDataset.concatenate(parts), self._spec.k).compute_weights()

    def _select_retrievers(self, dataset: RankerDataset) -> dict[str, RetrieverContribution]:
        """Backward elimination by NDCG at the candidate depth, which is less noisy than at `k`."""
        logit, selected = ConditionalLogit(dataset, self._spec.k), list(self._names)
        contributions: dict[str, RetrieverContribution] = {}

        def evaluate_subset(names: list[str]) -> float:
            ranker = self._create_ranker(names, logit.compute_weights(self._list_unused_features(dataset, names)))
            scores = dataset.compute_scores(ranker, dataset.get_source_mask(*names, NEW_ITEMS))
            return dataset.evaluate_scores(scores, self._options.candidates).sum()

        while len(selected) > 1:
            baseline = max(evaluate_subset(selected), 1e-9)
            for name in selected:
                ablated = evaluate_subset([other for other in selected if other != name])
                contributions[name] = RetrieverContribution(gain=1 - ablated / baseline)
            weakest = min(selected, key=lambda name: contributions[name].gain)
            if contributions[weakest].gain >= MIN_RETRIEVER_GAIN:
                return contributions
            contributions[weakest].used = False
            selected.remove(weakest)
        return contributions | {selected[0]: RetrieverContribution(gain=1)}

    def _cross_validate(self, dataset: RankerDataset, selected: list[str]) -> np.ndarray:
        """Return each user's out-of-fold NDCG under the linear part. With trees it would take ten times as long."""
        folds = ((hash_index(dataset.users) >> 16) % CROSS_VALIDATION_FOLDS)[dataset.gains.row_indices]
        scores, is_retrieved = np.full(len(folds), -np.inf), dataset.get_source_mask(*selected, NEW_ITEMS)
        for fold in np.unique(folds):
            logit = ConditionalLogit(dataset.where(is_retrieved & (folds != fold)), self._spec.k)
            ranker, mask = self._create_ranker(selected, logit.compute_weights()), is_retrieved & (folds == fold)
            scores[mask] = dataset.compute_scores(ranker, mask)[mask]
        return dataset.evaluate_scores(scores, self._spec.k)

    def _fit_boosted_ranker(self, dataset: RankerDataset, selected: list[str]) -> Ranker:
        weights, gains = ConditionalLogit(dataset, self._spec.k).compute_weights(), dataset.gains
        ranker = self._create_ranker(selected, weights)
        if not self._options.trees:
            return ranker
        label_gains, labels = np.unique(np.append(gains.values, 0), return_inverse=True)
        parameters = LIGHTGBM_PARAMETERS | {"label_gain": label_gains.tolist(), "seed": self._spec.seed % 2**31}
        parameters["num_leaves"] = min(max(MIN_LEAVES, len(dataset) // USERS_PER_LEAF), MAX_LEAVES)
        parameters["num_threads"] = torch.get_num_threads()
        linear_scores, inputs = dataset.compute_scores(ranker), np.stack(list(dataset.features.values())).T
        # lambdarank normalizes each user's gains, so without weights a view would count as much as a purchase.
        max_gains = np.maximum.reduceat(gains.values, gains.offsets[:-1])
        groups = {"group": gains.lengths, "weight": (max_gains / max_gains.mean())[gains.row_indices]}
        examples = lightgbm.Dataset(inputs, labels[:-1], init_score=linear_scores, params=parameters, **groups)
        trees = lightgbm.train(parameters, examples, self._options.trees).dump_model()["tree_info"]
        ranker.tree_ensemble = TreeEnsemble(trees=[Tree.from_lightgbm(tree["tree_structure"]) for tree in trees])
        return ranker

    def _evaluate_retriever(self, dataset: RankerDataset, name: str) -> np.ndarray:
        scores = np.where(dataset.get_source_mask(name), -dataset.ranks[name], -np.inf)
        return dataset.evaluate_scores(scores, self._spec.k)

    def _create_ranker(self, names: list[str], weights: dict[str, float], new_items: bool = False) -> Ranker:
        return Ranker(retrievers=names, depth=self._options.candidates, weights=weights, ranks_new_items=new_items)

    def _list_unused_features(self, dataset: RankerDataset, selected: list[str]) -> list[str]:
        prefixes = tuple(f"{name}." for name in self._names if name not in selected)
        return [name for name in dataset.features if name.startswith(prefixes)]
