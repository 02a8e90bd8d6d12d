"""The model of `audiences`: the probability that a user buys an item for the first time in the next window."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from recjobs.data import committed_files
from recjobs.data.catalog import HALF_LIVES
from recjobs.data.dataset import Fold, Shard, Split
from recjobs.data.histories import Histories
from recjobs.data.purchases import END_OF_TIME_US, Purchases
from recjobs.kernels.constraints import compute_match_mask
from recjobs.kernels.ragged import Ragged
from recjobs.placements.audience_features import AudienceFeatureCollector, sort_by_trend
from recjobs.placements.classifier import Classifier, Examples, train_classifiers
from recjobs.placements.item_regression import ItemRegression
from recjobs.placements.user_items import compute_ages
from recjobs.rank.model_bundle import ModelReference
from recjobs.rank.rule_index import RuleIndex
from recjobs.retrieve.retrievers import EmbeddingRetriever
from recjobs.train.spec import TrainingResult, TrainingSpec

TREE_COUNT = 10  # more would memorize the few users who are active in two windows
SCORED_ITEMS, MAX_SCORED_ITEMS_PER_AUDIENCE = 2000, 50  # each audience has at least one
TRAINING_ITEMS = 300  # that many trending items, and as many others
MAX_TRAINING_BUYERS = 3000  # for each fold, checked after each shard; and about as many other users
NEGATIVE_RATE = 0.1
BASELINE_HALF_LIFE = 4  # in holdout windows
_MAX_BATCH_PAIRS = 2**19


class AudienceScorer:
    """`directory` has a row of `audience_index` and `item_index` for each item of each audience.

    An audience's score is the sum of the probabilities of its most trending eligible items.
    """

    def __init__(self, model: ModelReference, directory: str, retriever_names: tuple[str, ...]) -> None:
        self._pipeline = replace(model, name="trending").get_pipeline()
        self._catalog = catalog = self._pipeline.catalog
        table = committed_files.read_table(committed_files.list_urls(directory))
        audiences, items = (table[name].to_numpy() for name in ("audience_index", "item_index"))
        self.audience_count, is_present = int(audiences.max()) + 1, items < len(catalog)
        entries = np.ones(is_present.sum(), np.float32), (audiences[is_present], items[is_present])
        members = csr_array(entries, (self.audience_count, len(catalog)))
        members.sort_indices()
        self._memberships = csr_array(members.T)
        eligible = Ragged(members.indptr, members.indices).where(catalog.eligible[members.indices])
        count = int(np.clip(SCORED_ITEMS // self.audience_count, 1, MAX_SCORED_ITEMS_PER_AUDIENCE))
        top = eligible.locate_top(catalog.get_popularity(HALF_LIVES.index(1))[eligible.values], count)
        self._items, columns = np.unique(eligible.values[top.values], return_inverse=True)
        self._scored_members = Ragged(top.offsets, columns).to_matrix(len(self._items))
        self._collector = _create_collector(model, retriever_names, self._items)
        self._classifier = Classifier.load(model.name, model.dataset, model.last_fold)
        self._rule_index = RuleIndex(catalog)

    def score_users(self, users: Histories, bought: Ragged) -> np.ndarray:
        """Return [users, audiences], with -1 where the rules or the user's `bought` items exclude the pair."""
        parts = users.split(max(1, _MAX_BATCH_PAIRS // max(1, len(self._items))))
        scores = np.vstack([self._score_items(part) for part in parts])
        totals, has_match = ((self._scored_members @ one.T).T for one in (scores.clip(min=0), np.float32(scores >= 0)))
        is_excluded = self.find_audiences(self._pipeline.upload(users).seen.to_ragged()) | self.find_audiences(bought)
        return np.where((has_match > 0) & ~is_excluded & (users.items.lengths > 0)[:, None], totals, np.float32(-1))

    def score_activity(self, users: Histories) -> np.ndarray:
        """Return the baseline's score of each user: the decayed count of positive events."""
        ages = compute_ages(users.times, self._catalog)
        return users.items.sum_rows((users.weights > 0) * np.exp2(-ages / BASELINE_HALF_LIFE)).astype(np.float32)

    def find_audiences(self, items: Ragged) -> np.ndarray:
        """Return [rows, audiences]: whether the row has any item of the audience."""
        return (items.to_matrix(len(self._catalog)) @ self._memberships).toarray() > 0

    def _score_items(self, users: Histories) -> np.ndarray:
        probabilities = self._classifier.predict_probabilities(self._collector.collect_features(users))
        rows, items = np.repeat(np.arange(len(users)), len(self._items)), np.tile(self._items, len(users))
        is_match = compute_match_mask(self._rule_index.build_filters(users), rows, items)
        return np.where(is_match.reshape(probabilities.shape), probabilities, np.float32(-1))


def list_bought_items(shard: Shard, purchases: Purchases, split: Split, last_fold: Fold) -> Ragged:
    """Return each user's items that were bought up to `last_fold`, in any kind of split."""
    is_bounded = split.kind == "time" and last_fold < Fold.TEST
    pairs = purchases.select_period(None, split.ends_us[last_fold] if is_bounded else END_OF_TIME_US).pairs
    return pairs.where(shard.get_histories(last_fold).seen.contains(pairs.row_indices, pairs.values))


def train_audiences(spec: TrainingSpec) -> TrainingResult:
    """The examples pair users with a sample of the catalog, so the chosen items can change without training."""
    dataset, rng = spec.dataset, np.random.default_rng(spec.seed)
    for fold in [Fold.TEST] if spec.warm_start else list(Fold)[: spec.last_fold + 1]:
        regression = ItemRegression.fit(dataset.iterate_histories(fold), dataset.read_catalog(fold))
        regression.save(dataset.get_model_path(spec.name, fold, "safetensors"))

    def collect_examples(fold: Fold) -> Iterator[Examples]:
        model, buyer_count = ModelReference(spec.name, dataset, Fold(fold - 1)), 0
        catalog = model.get_catalog()
        trending, others = np.split(sort_by_trend(catalog, catalog.known_mask), [TRAINING_ITEMS])
        keys = rng.exponential(size=len(others)) / np.sqrt(catalog.counts[others])  # samples by the square root
        items = np.sort(np.append(trending, others[np.argsort(keys)[:TRAINING_ITEMS]]))
        collector = _create_collector(model, spec.retrievers, items)
        for shard_index in dataset.shards:
            shard, purchases = dataset.read_shard(shard_index), dataset.read_purchases(shard_index)
            users, bought = (
                shard.get_histories(model.last_fold),
                list_bought_items(shard, purchases, dataset.split, fold),
            )
            seen = users.seen.to_matrix(len(catalog))[:, items]
            labels = bought.to_matrix(len(catalog))[:, items] > seen
            has_history = users.items.lengths > 0
            is_buyer = (labels.sum(1) > 0) & has_history
            rates = np.where(is_buyer, min(1, MAX_TRAINING_BUYERS / max(1, is_buyer.sum())), 0)
            rates = np.where(is_buyer, rates, min(1, max(50, rates.sum()) / len(users))) * has_history
            sample = np.flatnonzero(rng.random(len(users)) < rates)
            for rows in np.array_split(sample, 1 + len(sample) * len(items) // _MAX_BATCH_PAIRS) if len(sample) else ():
                weights = (1 - seen[rows].toarray()) / rates[rows, None]
                features = collector.collect_features(users.take(rows))
                yield Examples.sample(features, labels[rows].toarray(), weights, NEGATIVE_RATE, rng)
            if (buyer_count := buyer_count + is_buyer.sum()) >= MAX_TRAINING_BUYERS:
                return

    return train_classifiers(spec, collect_examples, TREE_COUNT)


def _create_collector(
    model: ModelReference, retriever_names: tuple[str, ...], items: np.ndarray
) -> AudienceFeatureCollector:
    retrievers = {
        name: replace(model, name=name).get_pipeline().get_retriever(EmbeddingRetriever) for name in retriever_names
    }
    regression = ItemRegression.load(model.dataset.get_model_path(model.name, model.last_fold, "safetensors"))
    return AudienceFeatureCollector(items, model.get_catalog(), retrievers, regression)
