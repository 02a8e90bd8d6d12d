"""Scan files of one format to validate their rows and infer the types of their columns."""

from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from recjobs.errors import InputError, find_closest_name
from recjobs.runtime import filesystem
from recjobs.runtime.logs import logger
from recjobs.sources.ingest.csv_dialect import FileLayout, sanitize_name
from recjobs.sources.ingest.load_history import SOURCE_COLUMN
from recjobs.sources.ingest.nested_fields import NESTED_TYPES, get_field_key, list_scalars, replace_scalars
from recjobs.sources.ingest.options import IngestOptions
from recjobs.sources.ingest.readers import FILE_COLUMN, MALFORMED_COLUMN, FileInput, read_files
from recjobs.sources.ingest.schema_inference import CONVENTION_KEY, UNREADABLE_COLUMN, ColumnInference
from recjobs.sources.ingest.source_files import ENCODING_ERROR, SourceFile
from recjobs.storage.delta_table import DeltaTable, quote_identifier

_RESERVED_COLUMNS = (FILE_COLUMN, MALFORMED_COLUMN, SOURCE_COLUMN, UNREADABLE_COLUMN)

type _Fields = dict[str, T.StructField]  # by `get_field_key`


class FileScan(NamedTuple):
    rows: DataFrame
    """The typed `columns`, `SOURCE_COLUMN`, and `UNREADABLE_COLUMN` if any value is unreadable."""
    columns: list[ColumnInference]
    row_counts: dict[SourceFile, int]


def scan_files(
    table: DeltaTable, snapshot: DataFrame | None, inputs: list[FileInput], options: IngestOptions
) -> FileScan | None:
    """Return None if `inputs` have no rows. Raise `InputError` if they are invalid or do not match `snapshot`."""
    if not (
        inputs := [entry for entry in inputs if not entry.row_range or entry.row_range.start < entry.row_range.stop]
    ):
        return None
    stored_schema = [] if snapshot is None else snapshot.schema.fields
    stored_fields = {get_field_key(entry.name): entry for entry in stored_schema if entry.name not in _RESERVED_COLUMNS}
    explicit_fields, layouts = _parse_types(options), [entry.layout for entry in inputs if entry.layout]
    known_schema = T.StructType(list((explicit_fields | stored_fields).values()))
    rows = read_files(table.spark, inputs, known_schema, options.encoding)
    columns = _prepare_columns(rows.schema, explicit_fields, stored_fields, table.location)
    for column in columns:
        stored = stored_fields.get(get_field_key(column.name))
        sample = _get_sample(layouts, column.name) if layouts else None
        column.select_candidates(sample, options, stored.metadata.get(CONVENTION_KEY) if stored else None)

    names = [*(column.name for column in columns), MALFORMED_COLUMN]
    rows = rows.where(F.coalesce(*(F.when(F.col(quote_identifier(name)).isNotNull(), True) for name in names)))
    files_by_path = {_get_file_key(entry.file.url): entry.file for entry in inputs}
    if not (row_counts := _scan_rows(rows, columns, files_by_path, options.encoding)):
        return None
    conventions = {parsers[0].convention for column in columns if len(parsers := column.get_matching_parsers()) == 1}
    for column in columns:
        column.choose_parser(conventions, any(layout.dialect.separator == "," for layout in layouts))

    files = [files_by_path[_get_file_key(unquote(uri))] for uri in row_counts]
    sources = pa.table({FILE_COLUMN: list(row_counts), SOURCE_COLUMN: [file.identity for file in files]})
    rows = rows.join(F.broadcast(table.spark.createDataFrame(sources)), FILE_COLUMN, "inner")
    outputs = [*(column.build_typed_column() for column in columns), F.col(SOURCE_COLUMN)]
    if unreadable := [column.build_unreadable_text() for column in columns if column.unreadable_count]:
        outputs.append(F.when(F.coalesce(*unreadable).isNotNull(), F.struct(*unreadable)).alias(UNREADABLE_COLUMN))
    return FileScan(rows.select(*outputs), columns, dict(zip(files, row_counts.values(), strict=True)))


