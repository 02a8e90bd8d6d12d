"""`buy_again`, `bought_together`, `audiences` and `popular_by_segment`, through a run and the commands that follow it.

Each fixture changes the output of the previous one, and keeps the tables as they were then.
"""

from types import SimpleNamespace

import duckdb
import pandas as pd
import pyarrow as pa
import pytest

import recjobs
from tests import delta_helpers
from tests.operations import shop_fixture as shop
from tests.operations.notebook_runner import ROOT, execute_notebook
from tests.output_capture import capture_output

SCHEMA, SIZE, TOP_N = "placements", 25, 6
KEYS = {
    "buy_again": ("user_id", "item_id"),
    "bought_together": ("item_id", "related_item_id"),
    "audiences": ("item_id", "user_id"),
    "popular_by_segment": ("country", "item_id"),
    "recommendations": ("user_id", "item_id"),
}
BLOCKED_USER, PARTIAL_USER, FULL_USER = 12, 18, 24
CONFIG = f"""
models = ["als"]
top_n = {TOP_N}
history.max_events = 8
rules.eligible = "in_stock"
audiences.size = {SIZE}
"""
pytestmark = pytest.mark.xdist_group("placements")


def read_tables(spark, schema=SCHEMA, **observations):
    tables = {name: spark.table(f"{schema}.{name}").toArrow().to_pandas() for name in KEYS}
    return SimpleNamespace(**tables, **observations)


def to_lists(tables, name):
    """Also assert that ranks have no gaps, members are distinct and scores do not increase."""
    key, member = KEYS[name]
    rows = getattr(tables, name)
    return delta_helpers.to_lists(rows[["rank", "score"]].assign(user_id=rows[key], item_id=rows[member]))


@pytest.fixture(scope="module")
def published(spark, tmp_path_factory):
    directory, events = tmp_path_factory.mktemp("placements"), shop.generate_events()
    blocked = pd.DataFrame({"user_id": [BLOCKED_USER] * 2, "item_id": [shop.FIRST_STAPLE, 0]})
    sources = {"events": events, "items": shop.generate_items(), "users": shop.generate_users(), "blocked": blocked}
    paths = {name: delta_helpers.write_table(directory / name, rows) for name, rows in sources.items()}
    (directory / "config.toml").write_text(f'{CONFIG}users = "{paths["users"]}"\nrules.blocked = "{paths["blocked"]}"')
    settings = {
        "events": paths["events"],
        "items": paths["items"],
        "output": SCHEMA,
        "work_dir": str(directory / "work"),
        "config": str(directory / "config.toml"),
        "columns.basket": "order_id",
        "columns.quantity": "quantity",
        "columns.value": "revenue",
        "audiences.items": f"item_id IN {(*shop.CAMPAIGN_ITEMS, shop.WITHDRAWN_ITEM)}",
        "popular.by": "country",
    }
    with capture_output() as captured:
        widgets = {key.replace(".", "_"): value for key, value in settings.items()}
        displayed = execute_notebook(spark, "5_placements.py", **widgets)
    metrics = spark.table(f"{SCHEMA}.metrics").toPandas().set_index(["model", "metric"]).value
    observations = {"summary": captured.stdout, "html": recjobs.report(spark, SCHEMA).html, "displayed": displayed}
    return read_tables(spark, events=events, paths=paths, settings=settings, metrics=metrics, **observations)


def test_the_notebook_shows_four_tables(published):
    assert [len(rows) > 0 for rows in published.displayed] == [True] * 4


@pytest.mark.parametrize("name", list(KEYS)[:4])
def test_every_column_has_a_comment(spark, published, name):
    assert all(field.metadata["comment"] for field in spark.table(f"{SCHEMA}.{name}").schema)


def test_buy_again_ranks_what_a_user_buys_regularly_first(published):
    lists = to_lists(published, "buy_again")
    del lists[BLOCKED_USER]
    assert all(set(items[:2]) == {shop.BAG, shop.FIRST_STAPLE + shop.get_aisle(user)} for user, items in lists.items())


def test_buy_again_reads_the_purchases_that_the_history_truncates(published):
    bought = published.events.query("item_id != @shop.WITHDRAWN_ITEM").groupby("user_id").item_id.agg(set)
    lists = to_lists(published, "buy_again")
    del lists[BLOCKED_USER]
    assert all(
        set(items) <= bought[user] and len(items) == min(TOP_N, len(bought[user])) for user, items in lists.items()
    )


def test_a_regular_purchase_is_due_one_interval_after_the_last(published):
    bags = published.buy_again.query("item_id == @shop.BAG").set_index("user_id").sort_index()
    assert (
        bags.last_bought_at.tolist()
        == published.events.query("item_id == @shop.BAG").groupby("user_id").timestamp.max().tolist()
    )
    assert ((bags.due_at - bags.last_bought_at) / pd.Timedelta(days=1)).between(9.9, 10.1).all()


