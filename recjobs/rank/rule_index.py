"""`rules.match` and `rules.max_per` as the dense indices that the kernels read, and the selection under them."""

import numpy as np
from numba import njit

from recjobs.data.catalog import MAX_FIELDS, Catalog
from recjobs.data.histories import Histories
from recjobs.kernels.constraints import Constraints, ItemLabels, is_match
from recjobs.kernels.ragged import Ragged

UNLIMITED = 2**31 - 1
_NO_ITEMS = np.zeros(0, np.int32)


class RuleIndex:
    """A group is one value of a capped column. The last group has no cap, and holds the items with no value."""

    def __init__(self, catalog: Catalog) -> None:
        rules, eligible = catalog.rules, catalog.eligible
        capped, caps = (rule or Ragged.empty(len(catalog)) for rule in (rules.capped, rules.caps))
        group_tokens, first_indices, groups = np.unique(capped.values, return_index=True, return_inverse=True)
        self.groups = Ragged(capped.offsets, groups.astype(np.int32))
        self.caps = np.append(caps.values[first_indices], UNLIMITED).astype(np.int32)
        self.has_caps = len(groups) > 0
        self.is_partition = capped.lengths.max(initial=0) <= 1
        """Whether no item has several groups. The kernels' capped list is then exact."""
        self.max_list_length = self._compute_max_list_length(eligible, group_tokens.astype(np.int64) % MAX_FIELDS)
        """An upper bound: three brands with a cap of two allow six items."""
        self.labels = ItemLabels(groups=self._select_primary_groups(catalog)) if self.has_caps else ItemLabels()
        if rules.matched is not None:
            self._match_tokens, tokens = np.unique(rules.matched.values.astype(np.int64), return_inverse=True)
            # The last `MAX_FIELDS` token indices represent the users' values that no item has.
            fields = np.append(self._match_tokens % MAX_FIELDS, np.arange(MAX_FIELDS)).astype(np.int32)
            self.labels = ItemLabels(rules.matched.offsets, tokens.astype(np.int32), fields, self.labels.groups)

    def build_filters(self, users: Histories) -> Constraints:
        """Return the constraints of `rules.match`."""
        if not len(users.segment.values):
            return Constraints(self.labels)
        tokens = users.segment.values[np.lexsort((users.segment.values % MAX_FIELDS, users.segment.row_indices))]
        indices, token_count = np.searchsorted(self._match_tokens, tokens), len(self._match_tokens)
        is_known = np.searchsorted(self._match_tokens, tokens, "right") > indices
        indices = np.where(is_known, indices, token_count + tokens % MAX_FIELDS)
        return Constraints(self.labels, users.segment.offsets, indices.astype(np.int32))

    def build_constraints(self, users: Histories, n: int, slack: int = 1) -> Constraints:
        """Return the filters and the caps for lists of length `n`. `slack` multiplies `n` and the caps."""
        filters, caps = self.build_filters(users), np.minimum(self.caps.astype(np.int64) * slack, UNLIMITED)
        return filters._replace(caps=caps.astype(np.int32), capped_count=n * slack) if self.has_caps else filters

    def select_items(
        self, users: Histories, constraints: Constraints, candidates: np.ndarray, n: int, rest: np.ndarray = _NO_ITEMS
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the first `n` of each row of `candidates` that the rules allow together, and their columns."""
        seen, max_length = (users.seen.offsets, users.seen.values.astype(np.int32)), min(n, self.max_list_length)
        cap_groups = self.groups.offsets, self.groups.values, self.caps
        items, columns = np.full((2, len(users), n), -1, np.int32)
        _fill_lists(candidates.astype(np.int32), rest, seen, constraints, cap_groups, max_length, items, columns)
        return items, columns

    def _select_primary_groups(self, catalog: Catalog) -> np.ndarray:
        """The kernels cap one group per item: the one with the most interactions for its cap, which fills first."""
        items, groups = self.groups.row_indices, self.groups.values
        loads = np.bincount(groups, 1 + catalog.counts[items], len(self.caps)) / self.caps
        order = np.argsort(-loads, kind="stable").astype(np.int32)  # the uncapped group is last
        ranks = np.full(len(catalog), len(order) - 1)
        np.minimum.at(ranks, items, np.argsort(order)[groups])
        return order[ranks]

    def _compute_max_list_length(self, eligible: np.ndarray, group_fields: np.ndarray) -> int:
        items, groups, bounds = self.groups.row_indices, self.groups.values, [int(eligible.sum())]
        for field in np.unique(group_fields):
            mask = eligible[items] & (group_fields[groups] == field)
            capped_counts = np.minimum(np.bincount(groups[mask], minlength=len(self.caps)), self.caps)
            bounds.append(bounds[0] - int(np.count_nonzero(np.bincount(items[mask]))) + int(capped_counts.sum()))
        return min(bounds)


@njit(cache=True, nogil=True)
def _fill_lists(
    candidates: np.ndarray,
    rest: np.ndarray,
    seen: tuple,
    constraints: Constraints,
    cap_groups: tuple,
    max_length: int,
    items: np.ndarray,
    columns: np.ndarray,
) -> None:
    """Write the first unseen, distinct, matching items within the caps, of each row of `candidates` and then `rest`."""
    (seen_offsets, seen_items), (offsets, groups, caps), width = seen, cap_groups, candidates.shape[1]
    excluded_for_row, group_counts = np.full(len(offsets) - 1, -1, np.int32), np.zeros(len(caps), np.int32)
    for row in range(len(candidates)):
        for item in seen_items[seen_offsets[row] : seen_offsets[row + 1]]:
            if item < len(excluded_for_row):
                excluded_for_row[item] = row
        count = 0
        for column in range(width + len(rest)):
            item = candidates[row, column] if column < width else rest[column - width]
            if item < 0 or excluded_for_row[item] == row:
                continue
            within_caps = True
            for i in range(offsets[item], offsets[item + 1]):
                within_caps &= group_counts[groups[i]] < caps[groups[i]]
            if within_caps and (not len(constraints.tokens) or is_match(constraints, row, item)):
                for i in range(offsets[item], offsets[item + 1]):
                    group_counts[groups[i]] += 1
                items[row, count], columns[row, count], excluded_for_row[item] = item, column, row
                if (count := count + 1) == max_length:
                    break
        for item in items[row, :count]:
            for i in range(offsets[item], offsets[item + 1]):
                group_counts[groups[i]] = 0
