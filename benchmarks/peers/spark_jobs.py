"""Whole jobs from a Delta table to a Delta table, as a library's users write them. Each is one process:

python -m benchmarks.peers.spark_jobs JOB JARS EVENTS LISTS [HYPERPARAMETER...]
"""

import os
import sys
from pathlib import Path

import pyspark
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

TOP_N, EXTRA_ITEMS, RANK = 100, 20, 64


def start_session(jars):
    """Use local Delta jars, the heap size and garbage collector of recjobs, and partitions that suit the machine."""
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    conf = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.memory": f"{int(0.4 * os.sysconf('SC_PAGE_SIZE') * os.sysconf('SC_PHYS_PAGES')) >> 20}m",
        "spark.driver.extraClassPath": f"{Path(pyspark.__file__).parent}/jars/*:{jars}/*",
        "spark.driver.extraJavaOptions": "-XX:+UseParallelGC",
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.sql.shuffle.partitions": 4 * os.cpu_count(),
        "spark.databricks.delta.snapshotPartitions": 1,
        "spark.ui.enabled": False,
        "spark.ui.showConsoleProgress": False,
    }
    return SparkSession.builder.master("local[*]").config(map=conf).getOrCreate()


def run_round_trip(spark, _, table):
    spark.range(1000).write.format("delta").save(table)
    assert len(spark.read.format("delta").load(table).collect()) == 1000


def run_als(spark, events, lists, alpha, penalty):
    """Requests only 20 more items than it keeps, so a heavy user's list is short: less work than recjobs."""
    from pyspark.ml.feature import StringIndexer
    from pyspark.ml.recommendation import ALS

    print("BLAS:", spark._jvm.dev.ludovic.netlib.blas.BLAS.getInstance().getClass().getSimpleName())
    counts = spark.read.format("delta").load(events).groupBy("user_id", "item_id").count().cache()
    indexer = StringIndexer(inputCols=["user_id", "item_id"], outputCols=["user", "item"]).fit(counts)
    indices = (F.col(name).cast("int").alias(name, metadata={}) for name in ("user", "item"))
    pairs = indexer.transform(counts).select("user_id", "item_id", *indices, F.col("count").alias("rating")).cache()
    blocks = {"numUserBlocks": os.cpu_count(), "numItemBlocks": os.cpu_count()}
    model = ALS(rank=RANK, maxIter=10, implicitPrefs=True, alpha=alpha, regParam=penalty, seed=0, **blocks).fit(pairs)
    seen = pairs.groupBy("user", "user_id").agg(F.collect_list("item").alias("seen"))
    unseen = F.slice(F.filter("recommendations", lambda row: ~F.array_contains("seen", row.item)), 1, TOP_N)
    rows = model.recommendForAllUsers(TOP_N + EXTRA_ITEMS).join(seen, "user", "inner")
    rows = rows.select("user_id", F.posexplode(unseen))
    rows = rows.select("user_id", (F.col("pos") + 1).alias("rank"), "col.*")
    rows = rows.join(F.broadcast(pairs.select("item", "item_id").distinct()), "item", "inner")
    rows.select("user_id", "rank", "item_id", "rating").write.format("delta").save(lists)


def run_replay_als(spark, events, lists):
    from replay.models import ALSWrap

    _run_replay(spark, events, lists, ALSWrap(RANK, seed=0, num_item_blocks=2, num_query_blocks=2))


def run_replay_item_knn(spark, events, lists):
    from replay.models import ItemKNN

    _run_replay(spark, events, lists, ItemKNN(num_neighbours=200))


def _run_replay(spark, events, lists, model):
    """The ids are already small integers, so RePlay does not have to encode them."""
    from replay.data import Dataset, FeatureHint, FeatureInfo, FeatureSchema, FeatureType

    schema = FeatureSchema(
        [
            FeatureInfo("user_id", FeatureType.CATEGORICAL, FeatureHint.QUERY_ID),
            FeatureInfo("item_id", FeatureType.CATEGORICAL, FeatureHint.ITEM_ID),
            FeatureInfo("rating", FeatureType.NUMERICAL, FeatureHint.RATING),
        ]
    )
    ids = (F.col(name).cast("int") for name in ("user_id", "item_id"))
    log = spark.read.format("delta").load(events).select(*ids, F.lit(1.0).alias("rating"))
    dataset = Dataset(schema, log.repartition(os.cpu_count()).cache(), check_consistency=False)
    model.fit_predict(dataset, TOP_N).write.format("delta").save(lists)


if __name__ == "__main__":
    job, jars, source, target, *hyperparameters = sys.argv[1:]
    globals()[f"run_{job}"](start_session(jars), source, target, *map(float, hyperparameters))
