"""Resolve `audiences.items` and `audiences.by` to the items of each audience."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from recjobs.config.schema import JobSettings
from recjobs.errors import InputError
from recjobs.sources import attributes, columns


def select_members(
    items: DataFrame, events: DataFrame, settings: JobSettings, condition: str | None, by: str | None
) -> DataFrame:
    """Return the distinct pairs of `audience` and `item_id`. `events` gives the type of the id.

    As in the rules, an array, or text separated by `|`, is several values.
    """
    rows = columns.filter_rows(items, condition, "audiences.items") if condition else items
    item_id = attributes.parse_key(rows, "item", events, settings)
    if not by:
        return rows.select(item_id).dropna().distinct().select(F.col("item_id").alias("audience"), "item_id")
    column, data_type = columns.require_column(rows, by, "audiences.by", "items")
    if isinstance(data_type, T.StringType):
        column, data_type = F.split(column, r"\s*\|\s*"), T.ArrayType(data_type)
    elif not isinstance(data_type, T.ArrayType):
        column, data_type = F.array(column), T.ArrayType(data_type)
    if not isinstance(data_type.elementType, T.StringType | T.NumericType | T.BooleanType):
        raise InputError(
            f"audiences.by = {by} has type {data_type.elementType.simpleString()}. Name a string or a number."
        )
    pairs = rows.select(column.alias("values"), item_id).select(F.explode("values").alias("audience"), "item_id")
    return pairs.withColumn("audience", columns.clear_blanks(F.col("audience"))).dropna().distinct()
