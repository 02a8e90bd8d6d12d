import re
from datetime import UTC, datetime
from unittest.mock import Mock

import pytest

from recjobs.config import loader
from recjobs.errors import InputError
from recjobs.settings import load_settings
from recjobs.workflows import warm_start

REQUIRED_SETTINGS = {"events": "log", "output": "recs"}


def test_overrides_replace_single_keys_of_the_file(tmp_path):
    (tmp_path / "job.toml").write_text('events = "log"\noutput = "recs"\n[mind]\ninterests = 2\nwindow = 9\n')
    settings = load_settings(tmp_path / "job.toml", {"mind": {"window": 7}, "columns.user": "customer"})
    assert (settings.mind.interests, settings.mind.window, settings.columns.user) == (2, 7, "customer")


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("top_n=5", 5),
        ("where=a = 'b'", "a = 'b'"),
        ('models=["mind", "trending"]', ["mind", "trending"]),
        ("models=[mind,trending]", ["mind", "trending"]),
        ("models=trending", ["trending"]),
        ("as_of=2024-03-01", datetime(2024, 3, 1, tzinfo=UTC)),
    ],
)
def test_assignment_value_is_parsed_as_toml_or_string(assignment, expected):
    key, value = loader.parse_assignment(assignment)
    assert getattr(load_settings(None, REQUIRED_SETTINGS | {key: value}), key) == expected


@pytest.mark.parametrize(
    ("overrides", "expected_key"),
    [({"mind.intrests": 2}, "mind.interests"), ({"topn": 2}, "top_n")],
)
def test_unknown_key_error_suggests_the_nearest_key(overrides, expected_key):
    with pytest.raises(InputError, match=re.escape(expected_key)):
        load_settings(None, REQUIRED_SETTINGS | overrides)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"top_n": 0}, r"top_n\b.*\b0\b"),
        ({"models": ["mined"]}, "unknown model mined; choose from mind"),
        ({"lookback": 30}, r"lookback\b.*\b30\b.*30d"),
    ],
)
def test_invalid_value_error_names_the_value(overrides, message):
    with pytest.raises(InputError, match=message):
        load_settings(None, REQUIRED_SETTINGS | overrides)


@pytest.mark.parametrize(("rules", "is_warm"), [({"max_per": {"brand": 2}}, True), ({"match": {"a": "b"}}, False)])
def test_only_some_rules_may_change_for_a_warm_run(rules, is_warm):
    tables = {"events": "e", "output": "o", "items": "i", "users": "u"}
    runs = [Mock(get_resolved_settings=load_settings(None, tables | more).flatten) for more in ({}, {"rules": rules})]
    before, after = map(warm_start._get_training_settings, runs)
    assert (before == after) == is_warm


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"objective": "value"}, "requires a revenue column"),
        ({"bought_together.enabled": True}, "requires columns.basket"),
        ({"audiences.by": "brand"}, "requires the items table"),
        ({"audiences.size": 5}, "requires audiences.items"),
        ({"audiences.by": "Rank", "items": "catalog"}, "also a column of audiences"),
        ({"popular.by": "country,score"}, "repeats a name, or one of"),
        ({"popular.by": "Customer ID", "columns.user": "customer_id"}, "names the user id"),
        ({"rules.boost": "margin", "rules.boost.on_sale": 2}, "Keep one of them"),
        ({"rules.boost.on_sale": 20}, "factors from 0.1 to 10"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        load_settings(None, REQUIRED_SETTINGS | overrides)
