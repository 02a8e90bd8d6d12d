"""`publish --from` publishes one output's models to another, under other rules. `make test-oldest` runs this too."""

from types import SimpleNamespace

import pandas as pd
import pytest

import recjobs
from tests import delta_helpers
from tests.output_capture import run_cli

PINNED_ITEM, USER_COUNT, TOP_N = 199, 50, 5
pytestmark = pytest.mark.xdist_group("promotion")


@pytest.fixture(scope="module")
def promotion(published_pipeline):
    """Two promotions to one output, and a refresh of it. The second promotion sets every rule that reads a table."""
    pipeline = published_pipeline.reset()
    output, blocked_table = pipeline.directory / "promoted", pipeline.directory / "blocked"
    seen_items = delta_helpers.read_table(pipeline.events).groupby("user_id").item_id.agg(set)
    observed = SimpleNamespace(seen_items=seen_items, origin_lists=pipeline.read_lists())

    def read_rows():
        return delta_helpers.read_table(output / "recommendations")

    observed.eligible_unseen_items = sorted(set(range(200)) - seen_items[0])[:3]
    eligible_items = (int(min(seen_items[0])), *observed.eligible_unseen_items)
    rules = {"eligible": f"item_id IN {eligible_items}"}
    observed.restricted_run = recjobs.publish(pipeline.spark, output, pipeline.output, rules=rules)
    observed.restricted_lists = delta_helpers.to_lists(read_rows())

    observed.blocked_items, users = observed.origin_lists[1][:3], pd.DataFrame({"user_id": range(USER_COUNT)})
    blocked_pairs = pd.DataFrame({"user_id": 1, "item_id": observed.blocked_items})
    overrides = {
        "top_n": TOP_N,
        "rules.max_per": "{brand = 2}",
        "rules.blocked": delta_helpers.write_table(blocked_table, blocked_pairs),
        "rules.users": delta_helpers.write_table(pipeline.directory / "selected users", users),
        "rules.pinned": [PINNED_ITEM],
        "rules.boost": '{"item_id % 5 = 0" = 4}',
    }
    flags = [f"--set={key}={value}" for key, value in overrides.items()]
    run_cli("publish", "--from", pipeline.output, "--output", output, *flags)
    observed.rows = read_rows()
    observed.lists = delta_helpers.to_lists(observed.rows)

    observed.newly_blocked_item = observed.lists[2][1]
    new_pair = pd.DataFrame({"user_id": [2], "item_id": observed.newly_blocked_item})
    delta_helpers.write_table(blocked_table, new_pair, "append")
    observed.refresh_result = recjobs.refresh(pipeline.spark, output)
    observed.refreshed_lists, observed.final_origin_lists = delta_helpers.to_lists(read_rows()), pipeline.read_lists()
    return observed


def test_a_list_shrinks_to_the_eligible_unseen_items(promotion):
    assert sorted(promotion.restricted_lists[0]) == promotion.eligible_unseen_items


def test_the_metrics_are_measured_under_the_outputs_own_rules(published_pipeline, promotion):
    origin, promoted = published_pipeline.first_run.get_ndcg(), promotion.restricted_run.get_ndcg()
    assert promoted.users == origin.users
    assert promoted.value < origin.value / 3


def test_only_the_selected_users_get_lists_of_the_new_top_n(promotion):
    assert {user: len(items) for user, items in promotion.lists.items()} == dict.fromkeys(range(USER_COUNT), TOP_N)


def test_max_per_limits_the_items_of_one_brand(promotion):
    rows = promotion.rows
    assert rows.groupby(["user_id", rows.item_id % 3]).size().max() == 2


def test_a_pinned_item_ranks_first_unless_seen(promotion):
    for user, items in promotion.lists.items():
        assert (items[0] == PINNED_ITEM) == (PINNED_ITEM not in promotion.seen_items[user])


def test_blocked_pairs_are_excluded(promotion):
    assert not set(promotion.lists[1]) & set(promotion.blocked_items)


def test_boosted_items_are_overrepresented(promotion):
    assert (promotion.rows.item_id % 5 == 0).mean() > 0.3


def test_a_refresh_applies_a_new_blocked_pair_to_its_user_only(promotion):
    assert promotion.refresh_result.users == 1
    assert promotion.newly_blocked_item not in promotion.refreshed_lists[2]


def test_the_origin_is_unchanged(promotion):
    assert promotion.final_origin_lists == promotion.origin_lists
