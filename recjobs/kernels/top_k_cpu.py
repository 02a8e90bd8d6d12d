"""The CPU backend of top-k search: filter all items with 8-bit dot products, then rescore the candidates exactly.

With u and v quantized to u' and v', Cauchy-Schwarz gives |u.v - u'.v'| <= |u - u'| |v| + |u'| |v - v'|. An item is
pruned if its quantized score is more than this bound below the user's current k-th score. Items are scanned in
descending order of norm, so the search also terminates once |u| |v| is below that score.

With constraints, items of similar norm are ordered by group and token. Whole panels then fail a user's filter and are
skipped, or share a group and are compared with that group's threshold, however many of the best items it has.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from numba import njit

from recjobs.kernels.constraints import Constraints, ItemLabels, find_evicted_index, replace_capped_key
from recjobs.kernels.ragged import Ragged
from recjobs.kernels.simd import ITEM_DTYPE, PANEL_ITEMS, PANEL_ROWS, USER_DTYPE, count_trailing_zeros, filter_panel
from recjobs.kernels.sort_keys import EMPTY_KEY, extract_score_bits, pack_keys

TILE_ITEMS = 512  # items that share a quantization scale; their codes fit in the L1 cache
BLOCK_USERS = 1024  # users that scan a tile while it is cached
RESCORE_BATCH_SIZE = 48  # candidates that are rescored together, so that their cache misses overlap
ITEM_ZERO_POINT = 128  # makes item codes unsigned, as VNNI requires
TOLERANCE = 1e-6  # relative to |u| |v|; covers rounding the exact score to float32
MAX_SORTED_KEYS = 64  # a longer list of top keys is a heap
BAND_GROWTH = 1.5  # of the item counts of successive bands of the norm order, within which items are reordered
MIN_CLUSTERED_GROUP = 256  # items; a smaller group would fill too few panels
_TILE_WORDS = TILE_ITEMS // 64  # of a bit set of a tile's items
_PANEL_MASK, _ALL_BITS = np.uint64(2**PANEL_ITEMS - 1), np.uint64(2**64 - 1)


class _Quantized(NamedTuple):
    """Vectors and their codes, packed into int32 `words`. The other fields have one value per quantization group."""

    vectors: np.ndarray
    words: np.ndarray
    scale: np.ndarray
    norm: np.ndarray
    error: np.ndarray


class CpuIndex:
    def __init__(self, vectors: np.ndarray, item_indices: np.ndarray, labels: ItemLabels) -> None:
        order = np.argsort(-np.einsum("id,id->i", vectors, vectors, dtype=np.float64), kind="stable")
        order = order[_cluster_items(item_indices[order], labels)]
        quantized = _quantize_vectors(vectors[order], TILE_ITEMS, TILE_ITEMS, ITEM_ZERO_POINT, ITEM_DTYPE)
        panels = quantized.words.reshape(-1, PANEL_ITEMS, quantized.words.shape[1]).transpose(0, 2, 1)
        aligned_words = torch.empty(panels.shape, dtype=torch.int32).numpy()  # unlike numpy, aligns to a cache line
        aligned_words[:] = panels
        norms = np.maximum.accumulate(quantized.norm[::-1])[::-1].copy()  # each also bounds all later tiles
        self._items, self._item_indices = quantized._replace(words=aligned_words, norm=norms), item_indices[order]
        self._labels, self._panel_groups = labels, np.zeros(0, np.int32)  # by column, and by panel or -1 if mixed
        if len(labels.token_fields):
            tokens = Ragged(labels.offsets, labels.tokens).take(self._item_indices)
            self._labels = self._labels._replace(offsets=tokens.offsets, tokens=tokens.values)
        if len(labels.groups):
            self._labels = self._labels._replace(groups=labels.groups[self._item_indices])
            groups = np.pad(self._labels.groups, (0, -len(order) % PANEL_ITEMS), "edge").reshape(-1, PANEL_ITEMS)
            self._panel_groups = np.where((groups == groups[:, :1]).all(1), groups[:, 0], np.int32(-1))

    def fill_top_keys(
        self, top_keys: np.ndarray, capped_keys: np.ndarray, users: Ragged, excluded: Ragged, constraints: Constraints
    ) -> None:
        """Write the sort keys of each user's top items to `top_keys`, and those of the capped list to `capped_keys`."""
        excluded_items, items = excluded.values.astype(np.int32, copy=False), (self._item_indices, self._panel_groups)

        def process_block(start: int) -> None:
            rows, offsets = slice(start, start + BLOCK_USERS), users.offsets[start : start + BLOCK_USERS + 1]
            block = _quantize_vectors(users.values[offsets[0] : offsets[-1]], 1, PANEL_ROWS, 0, USER_DTYPE)
            block_constraints = constraints._replace(labels=self._labels, offsets=constraints.offsets[start:])
            filters, outputs = (
                (excluded.offsets[start:], excluded_items, block_constraints),
                (top_keys[rows], capped_keys[rows]),
            )
            _search_block(self._items, *items, block, offsets - offsets[0], *filters, *outputs)

        with ThreadPoolExecutor(torch.get_num_threads()) as executor:
            list(executor.map(process_block, range(0, len(users), BLOCK_USERS)))


