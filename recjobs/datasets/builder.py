"""Builds a run's dataset: id maps, training shards, the catalog, neighbor sets and the `histories` table."""

from dataclasses import dataclass
from enum import Flag, auto
from functools import partial

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from recjobs.config.schema import JobSettings
from recjobs.data import committed_files
from recjobs.data.baskets import BASKET_DIRECTORY
from recjobs.data.dataset import Dataset, Fold, Split
from recjobs.data.segments import SEGMENT_DIRECTORY
from recjobs.datasets import baskets, catalog, histories, item_users, rule_columns, segments, splitting
from recjobs.datasets.content import build_content
from recjobs.datasets.history_table import (
    HISTORIES,
    HistoryBuilder,
    HistoryWriter,
    add_weights,
    get_history_fingerprint,
)
from recjobs.datasets.id_maps import IdMaps
from recjobs.datasets.manifest import DatasetManifest
from recjobs.datasets.neighbor_search import find_item_neighbors
from recjobs.datasets.profile import SourceProfile, evaluate_item_rules
from recjobs.errors import InputError
from recjobs.runtime.arrow_batches import create_index_range, get_task_count
from recjobs.runtime.concurrency import run_concurrently
from recjobs.runtime.logs import logger
from recjobs.sources import attributes, signals
from recjobs.sources.events import find_rating_levels
from recjobs.sources.snapshot import SourceSnapshot
from recjobs.storage.materialization import uncache_rows
from recjobs.storage.parquet_files import write_parquet

EVENTS_PER_SHARD = 500_000
MAX_ITEMS, MAX_ITEM_NEIGHBORS = 50_000_000, 100_000_000  # every worker holds them all
MAX_STORED_USERS, MAX_STORED_EVENTS = 10_000_000, 300_000_000  # for a model that `stores_all_users`


@dataclass(frozen=True)
class WarmStart:
    run_id: str
    previous: DatasetManifest
    split: Split
    """Holds out only the events since the previous run."""


class OptionalData(Flag):
    NONE = 0
    PURCHASES = auto()
    BASKETS = auto()
    SEGMENTS = auto()


@dataclass(frozen=True)
class DatasetSpec:
    profile: SourceProfile
    directory: str
    model_names: list[str]
    rating_levels: list[float]
    use_cases: tuple[str, ...] = ()
    """The tables that get a model of their own."""
    optional_data: OptionalData = OptionalData.NONE
    """What those models read."""
    live_directory: str | None = None
    """That of the live run, whose text embeddings are reused."""


def plan_dataset(
    directory: str, events: DataFrame, profile: SourceProfile, settings: JobSettings, model_names: list[str]
) -> DatasetSpec:
    """Of `model_names`, one that the log is too large for is refused if `models` is set, and otherwise left out."""
    if (counts := profile.counts).items > MAX_ITEMS:
        raise InputError(
            f"The log has {counts.items:,} items, and the limit is {MAX_ITEMS:,}, as each worker holds the catalog. "
            "Check that columns.item names the item, or narrow the log with where or lookback."
        )
    classes = {name: settings.get_model_class(name) for name in model_names}
    is_too_large = counts.users > MAX_STORED_USERS or counts.events > MAX_STORED_EVENTS
    for name in [name for name, model_class in classes.items() if model_class.stores_all_users and is_too_large]:
        limit = (
            f"{name} holds every user in memory, and is limited to {MAX_STORED_USERS:,} users and "
            f"{MAX_STORED_EVENTS:,} events; this log has {counts.users:,} and {counts.events:,}."
        )
        if "models" in settings.model_fields_set:
            raise InputError(f"{limit} Set a lookback, or use a model such as mind.")
        logger.info(f"{limit} It is left out.")
        del classes[name]
    predicts_ratings = any(model_class.predicts_ratings for model_class in classes.values())
    rated = signals.clear_unrated(events, settings.signals, profile.signals.min_positive_rating)
    return DatasetSpec(profile, directory, list(classes), find_rating_levels(rated) if predicts_ratings else [])


