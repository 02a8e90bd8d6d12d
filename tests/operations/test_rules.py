"""The rules that depend on event types, event times and user attributes, in one run."""

import pandas as pd
import pytest

import recjobs
from tests import delta_helpers, synthetic_data
from tests.synthetic_data import DAY, START

DUTCH_USER, ACTIVE_USER, INACTIVE_USER = 0, 1, 2
ITEMS = pd.DataFrame(
    {
        "item_id": range(8),
        "sold_in": ["NL|BE"] * 6 + ["BE", None],
        "aisle": ["sofas"] * 3 + ["coffee", "lamps"] + ["coffee"] * 3,
    }
)
RULES = {
    "match": {"sold_in": "country"},
    "seen_for": "30d",
    "seen_for_type": {"view": "never", "cart": "forever"},
    "repeat_after": {"aisle = 'coffee'": "7d"},
    "active_within": "60d",
}
pytestmark = pytest.mark.xdist_group("rules")


@pytest.fixture(scope="module")
def lists(spark, tmp_path_factory):
    """`top_n` exceeds the item count, so each list holds every item that the rules allow."""
    directory = tmp_path_factory.mktemp("rules")
    history = [(0, "purchase", 40), (1, "purchase", 5), (2, "view", 5), (3, "purchase", 10), (4, "Cart", 50)]
    rows = [(DUTCH_USER, *event) for event in history]
    rows += [(user, item, "view", age) for user, age in [(ACTIVE_USER, 0), (INACTIVE_USER, 80)] for item in range(8)]
    log = pd.DataFrame(rows, columns=["user_id", "item_id", "kind", "age_days"])
    log["time"] = START + (100 - log.pop("age_days")) * DAY
    sources = {
        "events": synthetic_data.to_events(log),
        "items": ITEMS,
        "users": pd.DataFrame({"user_id": [DUTCH_USER], "country": ["NL"]}),
    }
    tables = {name: delta_helpers.write_table(directory / name, rows) for name, rows in sources.items()}
    recjobs.run(spark, **tables, output=directory / "output", models="trending", columns={"type": "kind"}, rules=RULES)
    return delta_helpers.to_lists(delta_helpers.read_table(directory / "output/recommendations"))


@pytest.mark.parametrize(
    ("item_id", "expected"),
    [
        pytest.param(0, True, id="purchased before seen_for"),
        pytest.param(1, False, id="purchased within seen_for"),
        pytest.param(2, True, id="event type that never counts as seen"),
        pytest.param(3, True, id="purchased before repeat_after"),
        pytest.param(4, False, id="event type that counts as seen forever"),
        pytest.param(5, True, id="matching country"),
        pytest.param(6, False, id="other country"),
        pytest.param(7, False, id="null country"),
    ],
)
def test_an_item_is_recommended_only_if_the_rules_allow_it(lists, item_id, expected):
    assert (item_id in lists[DUTCH_USER]) == expected


def test_a_user_without_attributes_matches_every_item(lists):
    assert sorted(lists[ACTIVE_USER]) == list(range(8))


def test_only_active_users_get_a_list(lists):
    assert set(lists) == {DUTCH_USER, ACTIVE_USER}