def test_bought_together_finds_the_planted_pairs(published):
    lists = to_lists(published, "bought_together")
    assert all(item - 1 in lists[item][:2] for item in range(1, shop.FIRST_STAPLE, 2))


def test_an_item_in_every_basket_is_related_to_nothing(published):
    assert shop.BAG not in set(published.bought_together.related_item_id)


def test_basket_count_is_the_number_of_shared_baskets(published):
    lines = published.events[["order_id", "item_id"]]
    expected = lines.merge(lines, on="order_id").value_counts(["item_id_x", "item_id_y"])
    rows = published.bought_together.set_index(["item_id", "related_item_id"]).basket_count
    assert rows.tolist() == expected.reindex(rows.index, fill_value=0).tolist()


def test_an_item_without_a_shared_basket_gets_its_similar_items(spark, published):
    similar = spark.table(f"{SCHEMA}.similar_items").where(f"item_id = {shop.LONE_ITEM}").orderBy("rank").collect()
    expected = [row.similar_item_id for row in similar if row.similar_item_id != shop.BAG]
    assert to_lists(published, "bought_together")[shop.LONE_ITEM][: len(expected)] == expected


def test_an_audience_holds_users_of_the_items_aisle_who_have_not_bought_it(published):
    lists = to_lists(published, "audiences")
    assert {item: len(users) for item, users in lists.items()} == dict.fromkeys(shop.CAMPAIGN_ITEMS, SIZE)
    assert published.audiences.merge(published.events, on=["user_id", "item_id"]).empty
    assert all(shop.get_aisle(user) == item // shop.AISLE_SIZE for item, users in lists.items() for user in users[:15])


def test_a_segment_lists_its_own_best_sellers(published):
    lists = to_lists(published, "popular_by_segment")
    assert set(lists["France"][:4]) == {shop.BAG, 120, 122, 124}
    assert set(lists["Spain"][:4]) == {shop.BAG, 121, 123, 125}


@pytest.mark.parametrize("country", ["Iceland", "Peru"])
def test_a_segment_of_one_user_or_of_none_gets_the_overall_list(spark, published, country):
    overall = spark.table(f"{SCHEMA}.popular_items").orderBy("rank").toPandas().item_id.tolist()
    assert to_lists(published, "popular_by_segment")[country][:20] == overall[:20]


def test_a_user_without_history_gets_the_list_of_their_segment(published):
    expected = to_lists(published, "popular_by_segment")["Spain"][:TOP_N]
    assert to_lists(published, "recommendations")[shop.NEW_USER] == expected
    assert set(published.recommendations.query("user_id == @shop.NEW_USER").source) == {"trending_backfill"}


@pytest.mark.parametrize("name", KEYS)
def test_no_table_offers_an_ineligible_item(published, name):
    column = "related_item_id" if name == "bought_together" else "item_id"
    assert shop.WITHDRAWN_ITEM not in set(getattr(published, name)[column])


def test_the_blocklist_applies_to_buy_again(published):
    assert shop.FIRST_STAPLE not in to_lists(published, "buy_again")[BLOCKED_USER]


@pytest.mark.parametrize("name", list(KEYS)[:4])
def test_each_table_is_measured_beside_its_baseline(published, name):
    value, baseline = (published.metrics[model, "ndcg"] for model in (name, f"{name}_baseline"))
    assert value > max(0.95 * baseline, 0.01)
    for text in (published.summary, published.html):
        assert f"{value:.4f}" in text
        assert f"{baseline:.4f}" in text


def test_the_summary_gives_the_share_of_repeats(published):
    repeat_share = published.events.duplicated(["user_id", "item_id"]).mean()
    assert f"{repeat_share:.0%} of the purchases repeat" in published.summary


def test_a_value_column_adds_revenue_metrics(published):
    assert published.metrics["als", "revenue"] > published.metrics["trending", "revenue"]
    assert 0 < published.metrics["als", "revenue_recall"] <= 1


@pytest.mark.parametrize("name", shop.PLACEMENT_QUERIES)
def test_a_query_gives_the_same_rows_in_spark_and_duckdb(spark, published, name):
    query = (ROOT / f"sql/{name}.sql").read_text().replace("17850", "0").replace("22423", "1").replace("22699", "3")
    tables = {name: spark.table(f"{SCHEMA}.{name}") for name in (*KEYS, "popular_items")}
    tables["items"] = spark.read.format("delta").load(published.paths["items"])
    tables = {name: rows for name, rows in tables.items() if f" {name}" in query}
    try:
        with duckdb.connect() as connection:
            for table_name, rows in tables.items():
                rows.createTempView(table_name)
                connection.register(table_name, rows.toArrow())
            assert pa.table(connection.sql(query)).to_pylist() == spark.sql(query).toArrow().to_pylist() != []
    finally:
        for table_name in tables:
            spark.catalog.dropTempView(table_name)


@pytest.fixture(scope="module")
def refreshed(spark, published):
    """One user returns part of a staple, and one all of it. An audience loses a buyer and a blocked user."""
    buyer, blocked_user = to_lists(published, "audiences")[20][:2]
    rows = [(PARTIAL_USER, shop.FIRST_STAPLE, 100.1, -3), (FULL_USER, shop.FIRST_STAPLE, 100.1, -20)]
    rows += [(buyer, 20, 100.2, 1), *((user, 50, 100.3, 1) for user in range(200, 260))]
    lines = shop.to_lines(rows)
    lines.loc[lines.item_id == 50, "country"] = "Chile"
    delta_helpers.write_table(published.paths["events"], lines, "append")
    blocked = pd.DataFrame({"user_id": [blocked_user], "item_id": [20]})
    delta_helpers.write_table(published.paths["blocked"], blocked, "append")
    assert recjobs.refresh(spark, SCHEMA).users < 70
    return read_tables(spark, buyer=buyer, blocked_user=blocked_user)


def test_a_partial_return_keeps_the_item_and_a_full_one_removes_it(refreshed):
    lists = to_lists(refreshed, "buy_again")
    assert shop.FIRST_STAPLE in lists[PARTIAL_USER][:2]
    assert shop.FIRST_STAPLE not in lists[FULL_USER]


def test_histories_weigh_a_partial_return_0_and_a_full_one_minus_1(spark, refreshed):
    rows = spark.table(f"{SCHEMA}.histories").where(f"user_id IN ({PARTIAL_USER}, {FULL_USER})").collect()
    assert {row.user_id: row.weights[-1] for row in rows} == {PARTIAL_USER: 0, FULL_USER: -1}


def test_a_refresh_takes_buyers_and_blocked_users_out_of_an_audience(published, refreshed):
    before, after = (to_lists(tables, "audiences")[20] for tables in (published, refreshed))
    assert not {refreshed.buyer, refreshed.blocked_user} & set(after)
    assert {user for user in before[2:10] if not 200 <= user < 260} <= set(after)


def test_a_refresh_adds_a_new_segment(refreshed):
    assert to_lists(refreshed, "popular_by_segment")["Chile"][0] == 50


@pytest.fixture(scope="module")
def promoted(spark, published, refreshed):
    overrides = {
        "audiences.items": "item_id >= 0",
        "audiences.by": "aisle",
        "objective": "value",
        "rules.boost": "margin",
    }
    recjobs.publish(spark, "campaign", SCHEMA, **overrides, **{"bought_together.enabled": False})
    return {name: spark.table(f"campaign.{name}").toPandas() for name in ("audiences", "recommendations")}


def test_a_promotion_chooses_other_audiences_without_training(promoted):
    rows = promoted["audiences"]
    assert list(rows) == ["aisle", "rank", "user_id", "score", "run_id"]
    assert set(rows.aisle) == {f"aisle {index}" for index in range(shop.AISLE_COUNT)}  # everyone has bought a bag


@pytest.mark.parametrize("item", [2, 4], ids=["value objective", "boost expression"])
def test_value_and_margin_move_an_item_up(refreshed, promoted, item):
    tables = refreshed.recommendations, promoted["recommendations"]
    before, after = (((rows.item_id == item) & (rows["rank"] <= 2)).sum() for rows in tables)
    assert after > 1.5 * before


def test_a_promotion_can_omit_a_table(spark, promoted):
    assert not spark.catalog.tableExists("campaign.bought_together")


@pytest.fixture(scope="module")
def second_run(spark, published, promoted):
    """Forced: on this small log, the warm ALS loses so much coverage that the gate refuses its lists."""
    settings = published.settings | {"audiences.by": "aisle", "audiences.items": "item_id < 40"}
    run = recjobs.run(spark, force=True, **settings)
    return read_tables(spark, run=run)


def test_a_warm_run_writes_every_table_and_may_change_the_audiences_key(second_run):
    assert second_run.run.warm_start_run_id
    assert set(second_run.audiences.aisle) == {"aisle 0", "aisle 1"}
    assert all(set(getattr(second_run, name).run_id) == {second_run.run.run_id} for name in KEYS)


@pytest.fixture(scope="module")
def restored(spark, published, second_run):
    """The first user of an audience is erased after a rollback."""
    recjobs.rollback(spark, SCHEMA)
    erased_user = to_lists(before := read_tables(spark), "audiences")[40][0]
    recjobs.erase(spark, SCHEMA, [erased_user])
    return read_tables(spark, before=before, erased_user=erased_user)


@pytest.mark.parametrize("name", list(KEYS)[:4])
def test_a_rollback_restores_the_table(published, restored, name):
    assert set(getattr(restored, name).run_id) == set(getattr(published, name).run_id)
    assert list(getattr(restored, name)) == list(getattr(published, name))


def test_erasure_removes_the_user_and_closes_the_gap_in_an_audience(restored):
    assert restored.erased_user not in {*restored.audiences.user_id, *restored.buy_again.user_id}
    assert to_lists(restored, "audiences")[40] == to_lists(restored.before, "audiences")[40][1:]
