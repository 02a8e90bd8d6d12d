"""Runs the real job on a synthetic shop, in which each customer buys from a few aisles."""

from datetime import UTC, datetime, timedelta
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

import recjobs
from recjobs.storage.delta_table import DeltaTable

AISLES = {
    "baking": "bread tin, rolling pin, whisk, cake stand, piping bag, proofing basket, pastry brush, sieve",
    "camping": "tent, sleeping bag, camp stove, head torch, rucksack, water filter, compass, hammock",
    "coffee": "coffee grinder, moka pot, espresso cups, milk frother, French press, filter papers, tamper, kettle",
    "cycling": "bike helmet, bike pump, saddle, chain oil, bike lock, pannier, inner tube, bike lights",
    "gardening": "trowel, secateurs, watering can, seed trays, hose, rake, compost bin, plant pots",
    "guitar": "guitar strings, capo, tuner, plectrums, guitar strap, amplifier, music stand, gig bag",
    "painting": "easel, watercolours, canvas, palette, sketchbook, oil paints, brush set, charcoal",
    "running": "running shoes, race belt, sports watch, running socks, foam roller, energy gels, visor, shorts",
}
PRODUCT_LINES = ("Basic", "Classic", "Deluxe", "Pro")
REFILL_DAYS = {"piping bag": 30, "filter papers": 14, "chain oil": 40, "seed trays": 35, "guitar strings": 25}
REFILL_DAYS |= {"sketchbook": 20, "energy gels": 10}
COUNTRY_AISLES = {"France": "baking", "Italy": "coffee", "Norway": "camping"}  # the most popular one
PLACEMENT_SETTINGS = {"columns.basket": "order_id", "popular.by": "country", "audiences.items": "item_id LIKE 'Pro %'"}
CUSTOMER_COUNT, DAY_COUNT, SHOWN_CUSTOMER_COUNT = 1500, 120, 3


def generate_shop() -> tuple[pa.Table, pa.Table]:
    """Return the events and the items. An order is from one aisle, and each consumable has its own interval."""
    rng = np.random.default_rng(0)
    products = [
        (aisle, f"{line} {name}")
        for aisle, names in AISLES.items()
        for name in names.split(", ")
        for line in PRODUCT_LINES
    ]
    aisles, names = map(np.array, zip(*products, strict=True))
    popularity, rows = rng.lognormal(0, 0.7, len(products)), []
    for customer in range(CUSTOMER_COUNT):
        country = str(rng.choice(list(COUNTRY_AISLES)))
        odds = np.where(np.array(list(AISLES)) == COUNTRY_AISLES[country], 4, 1)
        for aisle in rng.choice(list(AISLES), rng.integers(1, 4), replace=False, p=odds / odds.sum()):
            weights, days = popularity * np.where(aisles == aisle, 1, 0.005), rng.uniform(0, DAY_COUNT, 3)
            for name in map(str, rng.choice(names, rng.integers(4, 9), replace=False, p=weights / weights.sum())):
                for day in np.arange(rng.choice(days), DAY_COUNT, REFILL_DAYS.get(name.split(" ", 1)[1], DAY_COUNT)):
                    time = datetime(2025, 1, 1, tzinfo=UTC) + timedelta(days=day)
                    line = {"user_id": f"customer-{customer:04d}", "item_id": name, "timestamp": time}
                    rows.append(line | {"order_id": f"{customer}-{time:%j}", "country": country})
    return pa.Table.from_pylist(rows), pa.table({"item_id": names, "aisle": aisles})


def run_demo(spark: SparkSession, directory: str, settings: dict[str, Any]) -> None:
    events, items = DeltaTable(spark, f"{directory}/shop_events"), DeltaTable(spark, f"{directory}/shop_items")
    for table, rows in zip((events, items), generate_shop(), strict=True):
        if not table.exists():
            table.write(spark.createDataFrame(rows))
    config = Path(directory, "demo.toml")
    if not config.exists():
        config.parent.mkdir(parents=True, exist_ok=True)  # the tables may be on another file system
        config.write_text(Path(__file__).with_name(config.name).read_text())
    tables: dict[str, Any] = {"events": events.location, "items": items.location, "output": directory}
    placements: dict[str, Any] = PLACEMENT_SETTINGS if "order_id" in events.read().columns else {}
    run = recjobs.run(spark, config, **tables | placements | settings)

    is_shown = F.col("user_id") < f"customer-{SHOWN_CUSTOMER_COUNT:04d}"
    purchases = events.read().where(is_shown).join(items.read(), "item_id").orderBy("aisle", "timestamp").collect()
    lists = DeltaTable(spark, f"{directory}/recommendations").read().where(is_shown & (F.col("rank") <= 6))
    recommended = lists.join(items.read(), "item_id", "left").orderBy("rank").collect()
    for customer in sorted({row.user_id for row in purchases}):
        history = [row for row in purchases if row.user_id == customer]
        print(f"\n{customer} bought")
        for aisle in dict.fromkeys(row.aisle for row in history):
            print(f"  {aisle:<10} {', '.join(dict.fromkeys(row.item_id for row in history if row.aisle == aisle))}")
        print("and is recommended")
        for row in (row for row in recommended if row.user_id == customer):
            print(f"  {row['rank']}. {row.item_id} ({row.aisle})")
    for name in run.require_data().use_cases:
        _print_first_lists(name, DeltaTable(spark, f"{directory}/{name}").read())
    print(f"\nThe tables are in {directory}, and the settings in {config}.")


def _print_first_lists(name: str, rows: DataFrame) -> None:
    key, member = rows.columns[0], rows.columns[rows.columns.index("rank") + 1]
    print(f"\nFrom {name}:")
    for value, entries in groupby(rows.where("rank <= 3").orderBy(key, "rank").limit(9).collect(), itemgetter(key)):
        print(f"  {value}: {', '.join(row[member] for row in entries)}")
