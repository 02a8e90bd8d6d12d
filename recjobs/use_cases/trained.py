"""The interface of an output table that has a model of its own, and a metric beside a baseline."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from recjobs.config.schema import JobSettings
from recjobs.data.dataset import Dataset
from recjobs.datasets.builder import OptionalData
from recjobs.datasets.id_maps import IdMaps
from recjobs.datasets.manifest import DatasetManifest
from recjobs.datasets.profile import SourceProfile
from recjobs.metrics import Metric
from recjobs.rank.model_bundle import ModelReference
from recjobs.sources.snapshot import SourceSnapshot
from recjobs.train.spec import TrainingResult, TrainingSpec
from recjobs.use_cases.base import CheckResult, GateSample, ScoringInputs, UseCase, require_valid_lists

MAX_CHECKED_RANK = 20


@dataclass(frozen=True)
class PlanningInputs:
    sources: SourceSnapshot
    profile: SourceProfile
    was_enabled: bool
    """Whether the live run writes the table."""


@dataclass(frozen=True)
class HoldoutInputs:
    sources: SourceSnapshot
    id_maps: IdMaps
    data: DatasetManifest
    """Its test fold is the ground truth."""
    model: ModelReference
    """The table's model from before that fold. For a warm run, it is the previous run's."""
    shards: DataFrame
    """The rows of the users who get a list, with the columns that the rules add."""
    retriever_names: tuple[str, ...]

    @property
    def dataset(self) -> Dataset:
        return self.data.dataset

    @property
    def k(self) -> int:
        return self.sources.settings.evaluation.k[0]


class TrainedUseCase(UseCase):
    """Its table has lists: some key columns, then `rank`, then the list's member."""

    required_data: ClassVar[OptionalData]
    """What the dataset must hold for its model."""
    baseline: ClassVar[str]
    """Describes the baseline of `evaluate`."""
    query_noun: ClassVar[str]
    """What `evaluate` averages over, in the plural."""

    @abstractmethod
    def is_requested(self, settings: JobSettings) -> bool | None:
        """Return whether `settings` ask for the table, or None if the log decides. Refuse a conflict."""

    def plan(self, inputs: PlanningInputs) -> bool:
        """Return whether the log supports the table. Raise `InputError` if it does not, and the table is requested."""
        return True

    @abstractmethod
    def train(self, spec: TrainingSpec) -> TrainingResult:
        """Save the model of each fold up to `spec.last_fold`. This runs on an executor."""

    @abstractmethod
    def evaluate(self, inputs: HoldoutInputs) -> list[Metric]:
        """Return the metrics of the model and of the baseline, named by `list_model_names`. NDCG comes first."""

    def list_model_names(self) -> tuple[str, str]:
        return self.table.name, f"{self.table.name}_baseline"

    def is_enabled(self, inputs: ScoringInputs) -> bool:
        return self.table.name in inputs.data.use_cases

    def check_rows(self, sample: GateSample) -> list[CheckResult]:
        columns = list(self.get_table(sample.inputs.settings).columns)
        *keys, _, member = columns = columns[: columns.index("rank") + 2]
        rows = self.build_rows(sample.inputs).where(F.col("rank") <= MAX_CHECKED_RANK).select(columns).toArrow()
        require_valid_lists(self.table.name, rows.to_pandas(), keys, member)
        return [CheckResult(passed=True, text=f"{len(rows):,} sampled rows of {self.table.name} are valid.")]
