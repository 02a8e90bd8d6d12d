"""Candidates and features for the items that share a basket with an anchor item.

Each signal is a product of two sparse matrices, [anchors, x] @ [x, items], whose rows are computed on demand.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array
from torch import Tensor

from recjobs.data.baskets import Baskets
from recjobs.data.catalog import Catalog
from recjobs.kernels.pair_scores import compute_product_entries, compute_sparse_dots
from recjobs.kernels.ragged import Ragged
from recjobs.kernels.ragged_tensor import RaggedTensor
from recjobs.kernels.sparse_matrix import SparseMatrix
from recjobs.kernels.sparse_top_k import Scaling, search_sparse_product
from recjobs.placements.classifier import PRIOR, Features
from recjobs.retrieve.candidates import union_lists
from recjobs.runtime.worker import CPU

HALF_LIVES = {"fast": 0.25, "recent": 1.5, "slow": 8}  # in holdout windows
UBIQUITOUS_SHARE = 0.5  # of the baskets; see `BasketIndex.is_ubiquitous`
PRIOR_BASKETS = 5  # the weight of similar and popular items in the prior, against the anchor's own baskets
MAX_BUYERS, MAX_BUYER_ITEMS, MAX_TOKEN_ITEMS = 100, 100, 50


@dataclass(frozen=True)
class SparseProduct:
    left: csr_array
    right: SparseMatrix

    def search(self, anchors: np.ndarray, k: int, columns: Scaling) -> tuple[Tensor, Tensor]:
        """Return the top `k` of each anchor's row, without the anchor."""
        excluded = RaggedTensor.from_ragged(Ragged.from_padded(anchors.astype(np.int32)[:, None]), CPU)
        rows = Scaling.from_norms(torch.ones(len(anchors)))
        return search_sparse_product(self._take_rows(anchors), self.right, rows, columns, excluded, k)

    def compute_entries(self, anchors: np.ndarray, items: Tensor) -> np.ndarray:
        return compute_product_entries(self._take_rows(anchors), self.right, items)[0].numpy()

    def _take_rows(self, anchors: np.ndarray) -> SparseMatrix:
        return SparseMatrix.from_scipy(self.left[anchors], CPU)


