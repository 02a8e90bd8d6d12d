"""The catalog's statistics of each item within each segment of `popular.by`. Their `key` is a struct of the two."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from recjobs.data.dataset import Split
from recjobs.data.segments import SEGMENT_DIRECTORY
from recjobs.datasets import catalog
from recjobs.datasets.history_table import add_weights
from recjobs.datasets.manifest import DatasetManifest
from recjobs.datasets.profile import SourceProfile
from recjobs.datasets.splitting import assign_folds
from recjobs.sources.events import clean_events
from recjobs.sources.segments import hash_segment, select_segmented_events
from recjobs.sources.snapshot import SourceSnapshot


def aggregate_segments(sources: SourceSnapshot, profile: SourceProfile, split: Split) -> DataFrame:
    events = _select_events(sources, profile, (profile.time_range_us[0], profile.last_time_us), profile.row_count)
    has_negatives = profile.signals.negative_count > 0 or bool(sources.settings.columns.quantity)
    folded = assign_folds(events, split, sources.settings.seed)
    return catalog.aggregate_statistics(folded, split, has_negatives=has_negatives, key="key")


def update_segments(sources: SourceSnapshot, manifest: DatasetManifest, now_us: int) -> DataFrame:
    """Decay a run's statistics to `now_us`, and add the events after its watermark."""
    time_range_us = manifest.watermark_us + 1, manifest.get_time_range(sources)[1]
    recent = _select_events(sources, manifest.profile, time_range_us, manifest.profile.row_count // 10)
    statistics = manifest.read_parquet(sources.spark, SEGMENT_DIRECTORY)
    return catalog.add_recent_events(statistics, manifest.dataset.split, recent, now_us, key="key")


def add_indices(statistics: DataFrame, item_ids: DataFrame) -> DataFrame:
    """Add the `segment_hash` and the `item_index` by which workers read the statistics."""
    rows = statistics.select("*", "key.segment", "key.item_id").join(item_ids, "item_id", "inner")
    return rows.withColumn("segment_hash", hash_segment()).drop("segment", "item_id")


def _select_events(
    sources: SourceSnapshot, profile: SourceProfile, time_range_us: tuple[int, int], row_count: int
) -> DataFrame:
    events = clean_events(select_segmented_events(sources), time_range_us, row_count, "segment")
    weighted = add_weights(events, sources.settings, profile.signals)
    return weighted.drop("value").withColumn("key", F.struct("segment", "item_id"))
