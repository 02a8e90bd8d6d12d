"""Evaluate the business rules into item and user columns, which `recjobs.rank.rules` applies to the lists."""

import math
from collections.abc import Mapping
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from recjobs.config.schema import JobSettings, RuleOptions
from recjobs.data.catalog import BOOST_VALUES, MAX_FIELDS
from recjobs.data.dataset import Fold
from recjobs.errors import InputError
from recjobs.options import parse_duration
from recjobs.sources import attributes, columns, signals
from recjobs.sources.segments import find_user_segments, hash_segment

_ITEM_RULES = ("eligible", "max_per", "match", "boost", "repeat_after")


def evaluate_item_rules(items: DataFrame | None, events: DataFrame, settings: JobSettings) -> DataFrame | None:
    """Return the rule columns for each id of the `items` table, or None if no rule reads that table.

    An id with several rows gets all of their values, and the most restrictive result of each SQL condition.
    It has `has_conflict` if those results differ.
    """
    rules = settings.rules
    if not (active_rules := [name for name in _ITEM_RULES if getattr(rules, name)]):
        return None
    if items is None:
        raise InputError(f"rules.{active_rules[0]} requires the items table. Pass it with --set items=TABLE")

    def parse_condition(condition: str, rule: str) -> Column:
        columns.filter_rows(items, condition, f"rules.{rule}")  # raises InputError for invalid SQL
        return F.coalesce(F.expr(condition), F.lit(False))

    if isinstance(rules.boost, str) and rules.boost:
        boost = F.nanvl(columns.parse_number_expression(items, rules.boost, "rules.boost"), F.lit(None))
    else:
        factors = dict(rules.boost or {}).items()
        boosts = (F.when(parse_condition(sql, "boost"), factor).otherwise(1.0) for sql, factor in factors)
        boost = math.prod(boosts, start=F.lit(1.0))
    repeat_seconds = {sql: parse_duration(duration) for sql, duration in rules.repeat_after.items()}
    durations = (F.when(parse_condition(sql, "repeat_after"), seconds) for sql, seconds in repeat_seconds.items())
    rows = items.select(
        attributes.parse_key(items, "item", events, settings),
        (parse_condition(rules.eligible, "eligible") if rules.eligible else F.lit(True)).alias("eligible"),
        attributes.build_tokens(items, rules.max_per, "rules.max_per", "items").alias("capped"),
        attributes.build_tokens(items, rules.match, "rules.match", "items").alias("matched"),
        boost.alias("boosts"),
        F.array_min(F.array(F.lit(math.inf), *durations)).alias("spans"),
    )
    scalars = F.min("eligible").alias("eligible"), F.min("boosts").alias("boosts"), F.max("spans").alias("spans")
    has_conflict = (F.size(F.collect_set(F.struct("eligible", "boosts", "spans"))) > 1).alias("has_conflict")
    tokens = map(attributes.merge_tokens, ("capped", "matched"))
    return rows.where(F.col("item_id").isNotNull()).groupBy("item_id").agg(*scalars, *tokens, has_conflict)


def add_catalog_rules(catalog: DataFrame, item_rules: DataFrame | None, rules: RuleOptions) -> DataFrame:
    """Add `eligible`, and the columns of `ItemRules` whose rules are set, from the result of `evaluate_item_rules`."""
    joined = catalog if item_rules is None else catalog.join(item_rules, "item_id", "left")
    added = {"eligible": F.coalesce("eligible", F.lit(False)) if rules.eligible else F.lit(True)}
    if rules.max_per:
        caps = F.lit(list(rules.max_per.values()))
        added["capped"] = F.col("capped")
        added["caps"] = F.transform("capped", lambda token: F.get(caps, F.pmod(token, F.lit(MAX_FIELDS)).cast("int")))
    if rules.match:
        added["matched"] = F.col("matched")
    if rules.boost:
        is_expression = isinstance(rules.boost, str)
        added[BOOST_VALUES if is_expression else "boosts"] = F.coalesce(
            "boosts", F.lit(math.nan if is_expression else 1.0)
        )
    if rules.pinned:
        added["pins"] = F.array_position(F.lit(rules.pinned), F.col("item_id").cast("string"))
    if rules.allows_repeats:
        added["spans"] = F.coalesce(*["spans"] * bool(rules.repeat_after), F.lit(math.inf))
    return joined.select(*catalog.columns, *(column.alias(name) for name, column in added.items()))


