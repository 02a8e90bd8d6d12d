"""NDCG@10 in pandas, independent of `recjobs.metrics`. Lists have the columns `user_id, item_id, rank`."""

import numpy as np
import pandas as pd

PAIR = ["user_id", "item_id"]


def find_new_pairs(past, future):
    """Return the distinct pairs of `future` that are not in `past`, for the users of `past`."""
    pairs = future[future.user_id.isin(past.user_id)][PAIR].drop_duplicates().merge(past[PAIR], "left", indicator=True)
    return pairs.loc[pairs["_merge"] == "left_only", PAIR]


def compute_ndcg(lists, truth):
    """Return the NDCG@10 of each user of `truth`. `lists` has no rank above 10."""
    gains, truth_sizes = 1 / np.log2(np.arange(10) + 2), truth.groupby("user_id").size()
    hits = lists.merge(truth, on=PAIR)
    dcg = pd.Series(gains[hits["rank"] - 1]).groupby(hits.user_id).sum().reindex(truth_sizes.index, fill_value=0)
    return dcg / np.cumsum(gains)[truth_sizes.clip(upper=10) - 1]


def format_ndcg(lists, truth):
    ndcg = compute_ndcg(lists, truth)
    return f"NDCG {ndcg.mean():.4f} (s.e. {ndcg.sem():.4f})"
