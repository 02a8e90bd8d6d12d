"""A synthetic log of any size, generated in Spark. An event is a function of its index, so a log can be extended."""

from functools import cached_property

from pyspark.sql import Window
from pyspark.sql import functions as F

from benchmarks.quality import PAIR, format_ndcg

ITEM_COUNT, CATEGORY_SIZE, EVENTS_PER_USER, DAYS, START_SECONDS = 100_000, 200, 20, 100, 1_700_000_000
HUB_COUNT, HUB_SHARE, BOT_SHARE, NOISE_SHARE = 100, 0.1, 0.001, 0.1
SAMPLED_USERS = 50_000


def generate_events(spark, size, start=0, stop=None, item_count=ITEM_COUNT):
    """Return events `start` to `stop` of the log whose first `size` events span 100 days.

    Users, categories and the items of a category each follow a power law. A user has three categories, of which the
    last changes every 25 days, and a category's popularity ranking rotates by one item every 5 days. 10% of the events
    go to 100 hub items, 10% to a random category, and 0.1% come from one bot. The string keys seed the hashes.
    """

    def draw_uniform(*keys):
        return F.pmod(F.xxhash64(*(F.lit(key) if isinstance(key, str) else key for key in keys)), 2**30) / 2**30

    def draw_skewed(count, power, *keys):
        return F.floor(count * F.pow(draw_uniform(*keys), power))

    index, stop, category_count = F.col("id"), stop or size, item_count // CATEGORY_SIZE
    day, user = index * DAYS / size, draw_skewed(size // EVENTS_PER_USER, 1.5, index, "user")
    slot, kind = draw_skewed(3, 1.5, index, "slot"), draw_uniform(index, "kind")
    period = F.when(slot == 2, F.floor(day / 25 + draw_uniform(user, "phase"))).otherwise(0)
    is_bot, preferred = draw_uniform(index, "bot") < BOT_SHARE, draw_skewed(category_count, 1.5, user, slot, period)
    category = F.when(is_bot | (kind > 1 - NOISE_SHARE), draw_skewed(category_count, 1, index, "aisle"))
    offset = F.pmod(draw_skewed(CATEGORY_SIZE, 3, index, "place") + F.floor(day / 5), F.lit(CATEGORY_SIZE))
    hub = draw_skewed(HUB_COUNT, 3, index, "hub") * (item_count // HUB_COUNT) + 1
    return spark.range(start, stop, numPartitions=1 + (stop - start) // 1_000_000).select(
        F.when(is_bot, -1).otherwise(user).alias("user_id"),
        F.when(kind < HUB_SHARE, hub)
        .otherwise(category.otherwise(preferred) * CATEGORY_SIZE + offset)
        .alias("item_id"),
        F.timestamp_seconds(START_SECONDS + day * 86_400).alias("timestamp"),
    )


class SyntheticLog:
    """A log in Delta. Its ground truth is the new items that sampled users interact with in the next five days."""

    def __init__(self, spark, directory, size, item_count=ITEM_COUNT):
        self.spark, self.size, self.item_count, self.path = spark, size, item_count, directory / f"events-{size}"
        self.is_sampled = F.pmod("user_id", F.lit(max(1, size // EVENTS_PER_USER // SAMPLED_USERS))) == 0
        self.append_events(0, size)

    def generate_events(self, start, stop):
        return generate_events(self.spark, self.size, start, stop, self.item_count)

    def append_events(self, start, stop):
        self.generate_events(start, stop).write.format("delta").mode("append").save(str(self.path))

    def read_table(self, path):
        return self.spark.read.format("delta").load(str(path))

    @cached_property
    def past(self):
        return self.generate_events(0, self.size).where(self.is_sampled).select(PAIR).localCheckpoint()

    @cached_property
    def truth(self):
        future = self.generate_events(self.size, self.size * 21 // 20).join(self.past, "user_id", "left_semi")
        return future.join(self.past, PAIR, "left_anti").select(PAIR).distinct().toArrow().to_pandas()

    def format_ndcg(self, lists):
        top_rows = lists.where(self.is_sampled & (F.col("rank") <= 10)).select(*PAIR, "rank")
        return format_ndcg(top_rows.toArrow().to_pandas(), self.truth)

    def build_trending_lists(self, output):
        popular = F.broadcast(self.read_table(output / "popular_items").where("rank <= 40"))
        unseen = self.past.select("user_id").distinct().crossJoin(popular).join(self.past, PAIR, "left_anti")
        return unseen.withColumn("rank", F.row_number().over(Window.partitionBy("user_id").orderBy("rank")))
