"""Ratings, event types, returns and duplicate item rows, and how a run and a refresh apply them."""

import json
import time
from pathlib import Path
from types import SimpleNamespace

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.sql import functions as F

import recjobs
from recjobs.data.dataset import TREND_SCALE, Fold, Split
from recjobs.data.histories import Histories
from recjobs.data.history_tensors import HistoryTensors
from recjobs.datasets import catalog, histories, item_users, rule_columns
from recjobs.datasets.history_table import add_weights
from recjobs.reporting.summary import format_summary
from recjobs.runtime.worker import CPU
from recjobs.sources import signals
from recjobs.sources.signals import SignalProfile
from tests import delta_helpers
from tests.event_helpers import build_settings, clean_log
from tests.synthetic_data import DAY, START, generate_log

RATING_SCALES = {
    "five stars with an outlier": ({1: 10, 2: 10, 3: 20, 4: 90, 5: 90, None: 1}, 3),
    "only high stars": ({4: 10, 5: 90}, 3),
    "uniform stars": ({1: 22, 2: 21, 3: 20, 4: 19, 5: 18}, 3),
    "mostly one star": ({1: 60, 2: 10, 3: 5, 4: 5, 5: 20}, 3),
    "half stars": ({0.5: 3, 1: 5, 2.5: 10, 3: 30, 3.5: 20, 4: 40, 5: 20}, 3),
    "ten points with 0 for unrated": ({0: 600, 3: 5, 7: 50, 10: 40}, 5.5),
    "ten points with -1 for unrated": ({-1: 20, 3: 5, 7: 50, 10: 40}, 5.5),
    "binary": ({0: 90, 1: 10}, 0.5),
    "thumbs": ({-1: 30, 1: 70}, 0),
    "signed": ({-2: 5, -1: 10, 0: 20, 1: 30, 2: 20}, 0),
    "constant": ({1: 100}, None),
    "no values": ({}, None),
    "watch seconds": ({0: 10, 5: 3, None: 500}, None),
    "counts with a long tail": ({1: 50, 2: 20, 3: 10, 10: 15, None: 5}, None),
    "geometric counts": ({1: 500, 2: 250, 3: 125, 4: 60, 5: 30, 6: 15, 7: 8, 9: 2}, None),
    "counts up to three": ({1: 50, 2: 30, 3: 20}, None),
    "counts capped at five": ({1: 400, 2: 240, 3: 144, 4: 86, 5: 130}, None),
    "Poisson counts": ({0: 5, 1: 15, 2: 22, 3: 22, 4: 17, 5: 10, 6: 5, 7: 2, 8: 1}, None),
}
TYPE_WEIGHTS = {
    -1: ["return", "RETURNED", "Order Refunded", "refund", "cancel", "order_cancelled", "canceled", "thumbs-down"],
    0: ["remove_from_cart", "removeFromCart", "Product Removed", "cart_remove", "remove_from_wishlist", "unlike"],
    1: ["view", "return_visit", "returning_user", "purchase", None],
    5: ["Sale"],
    3: ["chargeback"],
}


@pytest.mark.parametrize(("rating_counts", "expected"), RATING_SCALES.values(), ids=RATING_SCALES)
def test_dislikes_are_inferred_only_from_a_small_bounded_scale(rating_counts, expected):
    assert signals.infer_min_positive_rating(rating_counts) == expected


def test_ratings_off_every_small_scale_are_counted_together(spark):
    events = spark.createDataFrame(pa.table({"rating": [1, 1, 4.5, 0.37, 11, 3600, None]}))
    assert signals.count_ratings(events) == {1: 2, 4.5: 1, None: 3}


@pytest.mark.parametrize(("liked_from", "expected"), [(None, [1, -1, 1]), (5.5, [-1, -1, 1])])
def test_zero_is_unrated_unless_liked_from_is_set(spark, liked_from, expected):
    events = spark.createDataFrame(pa.table({"rating": [0.0, 2, 8], "type": ["view"] * 3}))
    weighted = add_weights(
        events,
        build_settings({"columns.rating": "rating", "signals.liked_from": liked_from}),
        SignalProfile(min_positive_rating=5.5),
    )
    assert [row.weight for row in weighted.collect()] == expected


def test_unlisted_returns_are_negative_and_unlisted_removals_are_neutral(spark):
    expected = {name: weight for weight, names in TYPE_WEIGHTS.items() for name in names}
    events = spark.createDataFrame(pa.table({"type": list(expected)})).withColumn("rating", F.lit(None))
    settings = build_settings({"columns.type": "type", "signals.types": {"sale": 5, "chargeback": 3}})
    assert dict(signals.weigh_events(events, settings, SignalProfile()).select("type", "weight").collect()) == expected


