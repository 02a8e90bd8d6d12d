"""The `Retriever` protocol, and candidate generation: the union of several retrievers' lists.

Items are int32 tensors [users, n] on the models' device, with the padding -1 at the end of a row.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from recjobs.kernels import array_ops, sort_keys
from recjobs.kernels.constraints import UNCONSTRAINED, Constraints, compute_capped_mask
from recjobs.kernels.ragged_tensor import to_device
from recjobs.kernels.shapes import get_max_size
from recjobs.retrieve.cached_histories import CachedHistories

NEW_ITEMS = "new_items"  # the source name of `NewItemRetriever`
NOT_RETRIEVED = 2**15 - 1
_PADDING_ITEM = 2**31 - 1  # -1 without its sign bit, which sorts after every item

type TopK = tuple[Tensor, Tensor]  # items and scores, both [users, n], best first


class Retrieval(NamedTuple):
    items: Tensor
    scores: Tensor
    score_items: Callable[[Tensor], Tensor]  # scores any other items for the same users; -1 may be in any column


class Retriever(Protocol):
    def retrieve(self, users: CachedHistories, n: int, constraints: Constraints = UNCONSTRAINED) -> Retrieval:
        """Return each user's top `n` eligible, unseen, matching items, and then the rest of the capped list."""

    def find_reasons(self, users: CachedHistories, items: Tensor) -> Tensor:
        """Return the most similar other item in its user's history for each of `items`, or -1, as for item -1."""


@dataclass(frozen=True)
class CandidateSet:
    items: Tensor  # [users, C]: each user's candidates, sorted by item index
    ranks: dict[str, Tensor]  # by source, int16 [users, C]: each candidate's 0-based rank in its list, or NOT_RETRIEVED
    retrievals: dict[str, Retrieval]  # truncated to the candidate depth
    tail: Tensor  # [users, tail depth]: the top items of the primary retriever


@dataclass(frozen=True)
class CandidateGenerator:
    retrievers: dict[str, Retriever]  # by source: the models, then the new items if the catalog has any
    post_training: Retriever | None = None  # trending, restricted to items whose first event came after training

    @property
    def primary_name(self) -> str:
        """The first retriever, other than trending if there is a choice."""
        return min(self.retrievers, key=lambda name: (name == NEW_ITEMS, name == "trending"))

    def generate(
        self,
        users: CachedHistories,
        user_mask: Tensor,
        depth: int,
        new_item_count: int,
        constraints: Constraints,
        tail_depth: int,
    ) -> CandidateSet:
        """Return the union of each model's top `depth` and capped list, and up to `new_item_count` new items.

        A user outside `user_mask` gets no candidates and no tail.
        """
        retrievals, item_lists, uncapped = {}, {}, constraints._replace(capped_count=0)
        for name, retriever in self.retrievers.items():
            n = max(depth, tail_depth) if name == self.primary_name else depth
            items, scores, score_items = retriever.retrieve(users, n, constraints)
            retrievals[name] = Retrieval(items[:, :depth], scores[:, :depth], score_items)
            if name == self.primary_name:
                tail = items[:, :tail_depth].where(user_mask[:, None], -1)
            if name != NEW_ITEMS:
                item_lists[name] = truncate_rankings((items, scores), depth, constraints)[0]
        if self.post_training:
            item_lists["trending"] = self.post_training.retrieve(users, 1 + depth // 5, uncapped).items
        if NEW_ITEMS in retrievals:
            item_lists[NEW_ITEMS] = retrievals[NEW_ITEMS].items[:, :new_item_count]
        union, columns = union_lists(torch.hstack(list(item_lists.values())).where(user_mask[:, None], -1))
        list_columns = columns.split([items.shape[1] for items in item_lists.values()], 1)
        ranks = {
            name: _scatter_ranks(part, union.shape[1]) for name, part in zip(item_lists, list_columns, strict=True)
        }
        return CandidateSet(union, ranks, retrievals, tail)


def truncate_rankings(rankings: TopK, n: int, constraints: Constraints) -> TopK:
    """Keep the top `n` of each row, and then the rest of its capped list, which the host selects."""
    items, scores = rankings
    if not constraints.capped_count:
        return items[:, :n], scores[:, :n]
    mask = to_device(compute_capped_mask(constraints, items.contiguous().numpy(force=True)), items.device)
    mask[:, :n] = True
    columns = select_columns(mask, min(n + constraints.capped_count, items.shape[1]))
    return gather_columns(items, columns, -1), gather_columns(scores, columns, 0)


def union_lists(items: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's distinct `items`, sorted, and the column there of each of `items`, or the width for -1."""
    keys = array_ops.sort((items & _PADDING_ITEM).long() << 32 | torch.arange(items.shape[1], device=items.device))
    sorted_items, order = (keys >> 32).int(), keys & _PADDING_ITEM
    is_padding = sorted_items == _PADDING_ITEM
    is_first = F.pad(sorted_items[:, 1:] != sorted_items[:, :-1], (1, 0), value=True)
    columns = (is_first & ~is_padding).cumsum(1)
    width = get_max_size(columns[:, -1], items.shape[1])
    columns = (columns - 1).masked_fill_(is_padding, width)
    union = items.new_full((len(items), width + 1), -1).scatter_(1, columns, sorted_items)
    return union[:, :width].contiguous(), torch.empty_like(columns).scatter_(1, order, columns)


def select_top_k(items: Tensor, scores: Tensor, n: int) -> TopK:
    """Return the top `n` of each row. As in the top-k kernels, the lower item index wins a tie."""
    keys = sort_keys.sort_descending(sort_keys.create_keys(scores, items))[:, :n]
    return sort_keys.unpack_keys(F.pad(keys, (0, n - keys.shape[1]), value=sort_keys.EMPTY_KEY))


def select_top_columns(mask: Tensor, scores: Tensor, n: int) -> TopK:
    """Like `select_top_k`, for the columns where `mask` is true."""
    return select_top_k(_list_columns(mask), scores, n)


def select_columns(mask: Tensor, n: int) -> Tensor:
    """Return the first `n` columns of each row where `mask` is true, padded with -1."""
    columns = array_ops.sort(_list_columns(mask) & _PADDING_ITEM)[:, :n]
    return columns.masked_fill(columns == _PADDING_ITEM, -1)


def gather_columns(values: Tensor, columns: Tensor, padding: float) -> Tensor:
    """Return `values[row, columns[row]]` for each row, and `padding` for column -1."""
    return values.gather(1, columns.clamp(min=0).long()).masked_fill_(columns < 0, padding)


def _list_columns(mask: Tensor) -> Tensor:
    return torch.arange(1, mask.shape[1] + 1, dtype=torch.int32, device=mask.device) * mask - 1


def _scatter_ranks(columns: Tensor, width: int) -> Tensor:
    ranks = torch.arange(columns.shape[1], device=columns.device).clamp(max=NOT_RETRIEVED - 1).short()
    output = ranks.new_full((len(columns), width + 1), NOT_RETRIEVED)
    return output.scatter_(1, columns, ranks.expand_as(columns))[:, :width]
