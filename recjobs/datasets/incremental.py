"""Applies newer sources to a trained run's dataset: the changed users' histories, and a snapshot of the catalog."""

import uuid
from functools import partial

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from recjobs.data.dataset import CatalogSnapshot, Fold
from recjobs.data.segments import get_segment_path
from recjobs.datasets import catalog, segments
from recjobs.datasets.builder import build_catalog
from recjobs.datasets.content import build_content
from recjobs.datasets.histories import aggregate_histories, to_table_rows
from recjobs.datasets.history_table import HistoryBuilder, add_weights
from recjobs.datasets.id_maps import ID_MAPS, IdMaps
from recjobs.datasets.manifest import DatasetManifest
from recjobs.datasets.splitting import advance_reference_time
from recjobs.errors import InputError
from recjobs.runtime.arrow_batches import get_task_count
from recjobs.runtime.concurrency import run_concurrently
from recjobs.sources.change_set import MAX_CHANGED_USERS, ChangeSet
from recjobs.sources.digests import select_differing_keys
from recjobs.sources.events import clean_events
from recjobs.sources.signals import weigh_events
from recjobs.sources.snapshot import SourceSnapshot
from recjobs.storage.materialization import materialize
from recjobs.storage.output_store import OutputStore
from recjobs.storage.parquet_files import write_parquet


def update_dataset(
    id_maps: IdMaps, sources: SourceSnapshot, changes: ChangeSet, manifest: DatasetManifest, snapshot_prefix: str
) -> tuple[DataFrame, CatalogSnapshot, int | None]:
    """Return the changed users' histories, a new catalog snapshot and the time of the newest event.

    One scan reads all events of the changed users and all events after the run's watermark. Nothing is added to an
    earlier update, so late, duplicate and deleted events and crashes need no special handling.
    """
    _check_id_maps(id_maps.output, manifest)
    profile = manifest.profile
    rows, row_count, is_recent = sources.events, profile.row_count, F.col("time") > manifest.watermark_us
    if changes.users is not None:
        users = changes.users
        if sources.settings.columns.quantity:  # whether a recent return is in full depends on earlier purchases
            returns = weigh_events(rows.where(is_recent), sources.settings, manifest.signals).where("is_return")
            users = users.union(returns.select("user_id").dropna()).distinct()
        changed = F.broadcast(users.withColumn("changed", F.lit(True)))
        rows = rows.join(changed, "user_id", "left").where(F.col("changed") | is_recent)
        row_count = row_count // 10 + row_count * changes.user_count // max(1, profile.counts.users)
    clean = clean_events(rows, manifest.get_time_range(sources), row_count)
    events = materialize(add_weights(clean, sources.settings, manifest.signals))
    profiles, split = sources.tokens["user"], manifest.dataset.split
    user_map, item_map = run_concurrently(
        partial(id_maps.extend, "user", changes.filter(events), profiles and changes.filter(profiles)),
        partial(id_maps.extend, "item", events, sources.tokens["item"]),
    )

    def write_snapshot() -> tuple[CatalogSnapshot, int | None]:
        recent, path = events.where(is_recent), f"{snapshot_prefix}-{uuid.uuid4().hex}"
        now_us, newest_event_us = advance_reference_time(recent, split.ends_us[Fold.TEST], profile.counts.events)
        statistics = catalog.add_recent_events(_read_statistics(sources, manifest, recent), split, recent, now_us)
        content = build_content(sources, profile.content, directory := manifest.dataset.directory)
        write_parquet(build_catalog(sources, item_map.rows, statistics, content), f"{directory}/{path}")
        snapshot = CatalogSnapshot(path=path, now_us=now_us, item_count=item_map.size)
        if sources.settings.popular.by:
            rows = segments.add_indices(segments.update_segments(sources, manifest, now_us), item_map.rows)
            write_parquet(rows, f"{directory}/{get_segment_path(snapshot)}")
        return snapshot, newest_event_us or manifest.newest_event_us

    builder = HistoryBuilder(sources, user_map.rows, item_map.rows, manifest.has_purchases)
    histories = builder.build_table_rows(events, changes)
    partition = partial(changes.partition, file_count=get_task_count(profile.counts.users))
    histories, (snapshot, newest_event_us) = run_concurrently(
        partial(materialize, histories, partition), write_snapshot
    )
    return histories, snapshot, newest_event_us


def find_changed_histories(
    id_maps: IdMaps, sources: SourceSnapshot, manifest: DatasetManifest, stored_histories: DataFrame
) -> DataFrame:
    """Return the users whose events in `sources` give another history than the stored one.

    Scoring sees a user's events only through that row, so no earlier state of the source is needed.
    """
    _check_id_maps(id_maps.output, manifest)
    for kind in ID_MAPS:
        id_maps.check_id_type(f"{kind}_id", id_maps.read(kind), sources.events)
    settings, clean = (
        sources.settings,
        clean_events(sources.events, manifest.get_time_range(sources), manifest.profile.row_count),
    )
    events = add_weights(clean, settings, manifest.signals).join(id_maps.read("item"), "item_id", "left")
    current = to_table_rows(
        aggregate_histories(events.fillna({"item_index": -1}), settings, manifest.has_purchases), settings
    )
    nullable = [name for name in ("ratings", "types", "values") if name in current.columns]
    digest = F.xxhash64(
        *current.columns, *(F.transform(name, lambda value: value.isNull()) for name in nullable)
    ).alias("digest")
    stored = stored_histories.where(F.size("item_ids") > 0)  # the others have only a profile
    return select_differing_keys(stored.select("user_id", digest), current.select("user_id", digest))


def _read_statistics(sources: SourceSnapshot, manifest: DatasetManifest, recent_events: DataFrame) -> DataFrame:
    """Return the run's statistics without the events that `recent_events` cancel. Finding those takes a second scan."""
    statistics, settings = manifest.read_parquet(sources.spark, "items"), sources.settings
    pairs = recent_events.where(F.col("weight") < 0).select("user_id", "item_id").dropna()
    pairs = pairs.toDF(*pairs.columns)  # new attributes, or Spark cannot resolve the join with their own source
    if not settings.columns.has_weights or not (pair_count := pairs.count()):
        return statistics
    rows = sources.events.join(F.broadcast(pairs) if pair_count <= MAX_CHANGED_USERS else pairs, pairs.columns, "semi")
    clean = clean_events(rows, (manifest.profile.time_range_us[0], manifest.profile.last_time_us), pair_count)
    cancelled = add_weights(clean, settings, manifest.signals)
    return catalog.subtract_trends(statistics, manifest.dataset.split, cancelled)


def _check_id_maps(id_maps: OutputStore, manifest: DatasetManifest) -> None:
    """With missing or recreated id maps, the models would silently read other indices."""
    is_valid = all(id_maps[spec].exists() for spec in ID_MAPS.values())
    if is_valid and manifest.id_map_output:
        trained = manifest.read_parquet(id_maps.spark, "items")
        is_valid = trained.join(id_maps[ID_MAPS["item"]].read(), ["item_id", "item_index"], "left_anti").isEmpty()
    if not is_valid:
        remedy = "publish --from, with the origin's current location" if manifest.id_map_output else "run --cold"
        raise InputError(
            f"The id maps that the model was trained with are not in {id_maps.location}. Use recjobs {remedy}."
        )
