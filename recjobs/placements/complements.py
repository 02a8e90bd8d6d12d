"""The model of `bought_together`: the probability that a basket with an anchor item holds another item."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags_array

from recjobs.data.baskets import Baskets
from recjobs.data.dataset import Fold
from recjobs.kernels.ragged import Ragged
from recjobs.kernels.sparse_matrix import SparseMatrix
from recjobs.metrics import compute_ideal_dcg
from recjobs.placements.basket_features import BasketIndex, SparseProduct
from recjobs.placements.classifier import Classifier, Examples, train_classifiers
from recjobs.rank.model_bundle import ModelReference
from recjobs.retrieve.retrievers import ModelRetriever
from recjobs.runtime.worker import CPU
from recjobs.train.spec import TrainingResult, TrainingSpec

TREE_COUNT = 40
CANDIDATE_DEPTH = 30
TRAINING_ANCHORS = 2000  # about that many for each cutoff, sampled by their number of baskets
MAX_TEST_QUERIES = 20_000


class Complements(NamedTuple):
    items: Ragged
    """Each anchor's list. The other arrays are aligned with its values."""
    scores: np.ndarray
    basket_counts: np.ndarray


class ComplementScorer:
    def __init__(self, model: ModelReference) -> None:
        self.catalog, baskets = model.get_catalog(), Baskets.read(model.dataset)
        baskets = baskets.where(baskets.folds <= model.last_fold)
        self.index = BasketIndex(baskets, self.catalog, model.dataset.split.ends_us[model.last_fold])
        self._classifier = Classifier.load(model.name, model.dataset, model.last_fold)

    def rank_items(self, anchors: np.ndarray, n: int) -> Complements:
        candidates = self.index.generate_candidates(anchors, max(n, CANDIDATE_DEPTH))
        items = Ragged.from_padded(candidates.numpy())
        scores = self._classifier.predict_probabilities(self.index.compute_features(anchors, candidates))
        if self.catalog.rules.values is not None:
            scores = (scores * self.catalog.rules.values[items.values]).astype(np.float32)
        top = items.locate_top(scores, n)
        counts = self.index.cooccurrence.compute_entries(anchors, candidates)[candidates.numpy() >= 0]
        return Complements(
            Ragged(top.offsets, items.values[top.values]), scores[top.values], counts[top.values].astype(np.int64)
        )

    def rank_with_fallback(self, anchors: np.ndarray, n: int, similarity_model: ModelReference | None) -> Complements:
        """An anchor that has never shared a basket gets scores of 0, and its similar items if it has any."""
        lists, has_cooccurrences = self.rank_items(anchors, n), self.index.has_cooccurrences[anchors]
        lists.scores[~has_cooccurrences[lists.items.row_indices]] = 0
        rows = np.flatnonzero(~has_cooccurrences)
        if not similarity_model or not len(rows := rows[self.catalog.known_mask[anchors[rows]]]):
            return lists
        retriever = similarity_model.get_pipeline().get_retriever(ModelRetriever)  # type: ignore[type-abstract]
        depth = n + int(self.index.is_ubiquitous.sum())
        similar = Ragged.from_padded(retriever.find_similar_items(anchors[rows], depth)[0])
        similar = similar.where(self.index.is_allowed[similar.values])
        similar, items = similar.where(similar.positions < n), lists.items.to_padded(n)
        is_replaced = np.isin(np.arange(len(anchors)), rows[similar.lengths > 0])
        columns = np.zeros((2, *items.shape))
        columns[:, items >= 0] = np.stack([lists.scores, lists.basket_counts]) * ~is_replaced[lists.items.row_indices]
        items[is_replaced] = similar.to_padded(n)[similar.lengths > 0]
        scores, counts = columns[:, items >= 0]
        return Complements(Ragged.from_padded(items), scores.astype(np.float32), counts.astype(np.int64))

    def build_test_queries(self, baskets: Baskets) -> tuple[np.ndarray, Ragged]:
        """Return a sample of the lines of `baskets` as anchors, and for each its basket's other allowed items."""
        lines, allowed = (
            baskets.keep_items(mask).items for mask in (self.index.has_cooccurrences, self.index.is_allowed)
        )
        sample = np.sort(np.random.default_rng(0).permutation(len(lines.values))[:MAX_TEST_QUERIES])
        anchors, truth = lines.values[sample], allowed.take(lines.row_indices[sample])
        truth = truth.where(truth.values != anchors[truth.row_indices])
        rows = np.flatnonzero(truth.lengths)
        return anchors[rows], truth.take(rows)


def train_complements(spec: TrainingSpec) -> TrainingResult:
    """Baskets drift within a window, so in a time split each half of a fold labels examples of its own."""
    dataset, rng = spec.dataset, np.random.default_rng(spec.seed)

    def collect_examples(fold: Fold) -> Iterator[Examples]:
        baskets, catalog, split = Baskets.read(dataset), dataset.read_catalog(Fold(fold - 1)), dataset.split
        catalog = replace(catalog, eligible=np.ones(len(catalog), bool))  # the rules may change without training
        start_us, middle_us = split.ends_us[fold - 1], (split.ends_us[fold - 1] + split.ends_us[fold]) // 2
        is_earlier, is_late = baskets.folds < fold, (baskets.times >= middle_us) & (split.kind == "time")
        first_half, second_half = ((baskets.folds == fold) & mask for mask in (~is_late, is_late))
        halves = (start_us, is_earlier, first_half), (middle_us, is_earlier | first_half, second_half)
        for now_us, is_known, is_label in halves:
            if is_known.any() and is_label.any():
                index = BasketIndex(baskets.where(is_known), catalog, now_us)
                yield _label_candidates(index, baskets.where(is_label), rng)

    return train_classifiers(spec, collect_examples, TREE_COUNT)


def _label_candidates(index: BasketIndex, baskets: Baskets, rng: np.random.Generator) -> Examples:
    """A label is the share of the anchor's `baskets` that hold the candidate, each weighted as in NDCG@10."""
    baskets = baskets.where(baskets.items.lengths > 1)
    matrix = baskets.items.to_matrix(len(index.is_allowed))
    by_item = csr_array(matrix.T @ diags_array(1 / compute_ideal_dcg(baskets.items.lengths - 1, 10)))
    totals = by_item.sum(1) * index.has_cooccurrences
    rates = np.minimum(1, 1.5 * TRAINING_ANCHORS * totals / max(totals.sum(), 1e-9))
    rates = rates if np.count_nonzero(totals) > TRAINING_ANCHORS else np.sign(totals)
    anchors = np.flatnonzero(rng.random(len(rates)) < rates)
    candidates = index.generate_candidates(anchors, CANDIDATE_DEPTH)
    mask = candidates.numpy() >= 0
    hits = SparseProduct(by_item, SparseMatrix.from_scipy(matrix, CPU)).compute_entries(anchors, candidates)[mask]
    anchors_by_pair = np.repeat(anchors, mask.sum(1))
    labels, weights = (hits / totals[anchors_by_pair]).clip(max=1), totals[anchors_by_pair] / rates[anchors_by_pair]
    return Examples.sample(index.compute_features(anchors, candidates), labels, weights, 0.3, rng)
