"""`bought_together`: the items that are most likely to share a basket with each item."""

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from recjobs import options
from recjobs.config.schema import JobSettings
from recjobs.data.baskets import Baskets
from recjobs.data.dataset import Fold
from recjobs.datasets.baskets import select_lines
from recjobs.datasets.builder import OptionalData
from recjobs.errors import InputError
from recjobs.evaluation import holdout
from recjobs.metrics import Metric
from recjobs.placements.complements import ComplementScorer, train_complements
from recjobs.runtime.arrow_batches import ON_CPU, create_index_range, map_batches, to_rank_array
from recjobs.storage.output_store import ITEM_ID, RANK, RUN_ID, TableSpec
from recjobs.train.spec import TrainingResult, TrainingSpec
from recjobs.use_cases.base import RefreshMode, ScoringInputs
from recjobs.use_cases.trained import HoldoutInputs, PlanningInputs, TrainedUseCase

CANDIDATES_PER_RANK = 20  # sizes a batch: a candidate's features take as much memory as several list entries


class BoughtTogether(TrainedUseCase):
    table = TableSpec(
        "bought_together",
        {
            **ITEM_ID,
            **RANK,
            "related_item_id": "An eligible item that is bought with it",
            "score": "The probability that it is in the item's next basket; times relative value, by the objective",
            "basket_count": "The number of baskets with both items; 0 if the pair is inferred",
            **RUN_ID,
        },
        keys=("item_id", "rank"),
    )
    refresh_mode = RefreshMode.WITH_ALL_USERS
    required_data, baseline, query_noun = OptionalData.BASKETS, "most shared baskets", "basket lines"

    class Options(options.Options):
        enabled: bool | None = None
        """Whether to write `bought_together`. By default, if `columns.basket` is set."""

    def is_requested(self, settings: JobSettings) -> bool:
        if (enabled := settings.get_options(self.table.name).enabled) and not settings.columns.basket:
            raise InputError("bought_together.enabled requires columns.basket. Set it with --set columns.basket=NAME")
        return enabled is not False and bool(settings.columns.basket)

    def plan(self, inputs: PlanningInputs) -> bool:
        if select_lines(inputs.sources, inputs.profile).isEmpty():
            name = inputs.sources.settings.columns.basket
            raise InputError(f"No purchase has a value in columns.basket = {name}. Name the order id, or unset it.")
        return True

    def train(self, spec: TrainingSpec) -> TrainingResult:
        return train_complements(spec)

    def evaluate(self, inputs: HoldoutInputs) -> list[Metric]:
        model, dataset, k, n = inputs.model, inputs.dataset, inputs.k, max(inputs.k, inputs.sources.settings.top_n)

        def list_queries(_: pa.RecordBatch) -> holdout.Queries:
            scorer, baskets = model.get_scorer(ComplementScorer), Baskets.read(dataset)
            anchors, truth = scorer.build_test_queries(baskets.where(baskets.folds == Fold.TEST))
            anchors, rows = np.unique(anchors, return_inverse=True)
            parts = np.array_split(anchors, 1 + len(anchors) * n * CANDIDATES_PER_RANK // 2**20)
            lists = np.vstack([scorer.rank_items(part, n).items.to_padded(n)[:, :k] for part in parts])
            baseline = np.vstack([scorer.index.retrieve_baseline(part, k) for part in parts])
            return holdout.Queries([lists[rows], baseline[rows]], truth)

        return holdout.compare_lists(
            create_index_range(inputs.sources.spark, 1), list_queries, self.list_model_names(), k
        )

    def build_rows(self, inputs: ScoringInputs) -> DataFrame:
        model, similarity_model, n = (
            inputs.get_model(self.table.name),
            inputs.find_similarity_model(),
            inputs.settings.top_n,
        )

        def score_batch(rows: pa.RecordBatch) -> list[pa.Array]:
            scorer, anchors = model.get_scorer(ComplementScorer), rows["id"].to_numpy()
            anchors, ids = anchors[scorer.catalog.present_mask[anchors]], scorer.catalog.ids
            items, *columns = scorer.rank_with_fallback(anchors, n, similarity_model)
            return [
                ids.take(anchors[items.row_indices]),
                to_rank_array(items),
                ids.take(items.values),
                *map(pa.array, columns),
            ]

        types = {"item_id": inputs.item_type, "rank": T.IntegerType(), "related_item_id": inputs.item_type}
        types |= {"score": T.FloatType(), "basket_count": T.LongType()}
        return map_batches(inputs.select_items(), score_batch, n * CANDIDATES_PER_RANK, ON_CPU, **types)