def get_dataset_rules(settings: JobSettings) -> dict[str, Any]:
    """Return the fields of `Dataset` for the rules that have no value per item."""
    rules = settings.rules.model_dump(include={"new_item_share", "diversity"})
    return rules | {"ranks_by_value": settings.objective == "value"}


def add_seen_durations(users: DataFrame, rules: RuleOptions) -> DataFrame:
    """If the rules allow repeats, add `spans`: for each event, the seconds for which it excludes its item."""
    if not rules.allows_repeats:
        return users
    by_type = {event_type: _parse_seen_duration(duration) for event_type, duration in rules.seen_for_type.items()}
    source_column, default = "types" if by_type else "item_indices", _parse_seen_duration(rules.seen_for)
    durations = F.transform(source_column, lambda event_type: signals.map_event_type(event_type, by_type, default))
    return users.withColumn("spans", durations.cast("array<float>"))


def apply_user_rules(
    users: DataFrame, tables: Mapping[str, DataFrame], item_ids: DataFrame, settings: JobSettings, now_us: int
) -> DataFrame:
    """Keep the history or shard rows of the users who get a list, and add the `RULE_COLUMNS` whose rules are set."""
    rules, is_held_out = settings.rules, "folds" in users.columns  # the test fold of shard rows is after `now_us`

    def parse_key(setting: str, entity: str = "user") -> Column:
        return attributes.parse_key(tables[setting], entity, users if entity == "user" else item_ids, settings, setting)

    if rules.active_within:
        if is_held_out:
            latest_us = F.array_max(F.filter("times", lambda _, i: F.get("folds", i) < int(Fold.TEST)))
        else:
            latest_us = F.unix_micros(F.array_max("times"))
        users = users.where(latest_us >= now_us - round(1e6 * parse_duration(rules.active_within)))
    if rules.users:
        users = users.join(tables["rules.users"].select(parse_key("rules.users")), "user_id", "left_semi")
    if rules.blocked:
        pairs = _select_rows_before(tables["rules.blocked"], now_us) if is_held_out else tables["rules.blocked"]
        pairs = pairs.select(parse_key("rules.blocked"), parse_key("rules.blocked", "item"))
        blocked = pairs.join(item_ids, "item_id", "inner").groupBy("user_id").agg(F.collect_set("item_index"))
        users = users.join(blocked.toDF("user_id", "blocked"), "user_id", "left")
    if rules.match:
        users = users.join(build_segments(tables.get("users"), users, settings), "user_id", "left")
    if (segments := find_user_segments(tables.get("users"), users, settings)) and not is_held_out:
        keys = segments.groupBy("user_id").agg(F.array(F.min(hash_segment())).alias("popular_segment"))
        users = users.join(keys, "user_id", "left")
    return add_seen_durations(users, rules)


def build_segments(users: DataFrame | None, events: DataFrame, settings: JobSettings) -> DataFrame:
    """Return each user's `segment`: the tokens that an item must match under `rules.match`."""
    if users is None:
        raise InputError("rules.match requires the users table. Pass it with --set users=TABLE")
    tokens = attributes.build_tokens(users, settings.rules.match.values(), "rules.match", "users").alias("segment")
    rows = users.select(attributes.parse_key(users, "user", events, settings), tokens)
    return rows.groupBy("user_id").agg(attributes.merge_tokens("segment"))


def _select_rows_before(blocked: DataFrame, now_us: int) -> DataFrame:
    """Lists made after `now_us` omit the held-out items as seen, so blocking them would remove only misses."""
    for name, type_name in blocked.dtypes:
        if name in ("generated_at", "published_at") and type_name == "timestamp":
            blocked = blocked.where(F.col(name).isNull() | (F.unix_micros(name) < now_us))
    return blocked


def _parse_seen_duration(duration: str) -> float:
    return math.inf if duration == "forever" else 0.0 if duration == "never" else parse_duration(duration)
