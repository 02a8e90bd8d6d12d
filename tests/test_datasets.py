"""Splitting, histories and id maps."""

import numpy as np
import pytest
from pyspark.sql import functions as F

from recjobs.config.schema import EvaluationOptions
from recjobs.datasets import histories, indexing, splitting
from tests.event_helpers import add_invalid_rows, build_settings, clean_log, generate_rated_log
from tests.synthetic_data import DAY, START, generate_log

HOUR = DAY // 24


def choose_split(spark, log, overrides=None):
    events, profile = clean_log(spark, log, overrides)
    return splitting.choose_split(events, profile.last_time_us, EvaluationOptions())


def collect_histories(spark, log, overrides=None):
    events, profile = clean_log(spark, log, overrides)
    events = splitting.assign_folds(events, splitting.choose_split(events, profile.last_time_us, EvaluationOptions()))
    events = events.withColumns({"item_index": F.col("item_id"), "weight": F.lit(1)})
    return histories.aggregate_histories(events, build_settings()).orderBy("user_id").collect()


def test_invalid_rows_do_not_change_the_split(spark):
    log = generate_rated_log()
    assert choose_split(spark, add_invalid_rows(log), {"columns.rating": "stars"}) == choose_split(spark, log)


def test_window_is_hours_long_for_short_lived_items(spark, enable_codegen):
    rng, size = np.random.default_rng(0), 100_000
    times, users = START + rng.integers(20 * DAY, size=size), rng.integers(20_000, size=size)
    items = (times - rng.exponential(2 * HOUR, size).astype(int)) // (HOUR // 4)
    split = choose_split(spark, {"user_id": users, "item_id": items, "timestamp": times})
    assert 1 * HOUR < split.window_us < 12 * HOUR


def test_window_is_weeks_long_for_long_lived_items(spark, enable_codegen):
    rng, size = np.random.default_rng(0), 100_000
    times, users = START + rng.integers(400 * DAY, size=size), rng.integers(20_000, size=size)
    split = choose_split(spark, {"user_id": users, "item_id": rng.integers(2000, size=size), "timestamp": times})
    assert 14 * DAY < split.window_us < 28 * DAY


@pytest.fixture(scope="module")
def basket_log():
    """A log in which each user's events share two timestamps."""
    log = generate_log().reset_index(drop=True)
    return log.assign(timestamp=START + (log.user_id * 7 + log.item_id % 2 * 31) % 100 * DAY).drop(columns="time")


@pytest.fixture(scope="module")
def basket_histories(spark, basket_log):
    return collect_histories(spark, basket_log)


def test_histories_do_not_depend_on_row_order(spark, basket_log, basket_histories):
    shuffled_log = basket_log.sample(frac=1, random_state=1).reset_index(drop=True)
    assert collect_histories(spark, shuffled_log) == basket_histories


def test_simultaneous_events_are_not_ordered_by_item_id(basket_histories):
    is_ascending = [(np.diff(user.item_ids) > 0)[np.diff(user.times) == 0] for user in basket_histories]
    assert 0.45 < np.concatenate(is_ascending).mean() < 0.55


def test_simultaneous_events_share_a_fold(basket_histories):
    for user in basket_histories:
        assert len(set(zip(user.times, user.folds, strict=True))) == len(set(user.times))


@pytest.fixture(scope="module")
def history_without_times(spark):
    log = {"user_id": [1] * 5, "item_id": [5, 3, 9, 1, 7], "position": range(5)}
    return collect_histories(spark, log, {"columns.order": "position"})[0]


def test_order_column_breaks_ties(history_without_times):
    assert history_without_times.item_ids == [5, 3, 9, 1, 7]


def test_leave_one_out_holds_out_the_last_two_events(history_without_times):
    assert (history_without_times.validation_items, history_without_times.test_items) == ([1], [7])


def collect_indices(spark, partition_count, id_count):
    ids = spark.range(0, 3000, 3, partition_count).toDF("item_id")
    return dict(indexing.assign_indices(ids, "item", 40, id_count).collect())


@pytest.fixture(scope="module")
def single_task_indices(spark):
    return collect_indices(spark, partition_count=1, id_count=1000)


def test_indices_are_dense_from_start(single_task_indices):
    assert sorted(single_task_indices.values()) == list(range(40, 1040))


def test_bucketed_indices_equal_single_task_indices(spark, single_task_indices):
    assert collect_indices(spark, partition_count=7, id_count=10**9) == single_task_indices
