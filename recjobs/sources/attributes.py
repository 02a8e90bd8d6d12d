"""Tokenize the attribute columns of the `items` and `users` tables. `entity` and `kind` are "item" or "user"."""

from collections.abc import Iterable

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from recjobs.config.schema import JobSettings
from recjobs.data.catalog import MAX_FIELDS
from recjobs.errors import InputError
from recjobs.sources import columns

MAX_TOKENS = 100_000
_PAIR_TABLES = ("rules.blocked", "pairs")


def find_key_name(table: DataFrame, kind: str, settings: JobSettings, table_name: str) -> str:
    """Return the name of the id in `table`: the log's, else recjobs' own, else the longest suffix of the log's path.

    In a table of pairs, a suffix must differ from `id`, which may identify the row.
    """
    parts = getattr(settings.columns, kind).split(".")
    name, *suffixes = (".".join(parts[start:]) for start in range(len(parts)))
    suffixes = [suffix for suffix in suffixes if table_name not in _PAIR_TABLES or suffix.lower() != "id"]
    return next((one for one in (name, f"{kind}_id", *suffixes) if columns.lookup_field(table, one)), name)


def find_key_path(table: DataFrame, kind: str, settings: JobSettings) -> columns.FieldPath | None:
    return columns.lookup_field(table, find_key_name(table, kind, settings, f"{kind}s"))


def parse_key(
    table: DataFrame, kind: str, events: DataFrame, settings: JobSettings, table_name: str | None = None
) -> Column:
    """Cast the id of `table` (`table_name` in errors) to its type in `events`; null if that changes its string form.

    An array of ids gives one row for each, so the result must be an argument of `select`.
    """
    table_name, setting = table_name or f"{kind}s", f"columns.{kind}"
    name = find_key_name(table, kind, settings, table_name)
    column, data_type = columns.require_column(table, name, setting, table_name)
    if kind == "user" and table_name in _PAIR_TABLES and isinstance(data_type, T.ArrayType):
        raise InputError(f"In the {table_name} table, {name} is an array. Give one user per row, in a column user_id.")

    def convert_key(element: Column, element_type: T.DataType) -> Column:
        key, _ = columns.convert_id(element, element_type, name, setting)
        converted = key.try_cast(events.schema[f"{kind}_id"].dataType)
        return F.when(converted.cast("string") == key.cast("string"), converted)

    return columns.map_elements(column, data_type, convert_key).alias(f"{kind}_id")


def tokenize_attributes(table: DataFrame, entity: str, events: DataFrame, settings: JobSettings) -> DataFrame:
    """Return one row per id with its sorted `tokens`. An id with several rows gets the union of their tokens."""
    table_name, setting = f"{entity}s", f"attributes.{entity}s"
    if (names := getattr(settings.attributes, table_name)) is None:
        id_path = find_key_path(table, entity, settings)
        names = [field.name for field in table.schema if (field.name,) != id_path and _is_supported(field.dataType)]
    elif entity == "item":  # `sources.content` reads the embeddings
        names = [name for name in names if not is_embedding(columns.require_column(table, name, setting, "items")[1])]
    if len(names) > MAX_FIELDS:
        raise InputError(f"The {table_name} table has over {MAX_FIELDS} attributes. Select a subset with {setting}.")
    tokens = build_tokens(table, names, setting, table_name)
    rows = table.select(parse_key(table, entity, events, settings), tokens.alias("tokens"))
    return rows.where(F.col(f"{entity}_id").isNotNull()).groupBy(f"{entity}_id").agg(merge_tokens("tokens"))


def build_tokens(table: DataFrame, names: Iterable[str], setting: str, table_name: str) -> Column:
    """Return the tokens of the columns `names`. A token modulo `MAX_FIELDS` is its column's index in `names`."""
    tokens = [F.array().cast("array<long>")]
    for field_index, name in enumerate(names):
        column, data_type = columns.require_column(table, name, setting, table_name)
        if not _is_supported(data_type):
            raise InputError(f"Column {name} is not a string, number, boolean or array. Remove it from {setting}.")
        tokens.append(_tokenize_column(column, data_type, field_index))
    return F.concat(*tokens)


def merge_tokens(name: str) -> Column:
    """Aggregate the array column `name` into its sorted union."""
    return F.sort_array(F.array_distinct(F.flatten(F.collect_list(name)))).alias(name)


def select_common_tokens(tokenized: DataFrame) -> DataFrame:
    """Return the most frequent tokens, excluding those of a single id (names, addresses), which do not generalize."""
    counts = tokenized.select(F.explode("tokens").alias("token")).groupBy("token").count()
    return counts.where(F.col("count") > 1).orderBy(F.desc("count"), "token").limit(MAX_TOKENS).select("token")


def is_embedding(data_type: T.DataType) -> bool:
    return isinstance(data_type, T.ArrayType) and isinstance(data_type.elementType, T.FractionalType)


def _is_supported(data_type: T.DataType) -> bool:
    if isinstance(data_type, T.ArrayType):
        return isinstance(data_type.elementType, T.StringType | T.IntegralType)
    return isinstance(data_type, T.StringType | T.NumericType | T.BooleanType)


def _tokenize_column(column: Column, data_type: T.DataType, field_index: int) -> Column:
    """Strings are split at `|`. Fractional numbers, such as prices, fall into log-scale bins, three per doubling."""
    if isinstance(data_type, T.ArrayType):
        values = column.cast("array<string>")
    elif isinstance(data_type, T.FractionalType):
        values = F.array((F.signum(column) * F.round(3 * F.log2(1 + F.abs(column)))).cast("string"))
    else:
        values = F.split(column.cast("string"), r"\s*\|\s*")
    nonempty = F.filter(F.coalesce(values, F.array()), lambda value: value != "")
    return F.transform(nonempty, lambda value: F.shiftright(F.xxhash64(value), 16) * MAX_FIELDS + field_index)
