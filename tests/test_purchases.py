"""Which events are purchases, how quantities net returns, and expressions of money."""

import pandas as pd
import pytest

from recjobs.datasets.history_table import add_weights
from recjobs.errors import InputError
from recjobs.sources.columns import parse_number_expression, translate_evaluation_errors
from recjobs.sources.signals import SignalProfile, profile_signals
from tests.event_helpers import build_settings, clean_log

# Each case is one item's lines: (second, type, quantity). The expected weights are those of its events, in order.
RETURN_CASES = {
    "partial return": ([(1, "buy", 5), (2, "buy", -2)], [4, 0]),
    "full return": ([(1, "buy", 5), (2, "buy", -5)], [4, -1]),
    "full return in two parts": ([(1, "buy", 5), (2, "buy", -2), (3, "buy", -3)], [4, 0, -1]),
    "return type with a positive quantity": ([(1, "buy", 5), (2, "Refund", 2)], [4, 0]),
    "return type without a quantity": ([(1, "buy", 5), (2, "Refund", None)], [4, -1]),
    "return at the time of the purchase": ([(1, "buy", 5), (1, "buy", -1)], [4, 0]),
    "return of a purchase before the log": ([(1, "buy", -9), (2, "buy", 2), (3, "buy", -1)], [-1, 4, 0]),
    "later purchase": ([(1, "buy", 1), (2, "buy", -1), (3, "buy", 9)], [4, -1, 4]),
    "distinct lines of one order": ([(1, "buy", 1), (1, "buy", 2), (2, "buy", -2)], [4, 0]),
    "duplicate line": ([(1, "buy", 2), (1, "buy", 2), (2, "buy", -2)], [4, -1]),
    "fractional quantities": ([(1, "buy", 0.1), (2, "buy", 0.2), (3, "buy", -0.3)], [4, 4, -1]),
    "cart event adds no units": ([(1, "cart", 5), (2, "buy", 1), (3, "buy", -1)], [2, 4, -1]),
    "removal from the cart": ([(1, "buy", 1), (2, "cart", -1)], [4, 0]),
    "dislike": ([(1, "buy", 5), (2, "dislike", 1)], [4, -1]),
}


@pytest.fixture(scope="module")
def netted_events(spark):
    rows = [(1, case, *line) for case, (lines, _) in RETURN_CASES.items() for line in lines]
    log = pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp", "type", "units"]).assign(total=10)
    overrides = {"columns.type": "type", "columns.quantity": "units", "columns.value": "total"}
    events = add_weights(clean_log(spark, log, overrides)[0], build_settings(overrides), SignalProfile())
    return events.orderBy("time", "is_return").toArrow().to_pandas().groupby("item_id")


@pytest.mark.parametrize("case", RETURN_CASES)
def test_a_return_is_negative_only_if_no_unit_is_left(netted_events, case):
    assert netted_events.get_group(case).weight.tolist() == RETURN_CASES[case][1]


def test_a_return_subtracts_its_value_whatever_its_sign(netted_events):
    assert netted_events.get_group("partial return").value.tolist() == [10, -10]


@pytest.mark.parametrize(
    ("types", "expected"),
    [
        (["Order Completed", "cart", "checkout", "order_viewed"], {"Order Completed"}),
        (["view", "cart", "wishlist"], {"cart", "wishlist"}),
    ],
    ids=["by name", "by the highest weight"],
)
def test_purchases_are_recognized(spark, types, expected):
    log, overrides = {"user_id": [1] * len(types), "item_id": types, "type": types}, {"columns.type": "type"}
    events, settings = clean_log(spark, log, overrides)[0], build_settings(overrides)
    purchases = add_weights(events, settings, profile_signals(events, settings)).where("is_purchase")
    assert {row.type for row in purchases.collect()} == expected


def test_a_quantity_that_is_not_a_number_rejects_its_row(spark):
    log = {"user_id": [1] * 4, "item_id": [1, 2, 3, 4], "units": ["2", "", None, "two"]}
    assert clean_log(spark, log, {"columns.quantity": "units"})[1].rejected_counts == {"quantity is not a number": 1}


@pytest.mark.parametrize(
    ("expression", "message"),
    [("1 / (price - 1)", "DIVIDE_BY_ZERO"), ("max(price)", "one row only"), ("'a'", "number")],
)
def test_an_invalid_boost_expression_is_refused_by_name(spark, expression, message):
    items = spark.range(3).toDF("price")
    with (
        pytest.raises(InputError, match=f"rules.boost.*{message}"),
        translate_evaluation_errors("rules.boost", expression),
    ):
        items.select(parse_number_expression(items, expression, "rules.boost")).collect()
