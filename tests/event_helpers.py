"""Build and validate small event logs, for the tests of `recjobs.sources` and `recjobs.datasets`."""

import numpy as np
import pandas as pd
import pyarrow as pa

from recjobs.settings import load_settings
from recjobs.sources import events
from tests.synthetic_data import DAY, START, generate_log

NOW_US = START + 1000 * DAY


def build_settings(overrides=None):
    return load_settings(None, {"events": "log", "output": "-"} | (overrides or {}))


def clean_log(spark, log, overrides=None):
    """Return `(events, profile)` for `log`, which is anything that `pa.table` accepts."""
    settings = build_settings(overrides)
    rows = events.standardize_events(spark.createDataFrame(pa.table(log)), settings)
    profile = events.profile_events(rows, settings, NOW_US)
    return events.clean_events(rows, (profile.first_time_us, profile.last_time_us), profile.row_count), profile


def generate_rated_log():
    """Return a valid log whose columns `user_id`, `item_id`, `timestamp` and `stars` are all floats."""
    return generate_log().rename(columns={"time": "timestamp"}).assign(stars=3.0).astype("Float64")


def add_invalid_rows(log):
    """Append one row for each rejection cause to `log`, including a time in 1970 and one in 2099."""
    null_item, null_time, fractional_id = (1, None, START, 1), (1, 1, None, 1), (1.5, 1, START, 1)
    time_outliers = [(1, 1, 0, 1), (1, 1, 4_080_000_000 * 10**6, 1)]
    invalid_rows = pd.DataFrame([null_item, null_time, *time_outliers, fractional_id], columns=log.columns)
    table = pa.table(pd.concat([log, invalid_rows.astype("Float64")], ignore_index=True))
    nan_rating = pa.table([[1.0], [1.0], [float(START)], [np.nan]], schema=table.schema)  # pandas would make it null
    return pa.concat_tables([table, nan_rating])
