"""Counting the sources, and refusing those from which no list could be built."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from pydantic import BaseModel
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from recjobs.datasets import rule_columns
from recjobs.datasets.source_counts import SourceCounts, count_sources
from recjobs.errors import InputError
from recjobs.runtime.concurrency import run_concurrently
from recjobs.runtime.logs import logger
from recjobs.runtime.preflight import preload_worker
from recjobs.sources import attributes, columns, events
from recjobs.sources.content import ContentColumns, detect_content, select_content
from recjobs.sources.signals import SignalProfile, measure_repeat_share, profile_signals
from recjobs.sources.snapshot import SourceSnapshot
from recjobs.storage.materialization import cache_rows, uncache_rows


class SourceProfile(BaseModel, frozen=True):
    row_count: int
    rejected_counts: dict[str, int]
    """The invalid rows, by cause."""
    time_range_us: tuple[int, int]
    """The times that are not outliers. `DatasetManifest.get_time_range` also excludes the future."""
    last_time_us: int
    signals: SignalProfile = SignalProfile()
    conflicting_item_count: int = 0
    """The ids whose rows in the items table differ under the rules."""
    content: ContentColumns = ContentColumns()
    anonymous_event_count: int
    counts: SourceCounts


@contextmanager
def profile_sources(sources: SourceSnapshot) -> Iterator[tuple[DataFrame, SourceProfile]]:
    """Yield the clean events, which stay cached within the context, and their profile."""
    settings = sources.settings

    def profile_events() -> events.EventProfile:
        sources.tokens, evaluate_item_rules(sources)  # invalid settings fail before the events are scanned
        return events.profile_events(sources.events, settings, sources.max_event_time_us)

    def profile_content() -> ContentColumns:
        content = detect_content(items := sources.tables.get("items"), settings)
        if items:
            select_content(items, content, sources.events, settings)  # raises InputError for an invalid column
        return content

    event_profile, content, _ = run_concurrently(
        profile_events, profile_content, partial(preload_worker, sources.spark)
    )
    valid_times_us = event_profile.first_time_us, event_profile.last_time_us
    clean = cache_rows(events.clean_events(sources.events, valid_times_us, event_profile.row_count))
    try:
        total, identified, items = clean.agg(F.count("*"), F.count("user_id"), F.count_distinct("item_id")).collect()[0]
        users = clean.select(*events.VISITOR_KEYS).dropna().distinct().count()  # one query would triple the rows
        logger.info(f"Read {total:,} events of {users:,} users and {items:,} items")
        if not users and not settings.users:
            raise InputError(
                f"No event has a user in {settings.columns.user}. Name the right column with columns.user."
            )
        for kind, tokens in sources.tokens.items():
            if tokens is not None and users and clean.join(tokens, f"{kind}_id", "left_semi").isEmpty():
                logger.warning(f"No {kind} of the events is in the {kind}s table. Check that their ids match")
        validate_rules(sources, clean)
        item_rules, signals = evaluate_item_rules(sources), profile_signals(clean, settings)
        profile = SourceProfile(
            row_count=event_profile.row_count,
            rejected_counts=event_profile.rejected_counts,
            time_range_us=event_profile.get_time_range(settings),
            signals=signals.model_copy(update={"repeat_share": measure_repeat_share(clean, settings, signals, total)}),
            conflicting_item_count=item_rules.where("has_conflict").count() if item_rules else 0,
            content=content,
            last_time_us=event_profile.last_time_us,
            anonymous_event_count=total - identified,
            counts=count_sources(sources, clean, {"events": total, "users": users, "items": items}),
        )
        yield clean, profile
    finally:
        uncache_rows(clean)


def estimate_source_counts(sources: SourceSnapshot, time_range_us: tuple[int, int]) -> SourceCounts:
    return count_sources(sources, events.filter_valid_rows(sources.events, time_range_us))


def evaluate_item_rules(sources: SourceSnapshot) -> DataFrame | None:
    return rule_columns.evaluate_item_rules(sources.tables.get("items"), sources.events, sources.settings)


def validate_rules(sources: SourceSnapshot, event_rows: DataFrame) -> None:
    """Refuse a rule that matches nothing. `boost` and `repeat_after` only warn, since their matches are transient."""
    settings, tables, item_rules = sources.settings, sources.tables, evaluate_item_rules(sources)
    rules = settings.rules
    if item_rules and isinstance(rules.boost, str) and rules.boost:
        with columns.translate_evaluation_errors("rules.boost", rules.boost):
            if not item_rules.where("boosts > 0").count():
                raise InputError(f'rules.boost = "{rules.boost}" is positive for no item. Change the expression.')
    if item_rules and rules.eligible and item_rules.where("eligible").isEmpty():
        raise InputError(f'No item meets rules.eligible = "{rules.eligible}". Change the rule.')
    needs_content = rules.new_item_share or (rules.diversity and settings.models == ["trending"])
    reads_no_column = settings.attributes.items == [] and not settings.attributes.text
    if needs_content and (reads_no_column or len(tables["items"].columns) == 1):
        raise InputError(
            f"rules.{'new_item_share' if rules.new_item_share else 'diversity'} compares items by content, and no "
            "column of the items table is read. Add a title or a category to it, and to attributes.items if set."
        )
    if item_rules and rules.match:
        segments = rule_columns.build_segments(tables.get("users"), event_rows, settings).select(F.explode("segment"))
        if segments.intersect(item_rules.select(F.explode("matched"))).isEmpty():
            raise InputError(f"Under rules.match = {rules.match}, no item has any user's value. Check the columns.")
    if allowed := tables.get("rules.users"):
        allowed = allowed.select(attributes.parse_key(allowed, "user", event_rows, settings, "rules.users")).dropna()
        if allowed.intersect(sources.select_user_ids()).isEmpty():
            raise InputError(f"No user of rules.users = {rules.users} is in the log. Check that their ids match.")
    for kind in ("user", "item") if rules.blocked else ():  # raises if a column is missing
        attributes.parse_key(tables["rules.blocked"], kind, event_rows, settings, "rules.blocked")
    if rules.pinned:
        items = event_rows.select("item_id").union((sources.tokens["item"] or event_rows).select("item_id"))
        pinned = items.select(F.col("item_id").cast("string")).where(F.col("item_id").isin(rules.pinned)).distinct()
        if missing := sorted(set(rules.pinned) - {row.item_id for row in pinned.collect()}):
            raise InputError(f"rules.pinned names {missing[0]}, which neither the events nor the items table has.")
    for name in ("boost", "repeat_after"):
        for condition in [] if isinstance(conditions := getattr(rules, name), str) else conditions:
            if tables["items"].where(condition).isEmpty():
                logger.warning(f'No item meets the condition "{condition}" of rules.{name}')
