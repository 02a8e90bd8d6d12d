"""Reduces a stream of record batches to the top rows of each group, in memory that does not grow with the stream."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa


def keep_top_rows(batches: Iterator[pa.RecordBatch], k: int) -> Iterator[pa.RecordBatch]:
    """Keep the `k` rows of highest `score` in each `group`, which is a small index, and every row that `is_hit`.

    The lower `user_index` wins a tie.
    """
    kept: list[pa.Table] = []
    thresholds, row_count, max_rows = np.zeros(0), 0, 0
    for batch in batches:
        groups = batch["group"].to_numpy()
        thresholds = np.pad(
            thresholds, (0, max(0, groups.max(initial=0) + 1 - len(thresholds))), constant_values=-np.inf
        )
        is_kept = (batch["score"].to_numpy() >= thresholds[groups]) | batch["is_hit"].to_numpy(zero_copy_only=False)
        kept.append(pa.table(batch.filter(is_kept)))
        if (row_count := row_count + len(kept[-1])) > max_rows:
            kept = [_select_top_rows(pa.concat_tables(kept), k, thresholds)]
            row_count, max_rows = len(kept[0]), 2 * len(kept[0])
    if kept:
        yield from _select_top_rows(pa.concat_tables(kept), k, thresholds).combine_chunks().to_batches(2**16)


def _select_top_rows(rows: pa.Table, k: int, thresholds: np.ndarray) -> pa.Table:
    """Also raise `thresholds` to each group's `k`-th score."""
    rows = rows.sort_by([("group", "ascending"), ("score", "descending"), ("user_index", "ascending")])
    groups, scores, is_hit = (rows[name].to_numpy() for name in ("group", "score", "is_hit"))
    positions = np.arange(len(groups)) - np.searchsorted(groups, groups)
    thresholds[groups[positions == k - 1]] = scores[positions == k - 1]
    return rows.filter((positions < k) | is_hit)