def _parse_types(options: IngestOptions) -> _Fields:
    fields = {}
    for name, type_name in options.types.items():
        try:
            fields[get_field_key(name)] = T.StructField(sanitize_name(name), T.DataType.fromDDL(type_name))
        except PySparkException:
            raise InputError(f"Unknown --type {name}={type_name}. Try string, bigint, double or timestamp.") from None
    return fields


def _get_sample(layouts: list[FileLayout], column_name: str) -> set[str]:
    return {
        value
        for layout in layouts
        for row in layout.sample_rows
        for name, value in zip(layout.dialect.names, row, strict=False)
        if name.lower() == column_name.lower()
    }


def _prepare_columns(
    schema: T.StructType, explicit_fields: _Fields, stored_fields: _Fields, location: str
) -> list[ColumnInference]:
    """Set the target type of each column of `schema` whose type --type or the table determines."""
    names = [name for name in schema.names if name not in _RESERVED_COLUMNS]
    columns = {
        get_field_key(name): ColumnInference(name, replace_scalars(schema[name].dataType, lambda _, scalar: scalar))
        for name in names  # `replace_scalars` makes every nested field nullable
    }
    for key, explicit in explicit_fields.items():
        if key not in columns:
            closest = find_closest_name(explicit.name, names)
            raise InputError(f"--type {explicit.name}: the files have no such column. Did you mean {closest}?")
        columns[key].is_type_explicit = True
    if stored_fields and not stored_fields.keys() & columns.keys():
        raise InputError(f"The files ({', '.join(names)}) share no column with {location}. Use another table.")
    for key, column in columns.items():
        if known := stored_fields.get(key) or explicit_fields.get(key):
            is_flattened = isinstance(known.dataType, NESTED_TYPES) and type(known.dataType) is not type(
                column.source_type
            )
            if is_flattened or explicit_fields.get(key, known).dataType != known.dataType:
                stored_type = known.dataType.simpleString()
                raise InputError(f"{column.name} has type {stored_type} in the table. To change it, use a new table.")
            column.target_type = replace_scalars(column.source_type, dict(list_scalars(known.dataType)).get)
    if stored_fields and stored_fields.keys() != columns.keys():
        added = ", ".join(sorted(columns.keys() - stored_fields.keys())) or "none"
        missing = ", ".join(sorted(stored_fields.keys() - columns.keys())) or "none"
        logger.warning(f"The files' columns differ from the table's. New: {added}. Missing (set to null): {missing}.")
    return list(columns.values())


def _scan_rows(
    rows: DataFrame, columns: list[ColumnInference], files_by_path: dict[str, SourceFile], encoding: str
) -> dict[str, int]:
    """Collect the statistics of `columns`, and reject an invalid file. Return the row counts by Spark's file URI."""
    aggregates = F.count("*"), F.min(MALFORMED_COLUMN), *(column.build_statistics() for column in columns)
    summaries = rows.groupBy(FILE_COLUMN).agg(*aggregates).collect()
    for uri, _, malformed, *file_statistics in sorted(summaries, key=lambda summary: summary[0]):
        file = files_by_path[_get_file_key(unquote(uri))]
        if malformed is not None:
            raise InputError(
                f"{file.url} was rejected at {malformed[:80].strip()!r}: the row is malformed, is a total, or does not "
                "match the header. Correct the file, or pass --skip-rows if the header is on a later row."
            )
        for column, statistics in zip(columns, file_statistics, strict=True):
            if (value := statistics.undecodable) and file.format != "parquet":
                raise InputError(f"{file.url} was rejected at {value[:80]!r}: it {ENCODING_ERROR.format(encoding)}.")
            column.statistics[file.url] = statistics
    if sum(column.restore_candidates() for column in columns):  # `any` would stop at the first column
        return _scan_rows(rows, columns, files_by_path, encoding)
    return {uri: row_count for uri, row_count, *_ in summaries}


def _get_file_key(url: str) -> str:
    """Return what all spellings of `url` share. Spark may change the scheme, or add a default port."""
    _, authority, path = filesystem.resolve_url(url)
    return authority.partition(":")[0].lower() + path