class BasketIndex:
    """The signals of `baskets`, as of `now_us`. `catalog` gives the attributes and the eligible items."""

    def __init__(self, baskets: Baskets, catalog: Catalog, now_us: int) -> None:
        self._baskets, self._catalog, self._matrix = baskets, catalog, baskets.items.to_matrix(len(catalog))
        self._by_item, self._lines = csr_array(self._matrix.T), SparseMatrix.from_scipy(self._matrix, CPU)
        ages = (now_us - baskets.times).clip(min=0) / (1e6 * catalog.window_seconds)
        self._decays = {name: np.exp2(-np.minimum(ages / half_life, 40)) for name, half_life in HALF_LIVES.items()}
        sizes = baskets.items.lengths
        # The weight falls with the size of a basket, and is 0 for a basket of one line.
        self._weights = {name: decay * (sizes > 1) / np.sqrt(1 + sizes / 20) for name, decay in self._decays.items()}
        self._weights["small"] = self._decays["slow"] * (sizes > 1) / (sizes - 1).clip(min=1)
        self._weights["large"] = self._decays["slow"] * (sizes > 1)
        self._totals = {name: self._by_item @ weights for name, weights in self._weights.items()}
        self._shares = {name: (self._totals[name] + 0.1) / (1 + self._weights[name].sum()) for name in HALF_LIVES}
        self.has_cooccurrences = self._totals["slow"] > 0
        """Whether an item has shared a basket with any other."""
        self.is_allowed = catalog.eligible & ~self.is_ubiquitous
        self._columns = Scaling.from_norms(torch.from_numpy(np.where(self.is_allowed, 1, np.inf)))

    @cached_property
    def is_ubiquitous(self) -> np.ndarray:
        """Items such as a bag or postage: in most baskets of several lines, and in twice as many as a typical item."""
        counts = self._by_item @ (is_multiline := self._baskets.items.lengths > 1).astype(np.float32)
        typical_count = np.median(counts[counts > 0]) if counts.any() else 0
        return counts > max(UBIQUITOUS_SHARE * is_multiline.sum(), 2 * typical_count, 20)

    @cached_property
    def cooccurrence(self) -> SparseProduct:
        """The number of baskets with both items."""
        return SparseProduct(self._by_item, self._lines)

    def retrieve_baseline(self, anchors: np.ndarray, k: int) -> np.ndarray:
        """Return the items that share most baskets with each anchor, with time decay, and then popular ones."""
        items = np.hstack([self._signals["large"].search(anchors, k, self._columns)[0], self._list_popular(anchors, k)])
        is_omitted = (items < 0) | np.tril(items[:, :, None] == items[:, None], -1).any(2)
        return Ragged.from_lengths((~is_omitted).sum(1), items[~is_omitted]).to_padded(2 * k + 1)[:, :k]

    def generate_candidates(self, anchors: np.ndarray, depth: int) -> Tensor:
        """Return [anchors, C], sorted and padded with -1. A row has at least `depth` items, if that many exist."""
        depths = {"slow": depth, "recent": depth // 2, "buyers": depth, "similar": depth // 2}
        lists = [self._signals[name].search(anchors, k, self._columns)[0] for name, k in depths.items()]
        return union_lists(torch.hstack([*lists, self._list_popular(anchors, depth)]))[0]

    def compute_features(self, anchors: np.ndarray, candidates: Tensor) -> Features:
        """Return one value for each of the `candidates` that is not padding, in row-major order."""
        mask = candidates.numpy() >= 0
        pair_anchors, items = np.repeat(anchors, mask.sum(1)), candidates.numpy()[mask]
        sums = {
            name: signal.compute_entries(anchors, candidates)[mask]
            for name, signal in self._signals.items()
            if name != "similar"
        }
        shares = {name: values[items] for name, values in self._shares.items()}
        totals = {name: values[pair_anchors] for name, values in self._totals.items()}
        confidences = {name: (sums[name] + 2 * shares[name]) / (totals[name] + 2) for name in HALF_LIVES}
        vectors = self._attribute_vectors
        dots = compute_sparse_dots(SparseMatrix.from_scipy(vectors[0][anchors], CPU), vectors[1], candidates)
        similarity = dots.numpy()[mask]
        backoff = 0.5 * sums["buyers"] + 0.5 * shares["recent"] * (1 + 20 * similarity**2)
        growth = shares["recent"] / shares["slow"]
        amounts = {
            PRIOR: (sums["slow"] + PRIOR_BASKETS * backoff) / (totals["slow"] + PRIOR_BASKETS) * np.sqrt(growth),
            **{f"confidence_{name}": values for name, values in confidences.items()},
            **{f"share_{name}": values for name, values in shares.items()},
            **{f"lift_{name}": confidences[name] / shares[name] for name in ("recent", "slow")},
            "confidence_small": 1e-4 + sums["small"] / (totals["small"] + 0.2),
            "confidence_large": (sums["large"] + 2 * shares["slow"]) / (totals["large"] + 2),
            "reverse_confidence": 1e-4 + sums["slow"] / (self._totals["slow"][items] + 2),
            "cooccurrence": 0.05 + sums["slow"],
            "buyer_share": 1e-3 + sums["buyers"],
            "buyer_lift": 0.1 + sums["buyers"] / shares["slow"],
            "growth": growth,
            "fast_growth": shares["fast"] / shares["recent"],
            "anchor_baskets": 0.1 + totals["slow"],
            "anchor_growth": (self._shares["recent"] / self._shares["slow"])[pair_anchors],
            "anchor_basket_size": (totals["slow"] + 1) / (totals["small"] + 0.1),
            "anchor_repeat_count": self._mean_repeat_counts[pair_anchors],
            "repeat_count": self._mean_repeat_counts[items],
        }
        features = {name: np.log(values, dtype=np.float32) for name, values in amounts.items()}
        return features | {"attribute_similarity": similarity}

    def _weigh_baskets(self, weights: np.ndarray) -> SparseProduct:
        by_item = self._by_item
        values = weights.astype(np.float32)[by_item.indices]
        return SparseProduct(csr_array((values, by_item.indices, by_item.indptr), by_item.shape), self._lines)

    def _list_popular(self, anchors: np.ndarray, k: int) -> Tensor:
        """Return the top `k + 1`, with -1 for the anchor."""
        items = self._popular_items[: k + 1]
        return torch.from_numpy(np.where(items == anchors[:, None], -1, items).astype(np.int32))

    @cached_property
    def _popular_items(self) -> np.ndarray:
        items = np.flatnonzero(self.is_allowed & self.has_cooccurrences)
        return items[np.argsort(-self._shares["recent"][items], kind="stable")]

    @cached_property
    def _signals(self) -> dict[str, SparseProduct]:
        signals = {name: self._weigh_baskets(weights) for name, weights in self._weights.items()}
        vectors = self._attribute_vectors[0]
        token_items = _keep_largest(
            csr_array(vectors.T @ diags_array(self._shares["recent"] * self.is_allowed * self._catalog.known_mask)),
            MAX_TOKEN_ITEMS,
        )
        similar = SparseProduct(csr_array(vectors.power(4)), SparseMatrix.from_scipy(token_items, CPU))
        return signals | {"buyers": self._build_buyer_signal(), "similar": similar}

    @cached_property
    def _attribute_vectors(self) -> tuple[csr_array, SparseMatrix]:
        return (vectors := self._catalog.content.attribute_vectors), SparseMatrix.from_scipy(vectors, CPU)

    @cached_property
    def _user_items(self) -> tuple[csr_array, np.ndarray]:
        """[users, items]: the decayed number of baskets with each item; and that of all of each user's baskets."""
        rows = np.flatnonzero(self._baskets.users >= 0)
        user_ids, users = np.unique(self._baskets.users[rows], return_inverse=True)
        weights = (self._decays["slow"] * (self._baskets.items.lengths > 1))[rows].astype(np.float32)
        by_user = csr_array((weights, (users, rows)), (len(user_ids), len(self._baskets)))
        return by_user @ self._matrix, by_user.sum(1)

    @cached_property
    def _mean_repeat_counts(self) -> np.ndarray:
        """The mean number of baskets that the buyer in an item's basket has with that item."""
        counts = self._user_items[0]
        return (counts.power(2).sum(0) + 1) / (counts.sum(0) + 1)

    def _build_buyer_signal(self) -> SparseProduct:
        """The share of their baskets in which the anchor's buyers have the item, with or without the anchor."""
        counts, basket_counts = self._user_items
        buyers = _keep_largest(csr_array(counts.T), MAX_BUYERS)
        shares = _keep_largest(csr_array(diags_array(1 / (basket_counts + 1)) @ counts), MAX_BUYER_ITEMS)
        return SparseProduct(
            csr_array(diags_array(1 / (buyers.sum(1) + 0.1)) @ buyers), SparseMatrix.from_scipy(shares, CPU)
        )


def _keep_largest(matrix: csr_array, k: int) -> csr_array:
    """Keep the `k` largest entries of each row. The lower column wins a tie."""
    matrix.sort_indices()
    top = Ragged(matrix.indptr, matrix.indices).locate_top(matrix.data, k)
    return csr_array((matrix.data[top.values], matrix.indices[top.values], top.offsets), matrix.shape)
