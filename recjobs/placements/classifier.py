"""Estimates the probability of a pair, such as a user and an item: a logistic regression plus boosted trees."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import lightgbm
import numpy as np
import torch
from pydantic import BaseModel
from scipy.special import expit, logit

from recjobs.data.dataset import Dataset, Fold
from recjobs.errors import GateError, InputError
from recjobs.kernels.tree_ensemble import EnsembleKernel
from recjobs.rank.ranker import Tree
from recjobs.rank.ranker_trainer import LIGHTGBM_PARAMETERS
from recjobs.runtime import filesystem
from recjobs.runtime.worker import CPU
from recjobs.train.spec import TrainingResult, TrainingSpec

PRIOR = "prior"
"""The feature that holds a fixed estimate of the log-odds. With too few positives, it alone orders the pairs."""
MIN_POSITIVES = 200
MIN_TREE_POSITIVES = 2000
L2_PENALTY = 100  # on the weights of standardized features
_BLOCK_ROWS = 2**14  # the features of one block fit in the CPU cache

type Features = dict[str, np.ndarray]  # one value for each pair. The names are stored, so a rename needs a migration.


@dataclass(frozen=True)
class Examples:
    features: Features
    labels: np.ndarray
    """From 0 to 1: the share of a row's weight that is positive."""
    weights: np.ndarray

    @classmethod
    def concatenate(cls, parts: Iterable[Self]) -> Self:
        if not (parts := list(parts)):
            return cls({}, np.zeros(0), np.zeros(0))
        features = {name: np.concatenate([part.features[name] for part in parts]) for name in parts[0].features}
        labels, weights = zip(*((part.labels, part.weights) for part in parts), strict=True)
        return cls(features, np.concatenate(labels), np.concatenate(weights))

    @classmethod
    def sample(
        cls, features: Features, labels: np.ndarray, weights: np.ndarray, rate: float, rng: np.random.Generator
    ) -> Self:
        """Keep all positives and `rate` of the negatives, whose weights grow so that probabilities are unchanged.

        `features` and `weights` broadcast to the shape of `labels`. Pairs of weight 0 are dropped.
        """
        weights = weights / np.where(labels > 0, 1, min(rate, 1))
        rows = np.nonzero((weights > 0) & ((labels > 0) | (rng.random(labels.shape) < rate)))
        kept = {
            name: np.broadcast_to(values, labels.shape)[rows].astype(np.float32) for name, values in features.items()
        }
        return cls(kept, labels[rows].astype(np.float32), weights[rows])