def test_seen_durations_are_looked_up_by_normalized_type(spark):
    users, rules = spark.sql("SELECT array('Add To Cart', 'view', NULL) types"), {"add_to_cart": "forever"}
    settings = build_settings({"columns.type": "type", "rules": {"seen_for": "1s", "seen_for_type": rules}})
    assert rule_columns.add_seen_durations(users, settings.rules).first().spans == [np.inf, 1, 1]


def test_the_profile_lists_only_the_most_frequent_types_and_counts_all_dislikes(spark):
    types = [f"type {i}" for i in range(50)] * 2 + ["purchase"] * 3 + ["return"]
    events = spark.createDataFrame(pa.table({"type": types})).withColumn("rating", F.lit(None))
    profile = signals.profile_signals(events, build_settings({"columns.type": "type"}))
    assert (len(profile.event_types), profile.event_count, profile.negative_count) == (signals.MAX_LISTED_TYPES, 104, 1)
    assert profile.event_types[0] == signals.EventType(name="purchase", count=3, weight=4, has_purchase_name=True)


def test_a_run_without_a_stored_profile_has_other_weights_for_returns():
    profile = signals.SignalProfile(event_count=1, event_types=[signals.EventType(name="return", count=1, weight=-1)])
    assert profile.has_same_weights(profile, None)
    assert not profile.has_same_weights(signals.SignalProfile(), None)


@pytest.fixture(scope="module")
def returns(spark):
    """One user's events, whose times are seconds. The test fold starts at second 9."""
    events_by_item = [
        [("purchase", 1), ("return", 2)],
        [("purchase", 1), ("return", 2), ("purchase", 3)],
        [("purchase", 1), ("return", 2), ("view", 3)],
        [("purchase", 1), ("return", 9)],
        *[[("purchase", 1), ("return", 1)]] * 6,
    ]
    rows = [(1, item, *event) for item, events in enumerate(events_by_item) for event in events]
    log, overrides = pd.DataFrame(rows, columns=["user_id", "item_id", "type", "timestamp"]), {"columns.type": "type"}
    events = add_weights(clean_log(spark, log, overrides)[0], settings := build_settings(overrides), SignalProfile())
    fold = F.when(F.col("time") < 9e6, 0).otherwise(2).cast("byte")
    events = events.withColumns({"fold": fold, "item_index": F.col("item_id").cast("int")})
    shards = histories.aggregate_histories(events, settings).withColumn("user_index", F.lit(0)).localCheckpoint()
    return SimpleNamespace(events=events, shards=shards)


def test_a_return_cancels_earlier_events_in_the_trends_from_its_fold_on(returns):
    split = Split(kind="time", ends_us=(9 * 10**6,) * 3, window_us=DAY)
    rows = catalog.aggregate_statistics(returns.events, split).orderBy("item_id").collect()
    trends = [
        [round((row[f"trend_{fold:d}_4"] or 0) / TREND_SCALE) for row in rows] for fold in (Fold.TRAIN, Fold.TEST)
    ]
    assert trends == [[0, 4, 1, 4] + [0] * 6, [0, 4, 1] + [0] * 7]


def test_models_read_only_the_events_after_a_return(returns):
    users = Histories.from_arrow(returns.shards.toArrow().to_batches()[0])
    positives = HistoryTensors.from_histories(users, CPU).keep_positive()
    assert dict(zip(positives.items.values.tolist(), positives.weights.tolist(), strict=True)) == {1: 4, 2: 1}


def test_a_returned_purchase_is_no_like_in_neighbor_sets_from_the_fold_of_the_return_on(returns):
    rows = item_users.sample_item_users(returns.shards, 10).collect()
    assert [{row.item_index for row in rows if row[f"likes_{fold}"][0]} for fold in (0, 2)] == [{1, 2, 3}, {1, 2}]


def test_an_item_with_several_rows_gets_the_most_restrictive_result_of_each_condition(spark):
    items = {"item_id": [1, 1, 2, 2], "stock": [5, 0, 5, 7], "markets": ["DE|FR", "DE", "DE", "DE"]}
    rules = {"eligible": "stock > 0", "boost": {"stock > 0": 2}, "repeat_after": {"stock > 0": "1s"}}
    settings = build_settings({"rules": rules | {"match": {"markets": "country"}}})
    table = spark.createDataFrame(pa.table(items))
    first, second = rule_columns.evaluate_item_rules(table, table, settings).orderBy("item_id").collect()
    assert (first.eligible, first.boosts, first.spans, first.has_conflict) == (False, 1, np.inf, True)
    assert (second.eligible, second.boosts, second.spans, second.has_conflict) == (True, 2, 1, False)
    assert set(first.matched) > set(second.matched) != set()


