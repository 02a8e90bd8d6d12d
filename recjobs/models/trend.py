"""Corrects scores for popularity, which drifts faster than preferences. Validation selects the correction's weight."""

import numpy as np

from recjobs.data.catalog import HALF_LIVES, TRAINING_HALF_LIFE, Catalog

WEIGHTS = (0.5, 1.0, 0.0)
CHOICES = [f"trend weight {weight:g}" for weight in WEIGHTS]


def compute_offsets(catalog: Catalog, choice: int, *, time_decayed: bool) -> np.ndarray:
    """Return [items]: the weighted log ratio of each item's current popularity to its popularity in the training data.

    `time_decayed` is whether training favored recent events, as `BatchSampler` does, or weighted all equally.
    """
    current = catalog.trends[HALF_LIVES.index(0.25)]
    training = catalog.trends[HALF_LIVES.index(TRAINING_HALF_LIFE)] if time_decayed else catalog.counts
    expected = training * current.sum() / max(training.sum(), 1e-9)
    return (WEIGHTS[choice % len(WEIGHTS)] * np.log((current + 1) / (expected + 1))).astype(np.float32)
