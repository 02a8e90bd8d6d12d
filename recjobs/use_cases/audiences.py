"""`audiences`: for chosen items, brands or categories, the users who are most likely to buy for the first time."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
from pydantic import Field
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

from recjobs import options
from recjobs.config.schema import JobSettings
from recjobs.data.dataset import SHARD_COLUMNS, Fold, Shard
from recjobs.data.histories import HISTORY_COLUMNS, Histories
from recjobs.data.purchases import END_OF_TIME_US, Purchases
from recjobs.datasets.builder import OptionalData
from recjobs.datasets.id_maps import IdMaps
from recjobs.errors import InputError
from recjobs.evaluation import holdout
from recjobs.metrics import Metric, compute_ndcg
from recjobs.placements.audiences import AudienceScorer, list_bought_items, train_audiences
from recjobs.rank.batch_scoring import get_rule_columns
from recjobs.runtime.arrow_batches import TaskOptions, map_batches
from recjobs.runtime.logs import logger
from recjobs.runtime.top_rows import keep_top_rows
from recjobs.sources import columns
from recjobs.sources.audiences import select_members
from recjobs.sources.snapshot import SourceSnapshot
from recjobs.storage.materialization import create_temp_path, materialize
from recjobs.storage.output_store import RANK, RUN_ID, TableSpec
from recjobs.storage.parquet_files import write_parquet
from recjobs.train.spec import TrainingResult, TrainingSpec
from recjobs.use_cases.base import RefreshMode, ScoringInputs
from recjobs.use_cases.trained import HoldoutInputs, PlanningInputs, TrainedUseCase

MAX_AUDIENCES = 10_000  # every user is scored for each
MIN_FILL = 0.95  # of `size`. A refresh that would leave an audience shorter rescores all users.
MAX_TEST_USERS, TEST_DEPTH = 20_000, 100

type ScoreFunction = Callable[[pa.RecordBatch], tuple[np.ndarray, np.ndarray, np.ndarray | bool]]
"""Maps a batch to its user indices, the scores [users, groups], negative if excluded, and the mask of the hits."""


class Audiences(TrainedUseCase):
    table = TableSpec(
        "audiences",
        {
            **RANK,
            "user_id": "A user who has bought none of the audience's items, and whom the rules allow",
            "score": "The expected number of first purchases in the next holdout window; it compares across users",
            **RUN_ID,
        },
        user_id_columns=("user_id",),
        has_custom_keys=True,
        ranks_users=True,
    )
    refresh_mode = RefreshMode.MERGED
    required_data, baseline, query_noun = OptionalData.PURCHASES, "most active users", "audiences"

    class Options(options.Options):
        items: str | None = None
        """A SQL condition on `items`. Each eligible item that satisfies it gets a list of users in `audiences`."""
        by: str | None = None
        """A column of `items`, such as `brand`. Each of its values gets an audience, instead of each item."""
        size: int = Field(1000, ge=1, le=1_000_000)
        """The number of users in each audience."""

        def list_source_keys(self) -> list[str]:
            return ["items"] if self.items or self.by else []

    def get_table(self, settings: JobSettings) -> TableSpec:
        key = {_get_key_name(settings): "The item, or the value of audiences.by, that the audience is for"}
        return replace(self.table, columns=key | self.table.columns)

    def is_requested(self, settings: JobSettings) -> bool:
        section = settings.get_options(self.table.name)
        if (is_requested := bool(section.items or section.by)) and not settings.items:
            raise InputError("audiences requires the items table. Pass it with --set items=TABLE")
        if not is_requested and section.size != self.Options().size:
            raise InputError("audiences.size requires audiences.items. Set it with --set 'audiences.items=CONDITION'")
        if _get_key_name(settings).lower() in (*self.table.columns, "generated_at"):
            raise InputError(
                f"audiences.by = {section.by} is also a column of audiences. Rename it in the items table."
            )
        return is_requested

    def plan(self, inputs: PlanningInputs) -> bool:
        """The end of a campaign must not stop a nightly job, so only a new setting must match an item."""
        section = inputs.sources.settings.get_options(self.table.name)
        with columns.translate_evaluation_errors("audiences.items", section.items):
            count = _select_members(inputs.sources, inputs.sources.events).select("audience").distinct().count()
        if count > MAX_AUDIENCES:
            raise InputError(
                f"The settings choose {count:,} audiences, and the limit is {MAX_AUDIENCES:,}, as every user is scored "
                "for each. Narrow audiences.items, or group the items with audiences.by."
            )
        if not count and not inputs.was_enabled:
            settings = " and ".join(f'audiences.{key} = "{value}"' for key, value in section if value and key != "size")
            raise InputError(f"No item has an audience under {settings}. Change that, or unset it.")
        return True

    def train(self, spec: TrainingSpec) -> TrainingResult:
        return train_audiences(spec)

    def evaluate(self, inputs: HoldoutInputs) -> list[Metric]:
        """Each audience has two groups: an even one for the model, and an odd one for the baseline."""
        directory, _, audience_count = _write_members(inputs.sources, inputs.id_maps)
        model, names, split = inputs.model, inputs.retriever_names, inputs.dataset.split
        k = min(TEST_DEPTH, inputs.sources.settings.get_options(self.table.name).size)

        def score_batch(rows: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            scorer, shard = model.get_scorer(AudienceScorer, directory, names), Shard.from_arrow(rows)
            users, purchases = shard.get_histories(Fold.VALIDATION), Purchases.from_arrow(rows["purchases"])
            earlier, later = (list_bought_items(shard, purchases, split, fold) for fold in (Fold.VALIDATION, Fold.TEST))
            scores = scorer.score_users(users, earlier)
            paired_scores = np.stack([scores, np.where(scores < 0, scores, scorer.score_activity(users)[:, None])], 2)
            return users.users, paired_scores.reshape(len(users), -1), scorer.find_audiences(later).repeat(2, 1)

        shards = holdout.sample_rows(inputs.shards, inputs.data.profile.counts.users, MAX_TEST_USERS)
        shards = shards.select(*dict.fromkeys([*SHARD_COLUMNS, "purchases", *get_rule_columns(shards)]))
        hits = _rank_users(shards, score_batch, 2 * audience_count, k).where("is_hit")
        ranks = F.collect_list(F.when(F.col("rank") <= k, F.col("rank")))
        groups = hits.groupBy("group").agg(F.count("*").alias("count"), ranks.alias("ranks")).orderBy("group").collect()
        values = [compute_ndcg(np.ones(1), np.array([one.ranks]), np.array([one["count"]]), k)[0] for one in groups]
        pairs = zip(self.list_model_names(), (values[::2], values[1::2]), strict=True)
        return [Metric.from_values(name, "ndcg", k, np.array(ndcgs)) for name, ndcgs in pairs if ndcgs]

    def build_rows(self, inputs: ScoringInputs) -> DataFrame:
        directory, members, audience_count = _write_members(inputs.sources, inputs.id_maps)
        model, names = inputs.get_model(self.table.name), inputs.list_embedding_models()
        size = inputs.settings.get_options(self.table.name).size

        def score_batch(rows: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray, bool]:
            users, purchases = Histories.from_arrow(rows), Purchases.from_arrow(rows["purchases"])
            bought = purchases.select_period(None, END_OF_TIME_US).pairs
            return users.users, model.get_scorer(AudienceScorer, directory, names).score_users(users, bought), False

        users = inputs.select_users()
        selected = users.select(*dict.fromkeys([*HISTORY_COLUMNS, "times", "purchases", *get_rule_columns(users)]))
        rows = _rank_users(selected, score_batch, audience_count, size).where(F.col("rank") <= size)
        values = members.select(F.col("audience_index").alias("group"), "audience").distinct()
        rows = rows.join(F.broadcast(values), "group", "inner")
        rows = rows.join(inputs.histories.select("user_index", "user_id"), "user_index", "inner")
        key = F.col("audience").alias(_get_key_name(inputs.settings))
        return (
            rows.repartitionByRange(inputs.file_count, "audience")
            .sortWithinPartitions("audience", "rank")
            .select(key, "rank", "user_id", "score")
        )

    def merge_rows(self, inputs: ScoringInputs, live_rows: DataFrame) -> DataFrame | None:
        """The users below a full audience's last score are unknown, so a changed user enters only above it."""
        key, size = _get_key_name(inputs.settings), inputs.settings.get_options(self.table.name).size
        is_full = F.count("*") >= MIN_FILL * size
        thresholds = live_rows.groupBy(key).agg(F.when(is_full, F.min("score")).alias("_threshold")).dropna()
        changed = self.build_rows(inputs).join(thresholds, key, "left")
        changed = changed.where("_threshold IS NULL OR score >= _threshold")
        rows = changed.drop("_threshold").unionByName(inputs.changes.exclude(live_rows).drop("run_id"))
        rank = F.row_number().over(Window.partitionBy(key).orderBy(F.desc("score"), "user_id"))
        rows = materialize(rows.withColumn("rank", rank).where(F.col("rank") <= size))
        still_full = rows.groupBy(key).agg(is_full.alias("_is_full")).where("_is_full").toDF("_key", "_is_full")
        return rows if thresholds.toDF("_key", "_threshold").join(still_full, "_key", "left_anti").isEmpty() else None


