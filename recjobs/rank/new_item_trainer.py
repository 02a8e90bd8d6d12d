"""Fits the weights of `NewItemRetriever`. Few items launch in a window, so items with a hidden history stand in."""

from dataclasses import replace

import numpy as np
import torch

from recjobs.data.dataset import Dataset, Fold, hash_index
from recjobs.kernels.constraints import UNCONSTRAINED, ItemLabels
from recjobs.kernels.ragged import Ragged
from recjobs.models.serialization import load_model
from recjobs.rank.ranker_dataset import RankerDataset
from recjobs.retrieve.cached_histories import CachedHistories
from recjobs.retrieve.content import ContentIndex
from recjobs.retrieve.new_items import MIN_DEPTH, NewItemRetriever
from recjobs.retrieve.retrievers import EmbeddingRetriever

HIDDEN_ONE_IN = 5  # of the items; another fifth in each fold
MAX_USERS, _BATCH_USERS = 3000, 1000  # per fold, checked after each batch


def collect_hidden_items(
    dataset: Dataset, fold: Fold, model_name: str | None, device: torch.device
) -> list[RankerDataset]:
    """Return hidden items as candidates, labeled by the positive events in `fold`.

    They are removed from every history and from the regression of the vectors of `model_name`.
    """
    catalog = dataset.read_catalog(last_fold := Fold(fold - 1))
    is_hidden = (hash_index(np.arange(len(catalog))) >> 16) % HIDDEN_ONE_IN == fold
    is_hidden &= catalog.known_mask & catalog.content.present_mask
    if not is_hidden.any():
        return []
    catalog = replace(catalog, trained_mask=catalog.known_mask & ~is_hidden, eligible=is_hidden)
    model = load_model(model_name, dataset, last_fold, catalog).to(device) if model_name else None
    behavior = EmbeddingRetriever(model, ItemLabels()) if model else None  # type: ignore[arg-type]
    retriever, batches, user_count = NewItemRetriever(ContentIndex(catalog, device), behavior, ItemLabels()), [], 0
    for shard in map(dataset.read_shard, dataset.shards):
        users, events = shard.get_histories(last_fold), shard.get_histories(fold)
        users = users.where(~is_hidden[users.items.values], ~is_hidden[users.seen.values])
        is_label = (events.folds == fold) & (events.weights > 0) & is_hidden[events.items.values]
        truth = Ragged.empty(len(users)).union(events.items.where(is_label))
        rows = np.flatnonzero((truth.lengths > 0) & (users.items.lengths > 0))
        for start in range(0, len(rows), _BATCH_USERS):
            part_rows = rows[start : start + _BATCH_USERS]
            part, part_truth = users.take(part_rows), truth.take(part_rows)
            tensors = CachedHistories.from_histories(part, device)
            items = retriever.collect_candidates(tensors, MIN_DEPTH, UNCONSTRAINED)
            features, gains = retriever.compute_features(tensors, items), np.ones(len(part_truth.values))
            batches.append(RankerDataset.from_candidates(items, {}, features, part.users, part_truth, gains))
            if (user_count := user_count + len(part)) >= MAX_USERS:
                return batches
    return batches
