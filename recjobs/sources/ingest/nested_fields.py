"""Match fields by name at every depth: names that differ only in case, or in characters that Delta forbids, are one."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from recjobs.sources.ingest.csv_dialect import sanitize_name

type FieldPath = tuple[str | None, ...]  # field names, and None for the elements of an array

NESTED_TYPES = (T.StructType, T.ArrayType, T.MapType)


def get_field_key(name: str) -> str:
    return (sanitize_name(name) or "_").lower()


def merge_types(types: Sequence[T.DataType], stored: T.DataType | None = None) -> T.DataType:
    """Return a type that holds the values of all `types`, with the field names and field order of `stored`.

    A scalar keeps its source type unless `stored` is a string, so that a later cast can detect an altered value.
    """
    if not types or stored == T.StringType():
        return stored or T.StringType()
    if not isinstance(stored, NESTED_TYPES):  # Spark infers a string for a field that is always null
        nested_types = [data_type for data_type in types if isinstance(data_type, NESTED_TYPES)]
        if not nested_types and len(set(types)) == 1:
            return types[0]
        if stored or len(nested_types) < len(types) or len(set(map(type, types))) > 1:
            return T.DoubleType() if set(types) == {T.LongType(), T.DoubleType()} else T.StringType()
    template = stored or types[0]
    matching = [data_type for data_type in types if type(data_type) is type(template)]
    if isinstance(template, T.ArrayType):
        element_types = [data_type.elementType for data_type in matching]  # type: ignore[attr-defined]
        return T.ArrayType(merge_types(element_types, template.elementType if stored else None))
    if isinstance(template, T.MapType):
        value_types = [data_type.valueType for data_type in matching]  # type: ignore[attr-defined]
        return T.MapType(template.keyType, merge_types(value_types, template.valueType if stored else None))
    stored_fields = _index_fields(stored)
    variants: dict[str, list[T.StructField]] = defaultdict(list, {key: [] for key in stored_fields})
    for field in (field for data_type in matching for field in data_type.fields):  # type: ignore[attr-defined]
        variants[get_field_key(field.name)].append(field)
    merged = T.StructType()
    for key, fields in variants.items():
        known = stored_fields.get(key)
        name = known.name if known else sanitize_name(max(field.name for field in fields)) or "_"
        merged.add(name, merge_types([field.dataType for field in fields], known.dataType if known else None))
    return merged


def merge_columns(
    get_field: Callable[[str], Column], source: T.StructType, target: T.StructType, path: str = ""
) -> list[Column]:
    """Return the fields of `target`, a result of `merge_types`. A value that would be lost raises an error in Spark."""
    variants = defaultdict(list)
    for field in source:
        variants[get_field_key(field.name)].append(field)
    columns = []
    for field in target:
        fields, name = variants[get_field_key(field.name)], path + field.name
        values = [_convert(get_field(entry.name), entry.dataType, field.dataType, name) for entry in fields]
        value = F.coalesce(*values) if values else F.lit(None).cast(field.dataType)
        if len(values) > 1:
            keys = " and ".join(repr(path + entry.name) for entry in fields)
            error = F.raise_error(F.lit(f"an object has different values for the keys {keys}. Rename one of them"))
            value = F.when(reduce(operator.or_, (other != value for other in values[1:])), error).otherwise(value)
        columns.append(value.alias(field.name))
    return columns


def replace_scalars(
    data_type: T.DataType, replace: Callable[[FieldPath, T.DataType], T.DataType], path: FieldPath = ()
) -> T.DataType:
    if isinstance(data_type, T.StructType):
        return T.StructType(
            [T.StructField(f.name, replace_scalars(f.dataType, replace, (*path, f.name))) for f in data_type]
        )
    if isinstance(data_type, T.ArrayType):
        return T.ArrayType(replace_scalars(data_type.elementType, replace, (*path, None)))
    return replace(path, data_type)


def list_scalars(data_type: T.DataType, path: FieldPath = ()) -> Iterator[tuple[FieldPath, T.DataType]]:
    if isinstance(data_type, T.StructType):
        for field in data_type:
            yield from list_scalars(field.dataType, (*path, field.name))
    elif isinstance(data_type, T.ArrayType):
        yield from list_scalars(data_type.elementType, (*path, None))
    else:
        yield path, data_type


def match_any(column: Column, path: FieldPath, condition: Callable[[Column], Column]) -> Column:
    """Whether any value at `path` below `column` meets `condition`."""
    if not path:
        return condition(column)
    if path[0] is None:
        return F.exists(column, lambda element: match_any(element, path[1:], condition))
    return match_any(column.getField(path[0]), path[1:], condition)


def _index_fields(data_type: T.DataType | None) -> dict[str, T.StructField]:
    return {get_field_key(field.name): field for field in data_type} if isinstance(data_type, T.StructType) else {}


def _convert(column: Column, source: T.DataType, target: T.DataType, name: str) -> Column:
    if source == target:
        return column
    if isinstance(source, T.StructType) and isinstance(target, T.StructType):
        return F.when(column.isNotNull(), F.struct(*merge_columns(column.getField, source, target, f"{name}.")))
    if isinstance(source, T.ArrayType) and isinstance(target, T.ArrayType):
        return F.transform(column, lambda element: _convert(element, source.elementType, target.elementType, name))
    if isinstance(source, T.MapType) and isinstance(target, T.MapType):
        return F.transform_values(column, lambda _, value: _convert(value, source.valueType, target.valueType, name))
    if isinstance(target, NESTED_TYPES):
        error = F.raise_error(
            F.lit(f"{name} has type {target.typeName()} in the table. Correct it, or use a new table")
        )
        return F.when(column.isNotNull(), error).cast(target)
    return F.to_json(column) if isinstance(source, NESTED_TYPES) else column.cast(target)
