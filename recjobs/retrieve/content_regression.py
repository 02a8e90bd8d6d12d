"""The map from content to behavior: a ridge regression of a model's item vectors on the items' content vectors."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from recjobs.data.content import ItemContent

MAX_EXAMPLES, L2_PENALTY, SOLVER_STEPS = 30_000, 0.3, 12


@dataclass(frozen=True)
class ContentRegression:
    """It is fitted when a model is loaded, so it is not stored, and it follows edits of the `items` table."""

    content: ItemContent
    tokens: np.ndarray
    """The columns of `content.vectors` that the examples have."""
    weights: np.ndarray
    """[tokens, d]"""
    intercept: np.ndarray

    @classmethod
    def fit(cls, content: ItemContent, item_vectors: np.ndarray, examples: np.ndarray) -> Self:
        """Use the first `MAX_EXAMPLES` of the item indices `examples`."""
        inputs, targets = content.vectors[examples[:MAX_EXAMPLES]], item_vectors[examples[:MAX_EXAMPLES]]
        tokens, mean = np.unique(inputs.indices), (targets.sum(0, np.float64) / max(1, len(targets))).astype(np.float32)
        return cls(content, tokens, _solve_ridge(inputs[:, tokens], targets - mean), mean)

    def predict(self, items: np.ndarray) -> np.ndarray:
        return self.intercept + self.content.vectors[items][:, self.tokens] @ self.weights


def _solve_ridge(inputs: csr_array, targets: np.ndarray) -> np.ndarray:
    """Conjugate gradients on the dual, as there are fewer examples than tokens. scipy solves one column at a time."""
    transposed, duals = inputs.T.tocsr(), np.zeros_like(targets)
    residuals, directions, errors = targets, targets, np.square(targets).sum(0)
    for _ in range(SOLVER_STEPS):
        products = inputs @ (transposed @ directions) + L2_PENALTY * directions
        steps = errors / ((directions * products).sum(0) + 1e-30)
        duals, residuals = duals + steps * directions, residuals - steps * products
        previous_errors, errors = errors, np.square(residuals).sum(0)
        directions = residuals + errors / (previous_errors + 1e-30) * directions
    return transposed @ duals
