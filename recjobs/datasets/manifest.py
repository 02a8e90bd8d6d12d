"""The result of the dataset stage."""

from pydantic import BaseModel
from pyspark.sql import DataFrame, SparkSession

from recjobs.data.dataset import CatalogSnapshot, Dataset, Fold
from recjobs.datasets.profile import SourceProfile
from recjobs.datasets.source_counts import SourceCounts
from recjobs.sources.signals import SignalProfile
from recjobs.sources.snapshot import SourceSnapshot
from recjobs.storage import parquet_files


class DatasetManifest(BaseModel, frozen=True):
    """Times are microseconds since the epoch."""

    dataset: Dataset
    profile: SourceProfile
    model_names: list[str]
    """The models of the settings, without any default model that the log is too large for."""
    min_positive_rating: float | None
    watermark_us: int
    """An event after this time is new to the run."""
    newest_event_us: int | None
    """The time of the newest event that is not dated in the future."""
    cold_start: tuple[int, int]
    """The end time and the event count of the last cold run that these models descend from."""
    use_cases: list[str] = []
    """The tables that get a model of their own."""
    has_purchases: bool = False
    """Whether the shards and the histories have the column `purchases`."""
    warm_start_run_id: str | None = None
    history_version: int | None = None
    """The version of the `histories` table that the run scores. None for a run that publishes nothing."""
    id_map_output: str | None = None
    """For a promoted run, the output whose id maps its models use."""
    promoted_counts: SourceCounts | None = None
    """For a promoted run, the counts of its own source versions."""
    snapshot: CatalogSnapshot | None = None
    """For a promoted run, the catalog under its own rules."""
    seconds: float = 0

    @property
    def source_counts(self) -> SourceCounts:
        return self.promoted_counts or self.profile.counts

    @property
    def signals(self) -> SignalProfile:
        """Format 1 stored `min_positive_rating` and no profile."""
        return self.profile.signals.model_copy(update={"min_positive_rating": self.min_positive_rating})

    def get_time_range(self, sources: SourceSnapshot) -> tuple[int, int]:
        """Return the times that a valid event of the later `sources` may have. A synthetic log may be in the future."""
        first_us, last_us = self.profile.time_range_us
        is_synthetic = self.dataset.split.ends_us[Fold.TEST] > sources.max_event_time_us
        return first_us, last_us if is_synthetic else min(last_us, sources.max_event_time_us)

    def read_parquet(self, spark: SparkSession, name: str) -> DataFrame:
        return parquet_files.read_parquet(spark, f"{self.dataset.directory}/{name}")