def _get_key_name(settings: JobSettings) -> str:
    return columns.to_output_name(settings.get_options("audiences").by or "item_id")


def _select_members(sources: SourceSnapshot, events: DataFrame) -> DataFrame:
    section = sources.settings.get_options("audiences")
    return select_members(sources.read_table("items"), events, sources.settings, section.items, section.by)


def _write_members(sources: SourceSnapshot, id_maps: IdMaps) -> tuple[str, DataFrame, int]:
    """Return the directory that `AudienceScorer` reads, its rows and the number of audiences."""
    item_ids, directory = id_maps.read("item"), create_temp_path()
    members = _select_members(sources, item_ids).join(item_ids, "item_id", "inner")
    index = F.dense_rank().over(Window.partitionBy(F.lit(0)).orderBy("audience")) - 1
    members = members.select("audience", index.alias("audience_index"), "item_index")
    members = write_parquet(members.where(F.col("audience_index") < MAX_AUDIENCES), directory)
    if (count := members.select("audience").distinct().count()) == MAX_AUDIENCES:  # a refresh has already committed
        logger.warning(f"audiences has reached its limit of {MAX_AUDIENCES:,}, and a run would refuse any more")
    elif not count:
        logger.warning("No item has an audience under audiences.items and audiences.by, so audiences is empty")
    return directory, members, count


def _rank_users(users: DataFrame, score_batch: ScoreFunction, group_count: int, k: int) -> DataFrame:
    """Return at least the top `k` users of each `group`, and all hits. Only a `rank` up to `k` is exact."""

    def list_pairs(rows: pa.RecordBatch) -> list[pa.Array]:
        user_indices, scores, is_hit = score_batch(rows)
        indices, groups = pairs = np.nonzero(scores >= 0)
        hits = np.broadcast_to(is_hit, scores.shape)[pairs]
        arrays = groups.astype(np.int32), user_indices[indices].astype(np.int32), scores[pairs], hits
        return list(map(pa.array, arrays))

    types = {"group": T.IntegerType(), "user_index": T.IntegerType(), "score": T.FloatType(), "is_hit": T.BooleanType()}
    task_options = TaskOptions(combine=partial(keep_top_rows, k=k))
    rows = map_batches(users if group_count else users.limit(0), list_pairs, max(1, group_count), task_options, **types)
    best_first = Window.partitionBy("group").orderBy(F.desc("score"), "user_index")
    return rows.withColumn("rank", F.row_number().over(best_first))
