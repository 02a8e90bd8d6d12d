"""`popular_by_segment`: the list for an anonymous user of each country, store or other segment."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from recjobs.config.schema import JobSettings
from recjobs.data.dataset import Fold
from recjobs.data.histories import Histories
from recjobs.data.segments import get_segment_path
from recjobs.datasets.builder import OptionalData
from recjobs.errors import InputError
from recjobs.evaluation import holdout
from recjobs.kernels.ragged import Ragged
from recjobs.metrics import Metric
from recjobs.placements import segments as placement
from recjobs.runtime.arrow_batches import (
    create_index_range,
    explode_ranked,
    get_scored_types,
    map_batches,
    to_scored_lists,
)
from recjobs.sources import segments
from recjobs.storage.output_store import ITEM_ID, RANK, RUN_ID, TableSpec
from recjobs.train.spec import TrainingResult, TrainingSpec
from recjobs.use_cases.base import RefreshMode, ScoringInputs
from recjobs.use_cases.popular_items import MIN_LENGTH
from recjobs.use_cases.trained import HoldoutInputs, PlanningInputs, TrainedUseCase

MAX_SEGMENTS = 50_000


class PopularBySegment(TrainedUseCase):
    table = TableSpec(
        placement.NAME,
        {
            **RANK,
            **ITEM_ID,
            "score": "The item's share of the segment's recent interactions, shrunk towards its overall share",
            **RUN_ID,
        },
        has_custom_keys=True,
    )
    refresh_mode = RefreshMode.ALWAYS
    required_data, baseline, query_noun = OptionalData.SEGMENTS, "popular_items", "interactions"

    def get_table(self, settings: JobSettings) -> TableSpec:
        keys = dict.fromkeys(segments.list_column_names(settings), "The segment's value of this column of popular.by")
        return replace(self.table, columns=keys | self.table.columns)

    def is_requested(self, settings: JobSettings) -> bool:
        return bool(segments.list_column_names(settings))

    def plan(self, inputs: PlanningInputs) -> bool:
        rows, names = segments.select_segmented_events(inputs.sources), inputs.sources.settings.popular.by
        if not (count := rows.select(segments.hash_segment()).distinct().limit(MAX_SEGMENTS + 1).count()):
            raise InputError(
                f"No event has a value for all of popular.by = {names}. Check the columns and the user ids."
            )
        if count > MAX_SEGMENTS:
            raise InputError(f"popular.by = {names} gives over {MAX_SEGMENTS:,} segments. Choose coarser columns.")
        return True

    def train(self, spec: TrainingSpec) -> TrainingResult:
        return placement.train_segments(spec)

    def evaluate(self, inputs: HoldoutInputs) -> list[Metric]:
        model, dataset, k = inputs.model, inputs.dataset, inputs.k
        n = max(k, inputs.sources.settings.top_n, MIN_LENGTH)

        def list_queries(_: pa.RecordBatch) -> holdout.Queries:
            hashes, items = placement.sample_queries(dataset, Fold.TEST, model.get_catalog().eligible)
            hashes, rows = np.unique(hashes, return_inverse=True)
            lists = model.get_scorer(placement.SegmentScorer).list_items(hashes, n).items[:, :k]
            overall = replace(model, name="trending").recommend(Histories.for_anonymous_user(), n).items[:, :k]
            return holdout.Queries([lists[rows], overall[0 * rows]], Ragged.from_padded(items[:, None]))

        return holdout.compare_lists(
            create_index_range(inputs.sources.spark, 1), list_queries, self.list_model_names(), k
        )

    def build_rows(self, inputs: ScoringInputs) -> DataFrame:
        model, n = inputs.get_model(self.table.name), max(inputs.settings.top_n, MIN_LENGTH)

        def score_batch(rows: pa.RecordBatch) -> list[pa.Array]:
            batch = model.get_scorer(placement.SegmentScorer).list_items(rows["hash"].to_numpy(), n)
            return [rows["hash"], *to_scored_lists(batch.items, batch.scores, model.get_catalog().ids)]

        values = self._select_segments(inputs).withColumn("hash", segments.hash_segment())
        lists = map_batches(
            values.select("hash"), score_batch, n, hash=T.LongType(), **get_scored_types(inputs.item_type)
        )
        rows = explode_ranked(lists.join(values, "hash", "inner"), "item_id", "segment")
        return rows.select("segment.*", "rank", "item_id", "score")

    def _select_segments(self, inputs: ScoringInputs) -> DataFrame:
        """Those of the events, and those that only the users table has, which get the overall list."""
        sources = inputs.sources
        values = inputs.data.read_parquet(sources.spark, get_segment_path(inputs.snapshot)).select("key.segment")
        users = sources.read_table("users") if "users" in sources.versions else None
        if others := segments.find_user_segments(users, inputs.histories, inputs.settings):
            converted = F.col("segment").try_cast(values.schema["segment"].dataType)
            others = others.join(inputs.id_maps.read("user"), "user_id", "left_semi")
            is_lossless = segments.hash_segment(converted) == segments.hash_segment()
            values = values.union(others.where(is_lossless).select(converted))
        return values.distinct().coalesce(1)