def _cluster_items(items: np.ndarray, labels: ItemLabels) -> np.ndarray:
    """Return the permutation of `items` that orders each band by group, and then by first token."""
    keys = [np.floor(np.log1p(np.arange(len(items)) // TILE_ITEMS) / np.log(BAND_GROWTH)).astype(np.int16)]
    if len(labels.groups):
        groups = labels.groups[items]
        keys.append(np.where(np.bincount(groups)[groups] >= MIN_CLUSTERED_GROUP, groups, -1))
    if len(labels.tokens):
        keys.append(labels.tokens.take(labels.offsets[items], mode="clip"))
    return np.lexsort(keys[::-1])


def _quantize_vectors(vectors: np.ndarray, group_size: int, pad_to: int, zero_point: int, dtype: type) -> _Quantized:
    row_count, dimensions = vectors.shape
    codes = np.zeros((row_count + -row_count % pad_to, dimensions + -dimensions % 4), dtype)
    return _Quantized(vectors, codes.view(np.int32), *_fill_codes(vectors, group_size, zero_point, codes))


@njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})
def _fill_codes(vectors: np.ndarray, group_size: int, zero_point: int, codes: np.ndarray) -> tuple[np.ndarray, ...]:
    """Quantize `vectors` into `codes`. Return each group's scale, maximum norm and maximum quantization error."""
    group_count = (len(vectors) + group_size - 1) // group_size
    scales, norms, errors = np.zeros(group_count), np.zeros(group_count), np.zeros(group_count)
    for group in range(group_count):
        rows = range(group * group_size, min(len(vectors), (group + 1) * group_size))
        max_magnitude = 1e-30
        for row in rows:
            for value in vectors[row]:
                max_magnitude = max(max_magnitude, abs(value))
        scales[group] = scale = max_magnitude / 127
        for row in rows:
            norm = error = 0.0
            for d in range(vectors.shape[1]):
                value = np.float64(vectors[row, d])
                code = np.rint(value / scale)
                codes[row, d] = np.int32(code) + zero_point
                norm += value * value
                error += (value - code * scale) ** 2
            norms[group], errors[group] = max(norms[group], np.sqrt(norm)), max(errors[group], np.sqrt(error))
    return scales, norms, errors


@njit(cache=True, fastmath={"reassoc", "contract"})
def _compute_key(user_vectors: np.ndarray, row: int, item_vectors: np.ndarray, column: int, item: int) -> int:
    dot = 0.0
    for d in range(user_vectors.shape[1]):
        dot += np.float64(user_vectors[row, d]) * np.float64(item_vectors[column, d])
    return pack_keys(np.int64(np.float32(dot).view(np.int32)), item)


@njit(cache=True, inline="always")
def _row_contains(offsets: np.ndarray, sorted_values: np.ndarray, row: int, value: int) -> bool:
    """Binary-search `row` of a ragged array down to 64 elements, then scan those with vector comparisons."""
    start, stop = offsets[row], offsets[row + 1]
    while stop - start > 64:
        middle = (start + stop) >> 1
        start, stop = (middle, stop) if sorted_values[middle] <= value else (start, middle)
    is_present = False
    for i in range(start, stop):
        is_present |= sorted_values[np.uint64(i)] == np.int32(value)
    return is_present


@njit(cache=True, inline="always")
def _insert_key(top_keys: np.ndarray, user: int, key: int) -> None:
    """Replace the minimum, at index 0, with `key`. In a short list, a vectorized sorted insertion beats a heap."""
    last = top_keys.shape[1] - 1
    if last < MAX_SORTED_KEYS:
        for i in range(last):
            top_keys[user, i] = max(top_keys[user, i], min(top_keys[user, i + 1], key))
        top_keys[user, last] = max(top_keys[user, last], key)
    else:
        parent, child = 0, 1
        while child <= last:
            child += top_keys[user, np.uint64(min(child + 1, last))] < top_keys[user, np.uint64(child)]
            if top_keys[user, np.uint64(child)] >= key:
                break
            top_keys[user, np.uint64(parent)] = top_keys[user, np.uint64(child)]
            parent, child = child, 2 * child + 1
        top_keys[user, parent] = key


@njit(cache=True, inline="always")
def _decode_score(key: int) -> float:
    return -np.inf if key == EMPTY_KEY else np.float64(np.int32(extract_score_bits(key)).view(np.float32))


@njit(cache=True, nogil=True, error_model="numpy")
def _search_block(
    items: _Quantized,
    item_indices: np.ndarray,
    panel_groups: np.ndarray,
    users: _Quantized,
    user_offsets: np.ndarray,
    excluded_offsets: np.ndarray,
    excluded_items: np.ndarray,
    constraints: Constraints,
    top_keys: np.ndarray,
    capped_keys: np.ndarray,
) -> None:
    """Scan all items for one block of users. A row indexes `users.vectors`, and a column indexes `items.vectors`."""
    row_count, max_int = len(users.vectors), np.iinfo(np.int32).max
    row_users = np.repeat(np.arange(len(top_keys)), np.diff(user_offsets))
    zero_point_terms = ITEM_ZERO_POINT * users.words.view(USER_DTYPE).sum(1)
    thresholds, masks = np.empty(PANEL_ROWS, np.int32), np.empty(PANEL_ROWS, np.uint64)
    factors, biases, max_scores = np.empty((3, PANEL_ROWS))
    rows, columns, keys = np.empty((3, RESCORE_BATCH_SIZE + PANEL_ROWS * PANEL_ITEMS), np.int64)  # of the candidates
    (token_offsets, item_tokens, token_fields, groups), filter_offsets, filter_tokens, caps, _ = constraints
    has_filters, has_caps = len(filter_tokens) > 0, capped_keys.shape[1] > 0
    key_groups = np.full(capped_keys.shape, -1, np.int32)
    # Bit sets of the current tile's items: by token, and by row, followed by the rows' union and a temporary.
    token_bits = np.zeros((len(token_fields) * has_filters, _TILE_WORDS), np.uint64)
    row_bits = np.full((PANEL_ROWS + 2, _TILE_WORDS), _ALL_BITS)

    def get_min_key(user: int, group: int) -> int:
        """Return the key that an item of `group`, or with -1 of any group, must exceed to enter one of the lists."""
        key = top_keys[user, 0]
        if has_caps:
            index = find_evicted_index(key_groups, user, group, caps[group]) if group >= 0 else 0
            key = min(key, capped_keys[user, index])
        return key

    def prepare_tile(first_row: int, tile: int) -> bool:
        """Set the affine maps from exact scores to lower bounds on quantized scores. False if `tile` can be pruned."""
        can_improve = False
        for r in range(min(PANEL_ROWS, row_count - first_row)):
            row = first_row + r
            norm, error = users.norm[row], users.error[row]
            max_scores[r] = max_score = norm * items.norm[tile] * (1 + TOLERANCE) + 1e-44
            margin = error * items.norm[tile] + (norm + error) * items.error[tile] + TOLERANCE * max_score + 1e-44
            factors[r] = 1 / (users.scale[row] * items.scale[tile])
            biases[r] = zero_point_terms[row] - margin * factors[r] - 1
            can_improve |= max_score >= _decode_score(get_min_key(row_users[row], -1))
        return can_improve

    def toggle_token_bits(start: int, stop: int, bit: np.uint64) -> None:
        """With `bit` 1, add the columns from `start` to `stop` to `token_bits`. With 0, clear their words."""
        for column in range(start, stop):
            word, shift = (column - start) >> 6, np.uint64(column & 63)
            for i in range(token_offsets[column], token_offsets[column + 1]):
                token_bits[item_tokens[i], word] = bit * token_bits[item_tokens[i], word] | bit << shift

    def match_rows(first_row: int) -> bool:
        """Set `row_bits`. Return whether any item of the tile matches any of the rows."""
        union = np.uint64(0)
        for w in range(_TILE_WORDS):
            row_bits[PANEL_ROWS, w] = 0
        for r in range(min(PANEL_ROWS, row_count - first_row)):
            start, stop = filter_offsets[row_users[first_row + r]], filter_offsets[row_users[first_row + r] + 1]
            for w in range(_TILE_WORDS):
                row_bits[r, w], row_bits[PANEL_ROWS + 1, w] = _ALL_BITS, 0
            for i in range(start, stop):
                token = np.uint64(filter_tokens[i])
                for w in range(_TILE_WORDS):
                    row_bits[PANEL_ROWS + 1, w] |= token_bits[token, w]
                if i + 1 == stop or token_fields[filter_tokens[i + 1]] != token_fields[token]:
                    for w in range(_TILE_WORDS):
                        row_bits[r, w], row_bits[PANEL_ROWS + 1, w] = row_bits[r, w] & row_bits[PANEL_ROWS + 1, w], 0
            for w in range(_TILE_WORDS):
                row_bits[PANEL_ROWS, w] |= row_bits[r, w]
                union |= row_bits[r, w]
        return union != 0

    def update_thresholds(first_row: int, group: int) -> bool:
        """Set each row's minimum quantized score for an item of `group`. False if no item of the tile can reach one."""
        can_improve = False
        for r in range(PANEL_ROWS):
            thresholds[r] = max_int
            if first_row + r < row_count:
                min_score = _decode_score(get_min_key(row_users[first_row + r], group))
                thresholds[r] = min(max(min_score * factors[r] + biases[r], -max_int), max_int)
                can_improve |= max_scores[r] >= min_score
        return can_improve

    def rescore_candidates(count: int) -> None:
        for i in range(count):
            keys[i] = _compute_key(users.vectors, rows[i], items.vectors, columns[i], item_indices[columns[i]])
        for i in range(count):
            row, column, key = rows[i], columns[i], keys[i]
            user, item, index = row_users[row], item_indices[column], -1
            if has_caps and key > capped_keys[user, 0]:
                index = find_evicted_index(key_groups, user, groups[column], caps[groups[column]])
                index = index if key > capped_keys[user, index] else -1
            is_top = key > top_keys[user, 0]
            if (is_top or index >= 0) and not _row_contains(excluded_offsets, excluded_items, user, item):
                for j in range(user_offsets[user], user_offsets[user + 1]):  # only the user's first argmax row inserts
                    if j != row and _compute_key(users.vectors, j, items.vectors, column, item) >= key + (j > row):
                        break
                else:
                    if is_top:
                        _insert_key(top_keys, user, key)
                    if index >= 0:
                        replace_capped_key(capped_keys, key_groups, user, index, key, groups[column])

    for tile in range(len(items.scale)):
        has_active_rows, tile_start, stop = False, tile * TILE_ITEMS, min((tile + 1) * TILE_ITEMS, len(item_indices))
        if has_filters:
            toggle_token_bits(tile_start, stop, np.uint64(1))
        for first_row in range(0, row_count, PANEL_ROWS):
            if not prepare_tile(first_row, tile):
                continue
            has_active_rows, count, group, can_improve = True, 0, -2, True
            if has_filters and not match_rows(first_row):
                continue
            for start in range(tile_start, stop, PANEL_ITEMS):
                panel, word, shift = start // PANEL_ITEMS, (start - tile_start) >> 6, np.uint64(start & 63)
                if row_bits[PANEL_ROWS, word] >> shift & _PANEL_MASK:
                    if (panel_group := panel_groups[panel] if has_caps else -1) != group:
                        group, can_improve = panel_group, update_thresholds(first_row, panel_group)
                    if can_improve and filter_panel(items.words, panel, users.words, first_row, thresholds, masks):
                        for r in range(PANEL_ROWS):
                            mask = masks[r] & row_bits[r, word] >> shift
                            while mask:
                                rows[count], columns[count] = first_row + r, start + count_trailing_zeros(mask)
                                count += columns[count] < stop
                                mask &= mask - np.uint64(1)
                if count >= RESCORE_BATCH_SIZE or start + PANEL_ITEMS >= stop:
                    rescore_candidates(count)
                    count, group = 0, -2  # the thresholds are stale
        if not has_active_rows:
            return
        if has_filters:
            toggle_token_bits(tile_start, stop, np.uint64(0))
