"""A shop whose log has a planted answer for each placement.

Item `i` is in aisle `i // 20`, and each user shops in aisle `user % 6`. An even item is usually bought with the next
odd one. A user buys their staple every 10 days, and every order has a bag. A user's country follows from the aisle.
"""

import numpy as np
import pandas as pd

from tests.synthetic_data import DAY, START, to_events

PLACEMENT_QUERIES = ("buy_again", "campaign", "cart", "segment_list")
USER_COUNT, AISLE_COUNT, AISLE_SIZE, STAPLE_DAYS = 360, 6, 20, 10
FIRST_STAPLE, BAG, LONE_ITEM, WITHDRAWN_ITEM = 120, 126, 127, 19
COUNTRIES = ("France", "Spain")
NEW_USER, ISLAND_USER = 1000, 7
CAMPAIGN_ITEMS = (0, 20, 40)


def get_aisle(user):
    return user % AISLE_COUNT


def get_country(user):
    return "Iceland" if user == ISLAND_USER else COUNTRIES[get_aisle(user) % 2]


def to_lines(rows):
    """`rows` are (user, item, day, quantity). One user's lines of one day are an order. Item 2 is expensive."""
    lines = pd.DataFrame(rows, columns=["user_id", "item_id", "day", "quantity"])
    lines["order_id"] = lines.user_id.astype(str) + "/" + lines.day.astype(str)
    lines["revenue"] = lines.quantity * np.where(lines.item_id == 2, 50.0, 5.0)
    lines["country"] = lines.user_id.map(get_country)
    return to_events(lines.assign(time=START + (lines.pop("day") * DAY).astype("int64")))


def generate_events():
    rng, rows = np.random.default_rng(0), []
    for user in range(USER_COUNT):
        for day in np.arange(rng.uniform(0, STAPLE_DAYS), 100, STAPLE_DAYS):
            items = {BAG, FIRST_STAPLE + get_aisle(user)}
            if rng.random() < 0.5:
                items.add(first := get_aisle(user) * AISLE_SIZE + 2 * rng.integers(AISLE_SIZE // 2))
                items.add(first + (rng.random() < 0.9))
            rows += [(user, item, day, 2) for item in items]
    rows += [(user, LONE_ITEM, 50.5, 1) for user in range(0, 120, AISLE_COUNT)]
    return to_lines(rows)


def generate_items():
    ids = np.arange(LONE_ITEM + 1)
    aisles = [f"aisle {index}" for index in ids // AISLE_SIZE]
    columns = {"aisle": aisles, "title": [f"item {index}" for index in ids], "in_stock": ids != WITHDRAWN_ITEM}
    return pd.DataFrame({"item_id": ids, **columns, "margin": np.where(ids == 4, 900, 30)})


def generate_users():
    return pd.DataFrame({"user_id": [NEW_USER, NEW_USER + 1], "country": ["Spain", "Peru"]})
