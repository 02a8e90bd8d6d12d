"""`buy_again`: each user's earlier purchases, ranked by how likely they are due."""

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from recjobs import options
from recjobs.config.schema import JobSettings
from recjobs.data.dataset import Fold
from recjobs.data.histories import Histories
from recjobs.data.purchases import END_OF_TIME_US, Purchases
from recjobs.datasets.builder import OptionalData
from recjobs.errors import InputError
from recjobs.evaluation import holdout
from recjobs.metrics import Metric
from recjobs.placements.repurchases import RepurchaseScorer, train_repurchases
from recjobs.runtime.arrow_batches import ON_CPU, map_batches, to_rank_array
from recjobs.storage.output_store import RANK, RUN_ID, USER_ID, TableSpec
from recjobs.train.spec import TrainingResult, TrainingSpec
from recjobs.use_cases.base import RefreshMode, ScoringInputs
from recjobs.use_cases.trained import HoldoutInputs, PlanningInputs, TrainedUseCase

MIN_REPEAT_SHARE = 0.1  # to start writing the table, which then continues down to half of it


class BuyAgain(TrainedUseCase):
    table = TableSpec(
        "buy_again",
        {
            **USER_ID,
            **RANK,
            "item_id": "An item that the user has bought, and has not returned in full",
            "score": "The probability that it is among the user's next repeats; times relative value, by the objective",
            "last_bought_at": "The user's latest purchase of it",
            "due_at": "That time plus the expected interval between purchases; it may have passed",
            **RUN_ID,
        },
        keys=("user_id", "rank"),
        user_id_columns=("user_id",),
    )
    refresh_mode = RefreshMode.CHANGED_USERS
    required_data, baseline, query_noun = OptionalData.PURCHASES, "own most frequent purchases", "users"

    class Options(options.Options):
        enabled: bool | None = None
        """Whether to write `buy_again`. By default, if at least 10% of the purchases are repeats."""

    def is_requested(self, settings: JobSettings) -> bool | None:
        return settings.get_options(self.table.name).enabled

    def plan(self, inputs: PlanningInputs) -> bool:
        if not self.is_requested(inputs.sources.settings):
            return inputs.profile.signals.repeat_share >= MIN_REPEAT_SHARE / (1 + inputs.was_enabled)
        if not inputs.profile.last_time_us:
            raise InputError("buy_again.enabled requires a time column. Select it with --set columns.time=NAME")
        return True

    def train(self, spec: TrainingSpec) -> TrainingResult:
        return train_repurchases(spec)

    def evaluate(self, inputs: HoldoutInputs) -> list[Metric]:
        model, k, names = inputs.model, inputs.k, self.list_model_names()
        cutoff_us = inputs.dataset.split.get_end_us(Fold.VALIDATION)

        def list_queries(rows: pa.RecordBatch) -> holdout.Queries:
            users, purchases = Histories.from_arrow(rows), Purchases.from_arrow(rows["purchases"])
            earlier, later = (
                purchases.select_period(None, cutoff_us),
                purchases.select_period(cutoff_us, END_OF_TIME_US).pairs,
            )
            top, baseline = model.get_scorer(RepurchaseScorer).rank_purchases(users, earlier, k, cutoff_us)
            truth = later.where(earlier.pairs.contains(later.row_indices, later.values))
            return holdout.Queries([top.items.to_padded(k), baseline.to_padded(k)], truth)

        buyers = inputs.shards.where(F.exists("purchases", lambda purchase: purchase.time_us >= cutoff_us))
        buyers = holdout.sample_rows(buyers, inputs.data.profile.counts.users)
        return holdout.compare_lists(_select_inputs(buyers), list_queries, names, k)

    def build_rows(self, inputs: ScoringInputs) -> DataFrame:
        model, n, now_us = inputs.get_model(self.table.name), inputs.settings.top_n, inputs.now_us

        def score_batch(rows: pa.RecordBatch) -> list[pa.Array]:
            purchases = Purchases.from_arrow(rows["purchases"]).select_period(None, END_OF_TIME_US)
            (items, *columns), _ = model.get_scorer(RepurchaseScorer).rank_purchases(
                Histories.from_arrow(rows), purchases, n, now_us
            )
            user_ids, item_ids = rows["user_id"].take(items.row_indices), model.get_catalog().ids.take(items.values)
            return [user_ids, to_rank_array(items), item_ids, *map(pa.array, columns)]

        users = _select_inputs(inputs.select_users())
        types = {"user_id": users.schema["user_id"].dataType, "rank": T.IntegerType(), "item_id": inputs.item_type}
        types |= {"score": T.FloatType(), "last_bought_at": T.LongType(), "due_at": T.LongType()}
        rows = map_batches(users, score_batch, n, ON_CPU, **types)
        return rows.withColumns({name: F.timestamp_micros(name) for name in ("last_bought_at", "due_at")})


def _select_inputs(users: DataFrame) -> DataFrame:
    """The events of the history are not read, so they are not sent."""
    rule_columns = [name for name in ("blocked", "segment") if name in users.columns]
    no_events = F.array().cast("array<int>").alias("item_indices")
    return users.select("user_id", "user_index", "purchases", no_events, *rule_columns)
