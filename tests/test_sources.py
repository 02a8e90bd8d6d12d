"""Parsing and validation of the source tables: times, events, nested fields and attributes."""

import os
from datetime import UTC, date, datetime

import pyarrow as pa
import pytest
from pyspark.sql import functions as F

from recjobs.errors import InputError
from recjobs.sources import attributes, columns
from recjobs.sources.events import standardize_events
from recjobs.sources.snapshot import SourceSnapshot
from recjobs.storage.delta_table import DeltaTable
from tests import delta_helpers
from tests.event_helpers import NOW_US, add_invalid_rows, build_settings, clean_log, generate_rated_log
from tests.synthetic_data import DAY, START


def test_every_time_representation_is_parsed_as_utc(spark):
    midnight = 1_709_251_200
    strings = ["2024-03-01", "2024-03-01 00:00:00", "2024-03-01T02:00:00+02:00", "1709251200"]
    numbers = [midnight * scale for scale in (1, 1.0, 10**3, 10**6, 10**9)]
    values = [datetime(2024, 3, 1, tzinfo=UTC), date(2024, 3, 1), *numbers, *strings]
    rows = spark.createDataFrame(pa.table({f"column_{i}": [value] for i, value in enumerate(values)}))
    rows = rows.withColumn("ntz", F.lit("2024-03-01").cast("timestamp_ntz"))
    parsed = rows.select(*(columns.parse_time_us(F.col(field.name), field.dataType) for field in rows.schema)).first()
    assert set(parsed) == {midnight * 10**6}


@pytest.fixture(scope="module")
def cleaned_invalid_log(spark):
    return clean_log(spark, add_invalid_rows(generate_rated_log()), {"columns.rating": "stars"})


def test_invalid_rows_are_counted_by_cause(cleaned_invalid_log):
    _, profile = cleaned_invalid_log
    assert profile.rejected_counts == {
        "no item": 1,
        "no readable time": 1,
        "stray time": 1,
        "future time": 1,
        "id is not a whole number": 1,
        "rating is not a number": 1,
    }


def test_float_ids_are_converted_to_integers(cleaned_invalid_log):
    events, _ = cleaned_invalid_log
    assert events.schema["user_id"].dataType.simpleString() == "bigint"


def test_log_with_mostly_invalid_rows_is_rejected(spark):
    with pytest.raises(InputError, match=r"2 of the 3 rows .* \(no readable time: 2\)"):
        clean_log(spark, {"user_id": [1, 2, 3], "item_id": [1, 2, 3], "timestamp": ["2024-01-01", "soon", None]})


def test_where_as_of_and_lookback_filter_events(spark):
    log = {"user_id": [1] * 10, "item_id": range(10), "timestamp": [date(2024, 1, day) for day in range(1, 11)]}
    events, _ = clean_log(spark, log, {"where": "item_id <> 5", "as_of": "2024-01-09", "lookback": "3d"})
    assert sorted(row.item_id for row in events.collect()) == [4, 6, 7]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"columns.user": "customer"}, "no column customer. Its columns are User Id, item_id, clicked_at"),
        ({}, "--set columns.time="),
        ({"where": "price >"}, "The setting where"),
    ],
)
def test_error_names_the_invalid_column_or_filter(spark, overrides, message):
    with pytest.raises(InputError, match=message):
        clean_log(spark, {"User Id": [1], "item_id": [1], "clicked_at": [1]}, overrides)


def test_multivalued_attributes_yield_one_token_per_value(spark):
    table = {
        "item_id": ["1", "2", "02"],
        "genre": ["a|b", "b", "b"],
        "tags": [["a"], None, []],
        "price": [10.0, 10.1, 9],
    }
    items, events = spark.createDataFrame(pa.table(table)), spark.createDataFrame(pa.table({"item_id": [1]}))
    tokens_by_item = dict(attributes.tokenize_attributes(items, "item", events, build_settings()).collect())
    assert {item: len(tokens) for item, tokens in tokens_by_item.items()} == {1: 4, 2: 2}
    assert set(tokens_by_item[2]) < set(tokens_by_item[1])


def list_events(spark, rows, overrides, *names):
    events = standardize_events(spark.createDataFrame(pa.Table.from_pylist(rows)), build_settings(overrides))
    return [tuple(row) for row in events.select(*names).collect()]


def test_fields_under_one_array_stay_aligned(spark):
    lines = [{"product": {"id": "a"}, "stars": 5}, {"product": {"id": "b"}, "stars": None}, None]
    rows = [{"user": {"key": 1}, "lines": lines}, {"user": {"key": 2}, "lines": []}]
    overrides = {"columns.user": "user.key", "columns.item": "Lines.Product.ID", "columns.rating": "lines.stars"}
    assert list_events(spark, rows, overrides, "user_id", "item_id", "rating", "rejection_cause") == [
        (1, "a", 5, None),
        (1, "b", None, None),
        (1, None, None, "no item"),
        (2, None, None, "no item"),
    ]