class Classifier(BaseModel):
    weights: dict[str, float] = {PRIOR: 1}  # the inputs of `trees` are these features, in this order
    intercept: float = 0
    trees: list[Tree] = []
    positive_count: int = 0

    @classmethod
    def fit(cls, examples: Examples, tree_count: int, seed: int) -> Self:
        labels, positive_count = examples.labels, int(np.count_nonzero(examples.labels))
        if min(positive_count, int(np.count_nonzero(labels < 1))) < MIN_POSITIVES:
            return cls(positive_count=positive_count)
        weights = examples.weights / (examples.weights * labels)[labels > 0].mean()
        inputs, trees = np.stack(list(examples.features.values())), []
        slopes, intercept = _fit_logistic_regression(inputs, labels, weights)
        if positive_count >= MIN_TREE_POSITIVES:
            parameters = LIGHTGBM_PARAMETERS | {"objective": "cross_entropy", "seed": seed % 2**31}
            parameters["num_threads"] = torch.get_num_threads()
            scores = slopes.astype(np.float32) @ inputs + intercept
            rows = lightgbm.Dataset(inputs.T, labels, weight=weights, init_score=scores, params=parameters)
            trees = lightgbm.train(parameters, rows, tree_count).dump_model()["tree_info"]
        return cls(
            weights=dict(zip(examples.features, slopes.tolist(), strict=True)),
            intercept=intercept,
            trees=[Tree.from_lightgbm(tree["tree_structure"]) for tree in trees],
            positive_count=positive_count,
        )

    def predict_probabilities(self, features: Features) -> np.ndarray:
        """Return an array of the shape of `features[PRIOR]`, to which the other features broadcast."""
        if unknown := sorted(self.weights.keys() - features.keys()):
            raise InputError(
                f"A model uses unknown features: {', '.join(unknown)}. Retrain it with recjobs run --cold."
            )
        inputs = [torch.from_numpy(np.asarray(features[name], np.float32)) for name in self.weights]
        scores = self._kernel.compute_scores(inputs, torch.ones(features[PRIOR].shape, dtype=torch.bool)).numpy()
        if not np.isfinite(scores).all():
            raise GateError("A classifier produced a NaN or infinite score.")
        return expit(scores + self.intercept).astype(np.float32)

    def describe(self) -> str:
        if len(self.weights) == 1:
            return f"ranked by a fixed formula, because a model needs {MIN_POSITIVES} positive and negative examples"
        return f"model fitted on {self.positive_count:,} positive examples"

    def save(self, name: str, dataset: Dataset, last_fold: Fold) -> None:
        filesystem.write_bytes(dataset.get_model_path(name, last_fold, "json"), self.model_dump_json().encode())

    @classmethod
    def load(cls, name: str, dataset: Dataset, last_fold: Fold) -> Self:
        return cls.model_validate_json(filesystem.read_bytes(dataset.get_model_path(name, last_fold, "json")))

    @cached_property
    def _kernel(self) -> EnsembleKernel:
        return EnsembleKernel(list(self.weights.values()), [(tree.splits, tree.leaves) for tree in self.trees], CPU)


def train_classifiers(
    spec: TrainingSpec, collect_examples: Callable[[Fold], Iterable[Examples]], tree_count: int
) -> TrainingResult:
    """Save a classifier for each fold after TRAIN, fitted on the examples that it and the earlier folds label.

    As with the blend's ranker, the one for VALIDATION is evaluated, the one for TEST is published, and a warm run
    keeps that of the previous run.
    """
    if spec.warm_start:
        (classifier := Classifier.load(spec.name, spec.warm_start, Fold.TEST)).save(spec.name, spec.dataset, Fold.TEST)
        return TrainingResult(choice=classifier.describe())
    parts: list[Examples] = []
    for fold in list(Fold)[1 : spec.last_fold + 1]:
        parts += collect_examples(fold)
        classifier = Classifier.fit(Examples.concatenate(parts), tree_count, spec.seed)
        classifier.save(spec.name, spec.dataset, fold)
    return TrainingResult(choice=classifier.describe())


def _fit_logistic_regression(inputs: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the slopes of `inputs` [features, rows] and the intercept, by Newton's method."""
    means, scales = inputs.mean(1, np.float64), inputs.std(1, np.float64) + 1e-3
    standardized = np.ones((len(inputs) + 1, len(labels)), np.float32)
    standardized[:-1] = (inputs - means[:, None].astype(np.float32)) / scales[:, None].astype(np.float32)
    penalties, parameters = np.append(np.full(len(inputs), L2_PENALTY), 1e-6), np.zeros(len(standardized))
    parameters[-1] = logit(np.average(labels, weights=weights))
    for _ in range(15):
        hessian, gradient = np.diag(penalties), -penalties * parameters
        for start in range(0, len(labels), _BLOCK_ROWS):
            block = standardized[:, (rows := slice(start, start + _BLOCK_ROWS))]
            probabilities = expit(parameters.astype(np.float32) @ block)
            hessian += (block * (weights[rows] * probabilities * (1 - probabilities)).astype(np.float32)) @ block.T
            gradient += block @ (weights[rows] * (labels[rows] - probabilities)).astype(np.float32)
        step = np.linalg.solve(hessian, gradient)
        parameters += step / max(1, 1.5 * (step.astype(np.float32) @ standardized).std())  # damped against overshoot
        if abs(step).max() < 0.005:
            break
    return parameters[:-1] / scales, float(parameters[-1] - parameters[:-1] @ (means / scales))
