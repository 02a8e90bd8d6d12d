"""Resolve `popular.by`. A `segment` is a struct of the values of those columns, none of which is null."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from recjobs.config.schema import JobSettings
from recjobs.errors import InputError
from recjobs.sources import attributes, columns
from recjobs.sources.snapshot import SourceSnapshot

_RESERVED_NAMES = ("rank", "item_id", "score", "run_id", "generated_at")


def list_column_names(settings: JobSettings) -> list[str]:
    """Return the names of `popular.by` in `popular_by_segment`."""
    names = list(map(columns.to_output_name, settings.popular.by))
    if len({name.lower() for name in (*names, *_RESERVED_NAMES)}) < len(names) + len(_RESERVED_NAMES):
        raise InputError(f"popular.by = {names} repeats a name, or one of {', '.join(_RESERVED_NAMES)}. Rename it.")
    if {columns.normalize_name(name) for name in names} & {"user_id", columns.normalize_name(settings.columns.user)}:
        raise InputError("popular.by names the user id, which erasure would not reach there. Choose another column.")
    return names


def hash_segment(segment: Column | None = None) -> Column:
    """By default of the column `segment`. The events and the users table may store one value as 1, 1.0 or "1"."""
    text = (F.col("segment") if segment is None else segment).cast("string")
    return F.xxhash64(F.regexp_replace(text, r"\.0(?=[,}])", ""))


def find_user_segments(users: DataFrame | None, events: DataFrame, settings: JobSettings) -> DataFrame | None:
    """Return the `segment` of each `user_id` in the `users` table, or None unless that has all the columns."""
    if not (names := settings.popular.by) or not users or not all(columns.lookup_field(users, name) for name in names):
        return None
    values = {f"by_{i}": _select_value(users, name, "users") for i, name in enumerate(names)}
    rows = users.select(
        attributes.parse_key(users, "user", events, settings), *(one.alias(key) for key, one in values.items())
    )
    return _add_segment(rows, settings).select("user_id", "segment")


def select_segmented_events(sources: SourceSnapshot) -> DataFrame:
    """Return `sources.events` with a `segment`, without the rows that have none. An event's own column is preferred."""
    settings, events, users = sources.settings, sources.tables["events"], sources.tables.get("users")
    names = {f"by_{i}": name for i, name in enumerate(settings.popular.by)}
    user_names = {
        key: name
        for key, name in names.items()
        if users and columns.lookup_field(users, name) and not columns.lookup_field(events, name)
    }
    rows = sources.select_events(
        {key: _select_value(events, names[key], "events") for key in names if key not in user_names}
    )
    if users and user_names:
        values = (_select_value(users, name, "users").alias(key) for key, name in user_names.items())
        profiles = users.select(attributes.parse_key(users, "user", rows, settings), *values).distinct()
        rows = rows.join(profiles, "user_id", "inner")
    return _add_segment(rows, settings).drop(*names)


def _select_value(table: DataFrame, name: str, table_name: str) -> Column:
    column, data_type = columns.require_column(table, name, "popular.by", table_name)
    if not isinstance(data_type, T.StringType | T.NumericType | T.BooleanType | T.DateType):
        raise InputError(f"In popular.by, {name} has type {data_type.simpleString()}. Name a string or a number.")
    return columns.clear_blanks(column)


def _add_segment(rows: DataFrame, settings: JobSettings) -> DataFrame:
    names = {f"by_{i}": name for i, name in enumerate(list_column_names(settings))}
    rows = rows.where(" AND ".join(f"{key} IS NOT NULL" for key in names))
    return rows.withColumn("segment", F.struct(*(F.col(key).alias(name) for key, name in names.items())))