def test_inner_array_elements_inherit_the_fields_of_the_outer_element(spark):
    rows = [{"user_id": 1, "orders": [{"at": 1, "skus": [7, 8]}, {"at": 2, "skus": [9]}]}]
    overrides = {"columns.item": "orders.skus", "columns.time": "orders.at"}
    assert list_events(spark, rows, overrides, "item_id", "time") == [(7, 10**6), (8, 10**6), (9, 2 * 10**6)]


def test_parallel_arrays_are_aligned_by_index_unless_their_lengths_differ(spark):
    rows = [{"user_id": 1, "item_id": [7, 8], "stars": stars} for stars in ([1, 2], None, [3])]
    events = list_events(spark, rows, {"columns.rating": "stars"}, "item_id", "rating", "rejection_cause")
    assert events[:4] == [(7, 1, None), (8, 2, None), (7, None, None), (8, None, None)]
    assert [cause for *_, cause in events[4:]] == ["arrays differ in length"] * 2


@pytest.mark.parametrize(("name", "expected"), [("a.b", 1), ("c.d", 4), ("c_d", 3), ("properties.sku", 5)])
def test_a_dotted_name_selects_an_exact_column_then_a_nested_field_or_map_key(spark, name, expected):
    rows = spark.sql("SELECT 1 `a.b`, struct(2 AS b) a, 3 c_d, struct(4 AS d) c, map('sku', 5) properties")
    assert rows.select(columns.parse_id(rows, name, "", "")[0]).first()[0] == expected


def test_user_ids_under_arrays_are_parsed_from_raw_rows(spark):
    rows = spark.sql("SELECT array(struct(array(1d, 2d) AS ids), NULL, struct(array(3d) AS ids)) sessions")
    user_id = columns.parse_id(rows, "sessions.ids", "", "")[0].alias("user_id")
    assert [row.user_id for row in rows.select(user_id, F.lit(False)).collect()] == [1, 2, 3]


def test_error_suggests_a_nested_field(spark):
    with pytest.raises(InputError, match=r"--set columns\.item=properties\.product_id"):
        list_events(spark, [{"user_id": 1, "properties": {"product_id": 1}}], {"columns.item": "product_id"})


@pytest.mark.parametrize(
    ("select_list", "expected"),
    [
        ("array(struct(struct(1 AS id) AS product), struct(struct(2 AS id) AS product)) lines, 3 item_id", [1, 2]),
        ("3 item_id, 4 id", [3]),
        ("4 id, 5 product_id", [5]),
        ("4 id", [4]),
    ],
)
def test_a_side_table_is_keyed_by_the_log_path_the_standard_name_or_a_suffix(spark, select_list, expected):
    table, settings = spark.sql(f"SELECT {select_list}"), build_settings({"columns.item": "lines.product.id"})
    key = attributes.parse_key(table, "item", spark.sql("SELECT 0 item_id"), settings)
    assert [row.key for row in table.select("*", key.alias("key")).collect()] == expected


def test_the_row_id_of_a_blocklist_is_not_taken_for_the_item(spark):
    table, settings = spark.sql("SELECT 1 id, 2 user_id, 3 sku"), build_settings({"columns.item": "product.id"})
    with pytest.raises(InputError, match=r"rules\.blocked table has no column product\.id"):
        attributes.parse_key(table, "item", table, settings, "rules.blocked")


def build_dated_log(day_offsets):
    times = [NOW_US + offset * DAY for offset in day_offsets]
    return {"user_id": [1] * len(times), "item_id": range(len(times)), "timestamp": times}


def test_future_rows_are_rejected_and_do_not_move_the_lookback(spark):
    events, profile = clean_log(spark, build_dated_log([-9, -3, -2, 0, 30, 3300]), {"lookback": "5d"})
    assert (sorted(row.item_id for row in events.collect()), profile.rejected_counts) == ([1, 2, 3], {"future time": 2})


def test_a_log_that_is_wholly_in_the_future_is_valid(spark):
    assert clean_log(spark, build_dated_log([400, 410, 420]))[1].rejected_counts == {}


def test_a_log_that_is_mostly_in_the_future_is_refused(spark):
    with pytest.raises(InputError, match=r"future time: 2.*set as_of"):
        clean_log(spark, build_dated_log([-1, 30, 31]))


def test_the_future_starts_after_the_pinned_commit_in_any_time_zone(spark, tmp_path):
    for version in range(2):
        table = delta_helpers.write_table(tmp_path, pa.table({"user_id": [version]}), "append")
        os.utime(tmp_path / f"_delta_log/{version:020d}.json", ns=(0, 1000 * (START + 50 * version * DAY)))
    pinned = DeltaTable(spark, table).get_version().model_copy(update={"version": 0})
    max_time_us = SourceSnapshot(spark, build_settings(), {"events": pinned}).max_event_time_us
    assert 14 / 24 < (max_time_us - START) / DAY < 1
