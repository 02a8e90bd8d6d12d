"""Other libraries' models. Each takes a log and user ids, and returns their top 10 as `user_id, item_id, rank`."""

import numpy as np
import pandas as pd


def to_list_rows(users, items):
    """Convert `items`, a matrix of item ids with one row per user."""
    ranks = np.tile(np.arange(1, items.shape[1] + 1), len(users))
    return pd.DataFrame({"user_id": np.repeat(users, items.shape[1]), "item_id": items.ravel(), "rank": ranks})
