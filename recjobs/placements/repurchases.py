"""The model of `buy_again`: which of a user's earlier purchases are due."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from recjobs.data.dataset import Dataset, Fold
from recjobs.data.histories import Histories
from recjobs.data.purchases import END_OF_TIME_US, Purchases
from recjobs.kernels.constraints import compute_match_mask
from recjobs.kernels.ragged import Ragged
from recjobs.placements.classifier import Classifier, Examples, train_classifiers
from recjobs.placements.repurchase_features import ItemStatistics, PurchaseSummary, compute_features
from recjobs.rank.model_bundle import ModelReference
from recjobs.rank.rule_index import RuleIndex
from recjobs.runtime import filesystem
from recjobs.train.spec import TrainingResult, TrainingSpec

TREE_COUNT = 100
WINDOW_COUNTS = {Fold.VALIDATION: 3, Fold.TEST: 1}  # the label windows that end with each fold
MAX_WINDOW_PAIRS, MAX_WINDOW_NEGATIVES = 1_000_000, 60_000


class Repurchases(NamedTuple):
    items: Ragged
    """Each user's list. The other arrays are aligned with its values."""
    scores: np.ndarray
    last_times_us: np.ndarray
    due_times_us: np.ndarray


class RepurchaseScorer:
    def __init__(self, model: ModelReference) -> None:
        self._catalog, self._window_us = model.get_catalog(), model.dataset.split.window_us
        self._rule_index = RuleIndex(self._catalog)
        self._classifier = Classifier.load(model.name, model.dataset, model.last_fold)
        path = model.dataset.get_model_path(model.name, model.last_fold, "safetensors")
        self._statistics = ItemStatistics(safetensors.numpy.load(filesystem.read_bytes(path)))

    def rank_purchases(self, users: Histories, purchases: Purchases, n: int, now_us: int) -> tuple[Repurchases, Ragged]:
        """Return the top `n` that the rules allow: by the model, and by the baseline, which is the decayed count.

        `purchases` are the result of `select_period`. Of `users`, only the columns of the rules are read.
        """
        summary, pairs = PurchaseSummary(purchases, now_us, self._window_us), purchases.pairs
        allowed = Ragged(pairs.offsets, np.arange(len(pairs.values))).where(self._find_allowed(users, pairs))
        features = {
            name: values[allowed.values] for name, values in compute_features(summary, self._statistics).items()
        }
        items, last_times_us = pairs.values[allowed.values], summary.select_last(purchases.times)[allowed.values]
        values = 1 if self._catalog.rules.values is None else self._catalog.rules.values[items]
        scores = (self._classifier.predict_probabilities(features) * values).astype(np.float32)
        top, baseline = (allowed.locate_top(one, n) for one in (scores, np.exp(features["count_8"]) * values))
        due_times_us = last_times_us + (np.exp(features["interval"]) * self._window_us).astype(np.int64)
        columns = (column[top.values] for column in (scores, last_times_us, due_times_us))
        return Repurchases(Ragged(top.offsets, items[top.values]), *columns), Ragged(
            baseline.offsets, items[baseline.values]
        )

    def _find_allowed(self, users: Histories, pairs: Ragged) -> np.ndarray:
        rows, items = pairs.row_indices, pairs.values.clip(max=len(self._catalog) - 1)
        is_blocked = Ragged.empty(len(users)).union(users.blocked).contains(rows, pairs.values)
        is_match = compute_match_mask(self._rule_index.build_filters(users), rows, items)
        return (items == pairs.values) & self._catalog.eligible[items] & is_match & ~is_blocked


def train_repurchases(spec: TrainingSpec) -> TrainingResult:
    """The examples are the pairs before a cutoff, of the users who repeat any of them in the window after it."""
    dataset, split, rng = spec.dataset, spec.dataset.split, np.random.default_rng(spec.seed)
    folds = [Fold.TEST] if spec.warm_start else list(Fold)[1 : spec.last_fold + 1]
    cutoffs = {
        fold: [split.get_end_us(fold) - i * split.window_us for i in range(1, 1 + WINDOW_COUNTS[fold])]
        for fold in ([] if spec.warm_start else folds)
    }
    ends = {fold: END_OF_TIME_US if fold == Fold.TEST else split.get_end_us(fold) for fold in folds}
    statistics = _aggregate_statistics(
        dataset, {*ends.values(), *(time for times in cutoffs.values() for time in times)}
    )
    for fold, end_us in ends.items():
        path = dataset.get_model_path(spec.name, fold, "safetensors")
        filesystem.write_bytes(path, safetensors.numpy.save(statistics[end_us].sums))

    def collect_examples(fold: Fold) -> Iterator[Examples]:
        for cutoff_us in cutoffs[fold]:
            total_pairs = statistics[cutoff_us].sums["buyers"].sum()
            shard_count = int(np.ceil(len(dataset.shards) * min(1, MAX_WINDOW_PAIRS / max(total_pairs, 1))))
            for purchases in map(dataset.read_purchases, dataset.shards[:shard_count]):
                earlier = purchases.select_period(None, cutoff_us)
                later, pairs = purchases.select_period(cutoff_us, cutoff_us + split.window_us), earlier.pairs
                labels = later.pairs.contains(pairs.row_indices, pairs.values)
                weights = (pairs.sum_rows(labels) > 0)[pairs.row_indices]
                features = compute_features(PurchaseSummary(earlier, cutoff_us, split.window_us), statistics[cutoff_us])
                rate = MAX_WINDOW_NEGATIVES / max(1, shard_count * weights.sum())
                yield Examples.sample(features, labels, weights, rate, rng)

    return train_classifiers(spec, collect_examples, TREE_COUNT)


def _aggregate_statistics(dataset: Dataset, cutoffs_us: set[int]) -> dict[int, ItemStatistics]:
    """One pass over the shards serves all cutoffs."""
    statistics, split = (
        {cutoff: ItemStatistics.create_empty(dataset.item_count) for cutoff in cutoffs_us},
        dataset.split,
    )
    for purchases in map(dataset.read_purchases, dataset.shards):
        for cutoff_us, sums in statistics.items():
            now_us = min(cutoff_us, split.ends_us[Fold.TEST])
            sums.add_purchases(PurchaseSummary(purchases.select_period(None, cutoff_us), now_us, split.window_us))
    return statistics
