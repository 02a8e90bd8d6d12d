"""The batch job on edge-case event logs."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import recjobs
from recjobs.errors import ConflictError
from recjobs.storage.delta_table import DeltaTable
from tests import delta_helpers, synthetic_data
from tests.conftest import use_codegen
from tests.synthetic_data import DAY, START

EXTREME_IDS = [2**31, 2**53, 2**53 + 1, -1, 0]
ITEM_IDS = np.array([*EXTREME_IDS, 10, 500, 99999, *range(1000, 1092)])


def run_job(spark, directory, log, **settings):
    events = delta_helpers.write_table(directory / "events", synthetic_data.to_events(pd.DataFrame(log)))
    run = recjobs.run(spark, events=events, output=directory / "output", training={"max_steps": 20}, **settings)
    rows = delta_helpers.read_table(directory / "output/recommendations")
    return SimpleNamespace(run=run, rows=rows, output=directory / "output")


def get_list_lengths(rows):
    return {user: len(items) for user, items in delta_helpers.to_lists(rows).items()}


@pytest.fixture(scope="module")
def extreme_run(spark, tmp_path_factory):
    """Has `EXTREME_IDS`. User 1 has seen every item, user 2 all but three, and user 3 has a million events."""
    rng = np.random.default_rng(0)
    histories = {1: ITEM_IDS, 2: ITEM_IDS[3:], 3: rng.choice(ITEM_IDS[:50], 10**6)}
    histories |= dict.fromkeys(EXTREME_IDS, ITEM_IDS[20:25])
    log = pd.concat(pd.DataFrame({"user_id": user, "item_id": items}) for user, items in histories.items())
    log = log.assign(time=START + rng.integers(50 * DAY, size=len(log)))
    with use_codegen(spark):
        return run_job(spark, tmp_path_factory.mktemp("extreme"), log, top_n=50)


def test_a_list_is_short_only_if_too_few_items_are_unseen(extreme_run):
    assert get_list_lengths(extreme_run.rows) == {2: 3, 3: 50} | dict.fromkeys(EXTREME_IDS, 50)


def test_short_lists_are_counted(extreme_run):
    assert extreme_run.run.counts["short lists"] == 2


def test_extreme_integer_ids_are_preserved(extreme_run):
    rows = extreme_run.rows
    assert set(rows.item_id[rows.user_id == 2]) == {2**31, 2**53, 2**53 + 1}
    assert rows.item_id.isin(ITEM_IDS).all()
    assert (rows.user_id.dtype, rows.item_id.dtype) == (np.int64, np.int64)


def test_a_long_history_is_truncated(extreme_run):
    assert delta_helpers.read_table(extreme_run.output / "histories").item_ids.map(len).max() == 1000


@pytest.mark.parametrize(
    ("log", "expected_lengths"),
    [
        ({"user_id": 1, "item_id": range(5), "time": START + np.arange(5) * DAY}, {}),
        (
            {"user_id": range(6), "item_id": [1, 2, 3] * 2, "time": START + np.arange(6) * DAY},
            dict.fromkeys(range(6), 2),
        ),
        ({"user_id": np.arange(20) // 4, "item_id": np.arange(20) % 7, "time": START}, dict.fromkeys(range(5), 3)),
    ],
    ids=["one user", "one event per user", "one timestamp"],
)
def test_a_degenerate_log_gets_valid_lists(spark, tmp_path, log, expected_lengths):
    rows = run_job(spark, tmp_path, log).rows
    assert get_list_lengths(rows) == expected_lengths
    assert rows.empty or rows.merge(pd.DataFrame(log)).empty


def test_an_empty_event_table_is_rejected(spark, tmp_path):
    with pytest.raises(recjobs.InputError, match="has no rows"):
        run_job(spark, tmp_path, synthetic_data.generate_log(user_count=1)[:0])
    assert not (tmp_path / "output").exists()


def test_a_table_that_recjobs_did_not_create_is_not_modified(spark, tmp_path):
    delta_helpers.write_table(tmp_path / "output/metrics", pd.DataFrame({"revenue": [1]}))
    with pytest.raises(recjobs.InputError, match="metrics was not created by recjobs"):
        run_job(spark, tmp_path, synthetic_data.generate_log(user_count=2))
    assert delta_helpers.get_versions(tmp_path / "output") == {"metrics": 0}


def test_the_second_append_on_one_head_conflicts_after_compaction(spark, tmp_path):
    table = DeltaTable(spark, delta_helpers.write_table(tmp_path / "ids", pd.DataFrame({"id": [0]})))
    head = table.get_head()
    table.commit(spark.range(1, 2), head, append=True)
    table.compact()
    with pytest.raises(ConflictError, match="concurrent transaction"):
        table.commit(spark.range(2, 3), head, append=True)
    assert sorted(delta_helpers.read_table(tmp_path / "ids").id) == [0, 1]


@pytest.fixture(scope="module")
def weighted_run(spark, tmp_path_factory):
    """Each user buys 4 items of one group, views 4 of a second, and gives 1 star to 8 of a third.

    Each group also has an item without events. `group_offset` is a row's group minus the user's first, modulo 8.
    """
    directory, rng, events = tmp_path_factory.mktemp("weighted"), np.random.default_rng(0), []
    for user in range(400):
        for step, (count, event_type, stars) in enumerate([(4, "Purchase", None), (4, "view", None), (8, "review", 1)]):
            item_ids = (user + step * (1 + user % 3)) % 8 * 25 + rng.choice(25, count, replace=False)
            events += [(user, item, START + rng.integers(100 * DAY), event_type, stars) for item in item_ids]
        events.append((user, user % 8 * 25 + rng.integers(25), START, "review", 5))
    log = pd.DataFrame(events, columns=["user_id", "item_id", "time", "kind", "stars"])
    items = pd.DataFrame({"item_id": range(208), "aisle": [*np.arange(200) // 25, *range(8)]})
    items_table, columns = delta_helpers.write_table(directory / "items", items), {"type": "kind", "rating": "stars"}
    result = run_job(spark, directory, log, top_n=25, items=items_table, columns=columns)
    result.rows["group_offset"] = (result.rows.item_id.map(items.aisle) - result.rows.user_id) % 8
    return result


def test_the_positive_rating_threshold_is_inferred(weighted_run):
    assert weighted_run.run.data.min_positive_rating == 3


def test_purchases_outweigh_views(weighted_run):
    rows = weighted_run.rows
    assert (rows.group_offset[rows["rank"] <= 5] == 0).mean() > 0.8


def test_groups_with_low_ratings_are_not_recommended(weighted_run):
    rows = weighted_run.rows
    assert (rows.group_offset == 2 * (1 + rows.user_id % 3)).mean() < 0.02


def test_items_without_events_are_recommended_as_new_items(weighted_run):
    rows = weighted_run.rows
    assert set(rows.item_id[rows.source == "new_items"]) == set(range(200, 208))