def test_clicked_query_starts_a_run_at_its_as_of_time(spark):
    """Runs a and b have `as_of`, and were published after all their clicks. Run c has none."""
    settings = [json.dumps({"as_of": as_of}) for as_of in ("2024-01-01T00:00:00Z", "2024-01-02T18:30:00-05:30", None)]
    published_at = pd.to_datetime(["2025-01-02", "2025-01-01", "2025-01-03"], utc=True)
    times = pd.to_datetime(["2023-12-31 23:00", "2024-01-02 23:00", "2024-01-03 01:00", "2025-01-04 00:00"], utc=True)
    lists = [(run, 1, item, at) for run, at in zip("abc", published_at, strict=True) for item in range(4)]
    tables = {
        "runs": pd.DataFrame({"run_id": list("abc"), "settings": settings}),
        "archive": pd.DataFrame(lists, columns=["run_id", "user_id", "item_id", "published_at"]),
        "events": pd.DataFrame({"user_id": 1, "item_id": range(4), "timestamp": times}),
    }
    query = (Path(__file__).parents[1] / "sql/clicked.sql").read_text()
    with duckdb.connect() as connection:
        connection.sql("SET TimeZone = 'UTC'")
        for name, rows in tables.items():
            connection.register(name, pa.table(rows))
            spark.createDataFrame(pa.table(rows)).createTempView(name)
        try:
            results = [pa.table(connection.sql(query)), spark.sql(query).toArrow()]
        finally:
            for name in tables:
                spark.catalog.dropTempView(name)
    assert [result["clicked"].to_pylist() for result in results] == [[1, 1, 1]] * 2


def to_nested_events(user_ids, item_ids, times_us, event_type="purchase"):
    log = pd.DataFrame({"user": user_ids, "item": item_ids, "time": times_us})
    rows = [
        {"visitor": {"id": user}, "lines": [{"product": {"id": item}}], "timestamp": time_us, "kind": event_type}
        for user, item, time_us in log.itertuples(index=False)
    ]
    return pa.Table.from_pylist(rows)


@pytest.fixture(scope="module")
def nested_output(spark, tmp_path_factory):
    """A run and a refresh of a nested log, in which every user buys items 200 and 201 on the last day.

    They return 200 before the run, and 201 after it. Each time, they also buy item 202 a month in the future.
    """
    directory, log, users = tmp_path_factory.mktemp("nested"), generate_log(user_count=120), range(120)
    end_us, future_us = START + 100 * DAY, round(time.time() * 1e6) + 30 * DAY
    first_events = [
        to_nested_events(log.user_id, log.item_id, log.time),
        *(to_nested_events(users, item, end_us - np.array(users)) for item in (200, 201)),
        to_nested_events(users, 200, end_us + 1, "return"),
        to_nested_events(users, 202, future_us),
    ]
    items = pd.DataFrame({"id": [*range(203), 0], "stock": [1] * 203 + [0]})
    blocked = pd.DataFrame({"user_id": 1, "item_id": range(190)})
    run = recjobs.run(
        spark,
        events=delta_helpers.write_table(directory / "events", pa.concat_tables(first_events)),
        items=delta_helpers.write_table(directory / "items", items),
        output=directory / "output",
        models=["trending"],
        columns={"user": "visitor.id", "item": "lines.product.id", "type": "kind"},
        rules={
            "eligible": "stock > 0",
            "active_within": "30d",
            "blocked": delta_helpers.write_table(directory / "blocked", blocked),
        },
    )

    def read_output():
        popular, rows = (
            delta_helpers.read_table(directory / "output" / n) for n in ("popular_items", "recommendations")
        )
        return SimpleNamespace(popular=popular.sort_values("rank").item_id.tolist(), lists=delta_helpers.to_lists(rows))

    published = read_output()
    later_events = [to_nested_events(users, 201, end_us + 2, "return"), to_nested_events(users, 202, future_us + 1)]
    delta_helpers.write_table(directory / "events", pa.concat_tables(later_events), "append")
    refresh = recjobs.refresh(spark, directory / "output")
    html = recjobs.report(spark, directory / "output").html
    return SimpleNamespace(run=run, html=html, published=published, refresh=refresh, refreshed=read_output())


def test_an_item_that_every_buyer_returned_is_not_popular(nested_output):
    assert nested_output.published.popular[0] == 201
    assert 200 not in nested_output.published.popular


def test_a_refresh_cancels_the_purchases_of_the_run_that_were_returned(nested_output):
    assert 201 not in nested_output.refreshed.popular


def test_a_refresh_streams_nested_user_ids(nested_output):
    assert nested_output.refresh.users == 120


def test_future_events_move_neither_active_within_nor_trending(nested_output):
    for output in (nested_output.published, nested_output.refreshed):
        assert (len(output.lists), 202 in output.popular) == (120, False)


def test_a_blocklist_may_have_the_standard_column_names(nested_output):
    assert min(nested_output.published.lists[1]) >= 190


@pytest.mark.parametrize(
    "text", ["return 120 (weight -1)", "120 (6.7% of the events)", "rows differ under the rules: 1"]
)
def test_the_summary_and_the_report_describe_the_signals(nested_output, text):
    assert text in format_summary(nested_output.run)
    assert text in nested_output.html
