"""Resolve the column names in the settings, and parse ids and timestamps of any supported type."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pyspark.errors import (
    AnalysisException,
    ArithmeticException,
    DateTimeException,
    NumberFormatException,
    ParseException,
)
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from recjobs.errors import InputError, extract_root_cause, find_closest_name

_TIME_ZONE_PATTERN = r":\d\d(\.\d+)?\s*([A-Za-z]|[+-]\d)"

type FieldPath = tuple[str, ...]
type TypedColumn = tuple[Column, T.DataType]


def iterate_fields(data_type: T.DataType, prefix: FieldPath = ()) -> Iterator[tuple[FieldPath, T.DataType]]:
    """Yield the path and the type of each field at any depth. An array has the type of its innermost elements."""
    for field in data_type.fields if isinstance(data_type, T.StructType) else ():
        path, field_type = (*prefix, field.name), field.dataType
        while isinstance(field_type, T.ArrayType):
            field_type = field_type.elementType
        yield path, field_type
        yield from iterate_fields(field_type, path)


def lookup_field(rows: DataFrame, name: str) -> FieldPath | None:
    """Return the path of the column, nested field or map key `name`, whose parts are separated by dots.

    An exact match is preferred to one that ignores letter case and punctuation, and then a shorter path.
    """
    paths = []
    for path, data_type in iterate_fields(rows.schema):
        paths.append(path)
        if (
            isinstance(data_type, T.MapType)
            and isinstance(data_type.keyType, T.StringType)
            and name.count(".") >= len(path)
        ):
            paths.append((*path, name.split(".", len(path))[-1]))
    matches = [path for path in paths if normalize_name(".".join(path)) == normalize_name(name)]
    return min(matches, key=lambda path: (".".join(path) != name, len(path)), default=None)


def require_column(rows: DataFrame, name: str, setting: str, table_name: str) -> TypedColumn:
    """Return the field `name` and its type, or raise an `InputError` that suggests a value for `setting`.

    The result has one level of arrays for each array on the field's path.
    """
    if (path := lookup_field(rows, name)) is None:
        closest_name = find_closest_name(name, (".".join(path) for path, _ in iterate_fields(rows.schema)))
        raise InputError(
            f"The {table_name} table has no column {name}. Its columns are {', '.join(rows.columns)}. "
            f"Select one, for example with --set {setting}={closest_name}"
        )
    return _select_field(F.col("`" + path[0].replace("`", "``") + "`"), rows.schema[path[0]].dataType, path[1:])


def explode_arrays(rows: DataFrame) -> DataFrame:
    """Return one row per element of the array columns, which are aligned by index, and add `has_unequal_lengths`.

    A null or empty array gives nulls, and does not count as unequal.
    """
    rows = rows.withColumn("has_unequal_lengths", F.lit(False))
    while arrays := [field.name for field in rows.schema if isinstance(field.dataType, T.ArrayType)]:
        lengths = F.array_distinct(F.filter(F.array(*map(F.array_size, arrays)), lambda length: length > 0))
        rows = rows.withColumn("has_unequal_lengths", F.col("has_unequal_lengths") | (F.size(lengths) > 1))
        elements = F.inline_outer(F.arrays_zip(*(F.coalesce(name, F.array()) for name in arrays)))
        rows = rows.select(*(name for name in rows.columns if name not in arrays), elements.alias(*arrays))
    return rows


def map_elements(column: Column, data_type: T.DataType, convert: Callable[[Column, T.DataType], Column]) -> Column:
    """Apply `convert` to a scalar, or to each element of an array, which gives a generator of one row for each."""
    if not isinstance(data_type, T.ArrayType):
        return convert(column, data_type)
    if isinstance(element_type := data_type.elementType, T.ArrayType):
        return map_elements(F.flatten(F.array_compact(column)), element_type, convert)
    return F.explode_outer(F.transform(column, lambda element: convert(element, element_type)))


def filter_rows(rows: DataFrame, condition: str, setting: str) -> DataFrame:
    """Filter `rows` by the SQL `condition`, or raise an `InputError` that names `setting` if it is invalid."""
    try:
        filtered = rows.where(condition)
        filtered.schema  # noqa: B018 - Spark Connect analyzes a query lazily
    except (AnalysisException, ParseException) as error:
        raise InputError(f'The setting {setting} = "{condition}" is invalid: {extract_root_cause(error)}') from None
    return filtered


def parse_number_expression(rows: DataFrame, expression: str, setting: str) -> Column:
    """Return the SQL `expression` as a double, or raise an `InputError` that names `setting` if it is not a number."""
    try:
        # The filter refuses aggregates.
        data_type = rows.where(F.expr(expression).isNull()).select(F.expr(expression)).schema[0].dataType
    except (AnalysisException, ParseException) as error:
        is_aggregate = error.getCondition() == "INVALID_WHERE_CONDITION"
        cause = "it must depend on one row only" if is_aggregate else extract_root_cause(error)
        raise InputError(f'The setting {setting} = "{expression}" is invalid: {cause}') from None
    if not isinstance(data_type, T.NumericType):
        raise InputError(f'{setting} = "{expression}" has type {data_type.simpleString()}. Expected a number.')
    return F.expr(expression).cast("double")


@contextmanager
def translate_evaluation_errors(setting: str, expression: object) -> Iterator[None]:
    """Raise an `InputError` that names `setting` if its SQL fails on a row, as in a division by zero."""
    try:
        yield
    except (ArithmeticException, DateTimeException, NumberFormatException) as error:
        raise InputError(
            f'The setting {setting} = "{expression}" fails on a row, with {error.getCondition()}. '
            "Use a function that gives null instead, such as try_divide or try_cast."
        ) from None


def parse_id(rows: DataFrame, name: str, setting: str, table_name: str) -> tuple[Column, T.DataType]:
    """Return the ids in the field `name`, as an argument of `select`, and the field's own type."""
    column, data_type = require_column(rows, name, setting, table_name)
    ids = map_elements(column, data_type, lambda value, value_type: convert_id(value, value_type, name, setting)[0])
    return ids, data_type


