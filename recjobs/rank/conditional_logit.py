"""The linear part of a ranker."""

import numpy as np

from recjobs.metrics import compute_ideal_dcg
from recjobs.rank.ranker_dataset import RankerDataset

L2_PENALTY = 100  # on the weights of standardized features
_BLOCK_USERS = 64  # the features of one block fit in the CPU cache


class ConditionalLogit:
    """Fitted by Newton's method: each positive is a choice among its user's candidates."""

    def __init__(self, dataset: RankerDataset, k: int) -> None:
        self._names, gains = list(dataset.features), dataset.gains
        rows, starts, size = gains.row_indices, gains.offsets[:-1], len(self._names)
        inputs, self._scales = np.empty((size, len(rows)), np.float32), np.empty(size)
        for i, values in enumerate(dataset.features.values()):
            centered = values - (np.add.reduceat(values, starts) / gains.lengths).astype(np.float32)[rows]
            self._scales[i] = centered.std() + 1e-3
            inputs[i] = centered / self._scales[i]
        ideal_dcg = compute_ideal_dcg(dataset.relevant_counts, k)  # positives are weighted as in NDCG@k
        targets = (gains.values / gains.values[gains.values > 0].mean() / ideal_dcg[rows]).astype(np.float32)
        totals, observed, self._weights = np.add.reduceat(targets, starts), inputs @ targets, np.zeros(size)
        for _ in range(15):
            scores = self._weights.astype(np.float32) @ inputs
            predictions = np.exp(scores - np.maximum.reduceat(scores, starts)[rows])
            predictions *= (totals / np.add.reduceat(predictions, starts))[rows]
            self._hessian, gradient = L2_PENALTY * np.eye(size), observed - L2_PENALTY * self._weights
            for start in range(0, len(gains), _BLOCK_USERS):
                offsets = gains.offsets[start : start + _BLOCK_USERS + 1]
                block = inputs[:, offsets[0] : offsets[-1]]
                expected = block * predictions[offsets[0] : offsets[-1]]
                sums = np.add.reduceat(expected, offsets[:-1] - offsets[0], 1)
                self._hessian += expected @ block.T - (sums / totals[start : start + _BLOCK_USERS]) @ sums.T
                gradient -= sums.sum(1)
            step = np.linalg.solve(self._hessian, gradient)
            self._weights += step / max(1, 1.5 * (step.astype(np.float32) @ inputs).std())  # damped against overshoot
            if abs(step).max() < 0.005:
                break

    def compute_weights(self, excluded: list[str] | None = None) -> dict[str, float]:
        """Return weights by feature name, corrected to second order for the removal of the `excluded` features."""
        kept = np.array([name not in (excluded or []) for name in self._names])
        gradient = self._hessian[kept][:, ~kept] @ self._weights[~kept]
        weights = (self._weights[kept] + np.linalg.solve(self._hessian[kept][:, kept], gradient)) / self._scales[kept]
        return dict(zip(np.array(self._names)[kept].tolist(), weights.tolist(), strict=True))