def build_dataset(
    id_maps: IdMaps,
    sources: SourceSnapshot,
    events: DataFrame,
    spec: DatasetSpec,
    history_writer: HistoryWriter | None,
    warm_start: WarmStart | None,
) -> DatasetManifest:
    """Write the dataset of the clean `events`. Without a `history_writer`, the `histories` table is left unchanged."""
    spark, settings, directory, profile = sources.spark, sources.settings, spec.directory, spec.profile
    history_version = None
    choose_split = partial(splitting.choose_split, events, profile.last_time_us, settings.evaluation)
    user_map, item_map, split = run_concurrently(
        *(partial(id_maps.extend, kind, events, sources.tokens[kind]) for kind in ("user", "item")),
        lambda: warm_start.split if warm_start else choose_split(),
    )
    cold_start = warm_start.previous.cold_start if warm_start else (split.ends_us[Fold.TEST], profile.counts.events)
    min_positive_rating = profile.signals.min_positive_rating
    weighted = add_weights(events, settings, profile.signals)
    folded, folds = splitting.assign_folds(weighted, split, settings.seed), [Fold.TEST] if warm_start else list(Fold)
    file_count = get_task_count(profile.counts.users if warm_start else user_map.size)
    with_purchases = OptionalData.PURCHASES in spec.optional_data
    history_builder = HistoryBuilder(sources, user_map.rows, item_map.rows, with_purchases)

    def write_shards() -> DataFrame:
        nonlocal history_version
        if warm_start and history_writer:  # only the changed users' histories are recomputed
            build_rows = partial(history_builder.build_table_rows, weighted)
            fingerprint = get_history_fingerprint(settings, profile, min_positive_rating, None, with_purchases)
            history_version = history_writer.write(build_rows, sources, file_count, fingerprint)
            users = histories.to_shard_rows(history_writer.output[HISTORIES].read(history_version), split)
        else:
            users = history_builder.build_shard_rows(folded)
        workers = settings.training.workers
        shard_count = workers * (1 + profile.counts.events // (workers * EVENTS_PER_SHARD))
        shards = histories.assign_shards(rule_columns.add_seen_durations(users, settings.rules), shard_count)
        return write_parquet(shards, f"{directory}/shards", "shard")

    def write_baskets() -> None:
        rows = baskets.build_baskets(sources, profile, split, user_map.rows, item_map.rows)
        write_parquet(rows, f"{directory}/{BASKET_DIRECTORY}")

    def write_segments() -> None:
        rows = segments.aggregate_segments(sources, profile, split)
        write_parquet(segments.add_indices(rows, item_map.rows), f"{directory}/{SEGMENT_DIRECTORY}")

    def write_catalog() -> None:
        has_negatives = profile.signals.negative_count > 0 or bool(settings.columns.quantity)
        statistics = catalog.aggregate_statistics(folded, split, folds, has_negatives)
        content = build_content(sources, profile.content, directory, spec.live_directory)
        write_parquet(build_catalog(sources, item_map.rows, statistics, content), f"{directory}/items")

    writers = {OptionalData.BASKETS: write_baskets, OptionalData.SEGMENTS: write_segments}
    shards, _, watermark_us, *_ = run_concurrently(
        write_shards,
        write_catalog,
        partial(_find_watermark, events, split),
        *(write for data, write in writers.items() if data in spec.optional_data),
    )
    uncache_rows(events)
    if profiles := sources.tokens["user"]:
        write_parquet(attributes.select_common_tokens(profiles), f"{directory}/profile_tokens")
    shard_names = {path.split("/")[0] for path in committed_files.list_files(f"{directory}/shards")}
    dataset = Dataset(
        directory=directory,
        split=split,
        shards=sorted(int(name.removeprefix("shard=")) for name in shard_names),
        user_count=user_map.size,
        item_count=item_map.size,
        rating_levels=spec.rating_levels,
        reader=settings.training.reader,
        has_seen_durations=settings.rules.allows_repeats,
        **rule_columns.get_dataset_rules(settings),
    )
    needs_neighbors = any(settings.get_model_class(name).needs_neighbors for name in spec.model_names)
    if needs_neighbors or len(spec.model_names) > 1:
        cap = item_users.compute_max_users(dataset.read_catalog(Fold.TEST).counts, settings.history.users_per_item)
        dataset = dataset.model_copy(update={"users_per_item": cap})
        write_parquet(item_users.sample_item_users(shards, cap), f"{directory}/item_users")
        run_concurrently(*(partial(write_item_neighbors, spark, dataset, settings, fold) for fold in folds))
    if history_writer and not warm_start:
        history_version = history_writer.write(lambda _: histories.to_table_rows(shards, settings), sources, file_count)
    return DatasetManifest(
        dataset=dataset,
        profile=profile,
        model_names=spec.model_names,
        min_positive_rating=min_positive_rating,
        watermark_us=watermark_us,
        newest_event_us=profile.last_time_us or None,
        cold_start=cold_start,
        use_cases=list(spec.use_cases),
        has_purchases=with_purchases,
        warm_start_run_id=warm_start.run_id if warm_start else None,
        history_version=history_version,
    )


def build_catalog(
    sources: SourceSnapshot, item_ids: DataFrame, statistics: DataFrame, content: DataFrame | None
) -> DataFrame:
    items = catalog.assemble_catalog(item_ids, statistics, sources.tokens["item"])
    items = items if content is None else items.join(content, "item_id", "left")
    return rule_columns.add_catalog_rules(items, evaluate_item_rules(sources), sources.settings.rules)


def write_item_neighbors(spark: SparkSession, dataset: Dataset, settings: JobSettings, last_fold: Fold) -> None:
    options = settings.get_options("item_knn")
    options = options.model_copy(update={"neighbors": min(options.neighbors, MAX_ITEM_NEIGHBORS // dataset.item_count)})
    neighbors = find_item_neighbors(create_index_range(spark, dataset.item_count), dataset, last_fold, options)
    write_parquet(neighbors, f"{dataset.directory}/item_neighbors/upto={last_fold:d}")


def _find_watermark(events: DataFrame, split: Split) -> int:
    """Return the time of the newest event, ignoring outliers that are over one window after the reference time."""
    now_us = split.ends_us[Fold.TEST]
    return max(events.where(F.col("time") <= now_us + split.window_us).agg(F.max("time")).collect()[0][0] or 0, now_us)