def convert_id(column: Column, data_type: T.DataType, name: str, setting: str) -> tuple[Column, Column]:
    """Return `(id, is_invalid)`: the id, null if blank, and whether it is a float that is not an exact integer.

    pandas stores integer columns with missing values as floats, so integral floats are converted to integers.
    """
    if isinstance(data_type, T.StringType):
        return F.when(F.trim(column) != "", column), F.lit(False)
    if isinstance(data_type, T.IntegralType) or (isinstance(data_type, T.DecimalType) and data_type.scale == 0):
        return column, F.lit(False)
    if isinstance(data_type, T.FractionalType):
        is_exact = (column % 1 == 0) & (F.abs(column) < (2**24 if isinstance(data_type, T.FloatType) else 2**53))
        return F.when(is_exact, column.try_cast("long")), ~is_exact & ~F.isnan(column)
    remedy = f" Name one of its fields, as in {setting}={name}.FIELD" * isinstance(data_type, T.StructType | T.MapType)
    raise InputError(
        f"{setting} = {name} has type {data_type.simpleString()}. An id must be an integer or a string.{remedy}"
    )


def parse_time_us(column: Column, data_type: T.DataType) -> Column:
    """Return Unix microseconds, or null if unparsable. A time without a zone is UTC, whatever the session's zone."""
    if isinstance(data_type, T.TimestampType):
        return F.unix_micros(column)
    if isinstance(data_type, T.DateType | T.TimestampNTZType):
        epoch = F.lit("1970-01-01").cast("timestamp_ntz")
        return F.timestamp_diff("MICROSECOND", epoch, column.cast("timestamp_ntz"))
    if isinstance(data_type, T.NumericType):
        magnitude, number = F.abs(column.cast("double")), column.try_cast("decimal(28,6)")
        unit_ns = F.when(magnitude < 1e11, 10**9).when(magnitude < 1e14, 10**6).when(magnitude < 1e17, 10**3)
        return (number * unit_ns.otherwise(1) / 1000).try_cast("long")
    if isinstance(data_type, T.StringType):
        return (
            F.when(column.rlike(r"^\s*-?[\d.]+\s*$"), parse_time_us(column.try_cast("decimal(28,6)"), T.DecimalType()))
            .when(column.rlike(_TIME_ZONE_PATTERN), F.unix_micros(column.try_cast("timestamp")))
            .otherwise(parse_time_us(column.try_cast("timestamp_ntz"), T.TimestampNTZType()))
        )
    raise InputError(f"columns.time has type {data_type.simpleString()}. Expected a timestamp, date, number or string.")


def clear_blanks(column: Column) -> Column:
    """Replace blank text, and the NaN that pandas stores for a missing value, with null."""
    return F.when(~F.trim(column.cast("string")).isin("", "NaN"), column)


def to_output_name(name: str) -> str:
    """Return the name of a source's column in an output table. Delta allows no spaces, and a dot means nesting."""
    return re.sub(r"\W+", "_", name.strip())


def normalize_name(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.casefold()).strip("_")


def _select_field(column: Column, data_type: T.DataType, path: FieldPath) -> TypedColumn:
    if not path:
        return column, data_type
    if isinstance(data_type, T.StructType):
        return _select_field(column.getField(path[0]), data_type[path[0]].dataType, path[1:])
    if isinstance(data_type, T.MapType):
        return F.try_element_at(column, F.lit(path[0])), data_type.valueType
    assert isinstance(data_type, T.ArrayType)
    element_type = data_type.elementType
    _, field_type = _select_field(column, element_type, path)
    return F.transform(column, lambda element: _select_field(element, element_type, path)[0]), T.ArrayType(field_type)
