"""Read files with Spark without losing data. CSV columns are read as strings, and typed afterwards."""

import codecs
import json
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import reduce
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import Column, DataFrame, DataFrameReader, SparkSession, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

from recjobs.errors import InputError, get_error_condition
from recjobs.runtime import filesystem
from recjobs.runtime.serverless import is_serverless, require_classic_compute
from recjobs.sources.ingest import nested_fields
from recjobs.sources.ingest.csv_dialect import Dialect, FileLayout, sanitize_name
from recjobs.sources.ingest.row_ranges import RowRange
from recjobs.sources.ingest.source_files import SourceFile
from recjobs.sources.ingest.value_parsers import ID_NAME, is_fraction, is_rounded_as_double
from recjobs.storage.delta_table import quote_identifier

FILE_COLUMN, MALFORMED_COLUMN = "_recjobs_file", "_recjobs_malformed"
_POSITION_COLUMN = "_recjobs_position"
_JSON_KEY = r'("(?:[^"\\]++|\\.)*+")\s*:'

# The substring replacements that turn a Python codec name into a Java charset name.
_JAVA_CHARSET_REPLACEMENTS = {"iso8859": "iso-8859", "-le": "le", "-be": "be", "-sig": ""}
_JAVA_CHARSET_REPLACEMENTS |= {"cp9": "ms9", "ascii": "us-ascii", "mac-": "mac"}


class FileInput(NamedTuple):
    file: SourceFile
    layout: FileLayout | None  # None unless the file is CSV
    row_range: RowRange | None  # None for all rows

    @property
    def truncated_cells(self) -> dict[str, str]:
        """The `RowRange.truncated_row`, by lowercase column name."""
        if not (self.layout and self.row_range):
            return {}
        cells = zip(self.layout.dialect.names, self.row_range.truncated_row, strict=False)
        return {name.lower(): cell for name, cell in cells if name}


def read_files(spark: SparkSession, inputs: list[FileInput], known_schema: T.StructType, encoding: str) -> DataFrame:
    """Read files of one format, united by column name. Nested fields are arranged like those of `known_schema`.

    The result has the data columns, `FILE_COLUMN`, and `MALFORMED_COLUMN`: the text of a row that failed to parse.
    """
    groups: dict[Hashable, list[FileInput]] = defaultdict(list)
    for entry in inputs:
        file, layout, _ = entry
        structure = layout.dialect if layout else file.format == "parquet" and _read_parquet_schema(file)
        groups[file.partition_root, structure].append(entry)
    frames = []
    for group in groups.values():
        reader, is_csv = _create_reader(spark, group[0].file, encoding), group[0].layout
        if group[0].file.format == "json" and is_serverless(spark):
            _refuse_case_variants(spark, [entry.file for entry in group], encoding)
        try:
            frames.append(_read_csv(reader, group) if is_csv else _read_typed_files(spark, reader, group, known_schema))
            if codecs.lookup(encoding).name != "utf-8":
                frames[-1].limit(1).collect()  # Spark checks the charset only when it reads
        except Exception as error:
            if get_error_condition(error) == "COLUMN_ALREADY_EXISTS" and not is_csv:
                require_classic_compute(spark, f"Loading {group[0].file.url}, whose column names differ only in case,")
            if "CHARSET" not in str(error):
                raise
            require_classic_compute(spark, f"--encoding {encoding}")
            raise InputError(f"To read {encoding}, start Spark with spark.sql.legacy.javaCharsets=true.") from None
    return reduce(lambda left, right: left.unionByName(right, True), frames)


def _refuse_case_variants(spark: SparkSession, files: list[SourceFile], encoding: str) -> None:
    """Serverless cannot be made case-sensitive, so it would read only one spelling of a JSON key, without an error."""
    if not codecs.lookup(encoding).name.startswith(("utf-8", "ascii")):  # Spark's text source has no other charset
        require_classic_compute(spark, f"Loading JSON with --encoding {encoding}")
    lines = spark.read.text([filesystem.escape_glob(file.url) for file in files])
    literals = lines.select(F.explode(F.regexp_extract_all("value", F.lit(_JSON_KEY))).alias("literal")).distinct()
    spellings: dict[str, str] = {}
    for (literal,) in literals.sort("literal").collect():
        with suppress(json.JSONDecodeError):  # the scan reports malformed lines
            key = json.loads(literal)
            if (other := spellings.setdefault(key.lower(), key)) != key:
                require_classic_compute(spark, f"Loading JSON whose keys {other!r} and {key!r} differ only in case")


def _read_parquet_schema(file: SourceFile) -> str:
    try:
        with file.open() as stream:
            return str(pq.read_schema(stream).remove_metadata())
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file.url} is not a complete Parquet file: {error}") from None


def _create_reader(spark: SparkSession, file: SourceFile, encoding: str) -> DataFrameReader:
    reader = spark.read.format(file.format).option("columnNameOfCorruptRecord", MALFORMED_COLUMN)
    if file.partition_root:
        reader = reader.option("basePath", file.partition_root)
    if (encoding := codecs.lookup(encoding).name) != "utf-8":
        charset = reduce(lambda name, pair: name.replace(*pair), _JAVA_CHARSET_REPLACEMENTS.items(), encoding)
        reader = reader.option("encoding", charset)
    return reader


def _load_rows(
    reader: DataFrameReader,
    inputs: list[FileInput],
    drop_empty_rows: Callable[[DataFrame], DataFrame] = lambda rows: rows,
) -> DataFrame:
    """Add `FILE_COLUMN`. Only the files with a `row_range` are sorted, to number their rows."""
    paths_by_range = defaultdict(list)
    for file, _, row_range in inputs:
        paths_by_range[row_range].append(filesystem.escape_glob(file.url))
    frames = []
    for row_range, paths in paths_by_range.items():
        rows = reader.load(paths).withColumn(FILE_COLUMN, F.col("_metadata.file_path"))
        if row_range:
            position = F.struct("_metadata.file_block_start", F.monotonically_increasing_id())
            rows = drop_empty_rows(rows.withColumn(_POSITION_COLUMN, position))
            number = F.row_number().over(Window.partitionBy(FILE_COLUMN).orderBy(_POSITION_COLUMN))
            rows = rows.withColumn(_POSITION_COLUMN, number - 1)
            rows = rows.where(F.col(_POSITION_COLUMN).between(row_range.start, row_range.stop - 1))
        frames.append(rows.drop(_POSITION_COLUMN))
    return reduce(lambda left, right: left.unionByName(right), frames)


def _read_typed_files(
    spark: SparkSession, reader: DataFrameReader, inputs: list[FileInput], known_schema: T.StructType
) -> DataFrame:
    """Read JSON Lines or Parquet. JSON's doubles are read as text, and are cast only if that alters none of them."""
    is_json = inputs[0].file.format == "json"

    def to_read_type(data_type: T.StructType) -> Any:
        return _replace_doubles(data_type, lambda path: True) if is_json else data_type

    with nullcontext() if is_serverless(spark) else _enable_case_sensitivity(spark):
        inferred = reader.load([filesystem.escape_glob(entry.file.url) for entry in inputs]).schema
        if not (fields := [field for field in inferred if field.name != MALFORMED_COLUMN]):
            raise InputError(f"{inputs[0].file.url} is not JSON Lines. Write one object on each line.")
        source = T.StructType(fields)
        keys = {nested_fields.get_field_key(field.name) for field in fields}
        known = T.StructType([field for field in known_schema if nested_fields.get_field_key(field.name) in keys])
        target: Any = nested_fields.merge_types([source], known)
        rows = _load_rows(reader.schema(to_read_type(inferred)), inputs)
        malformed = F.col(MALFORMED_COLUMN) if len(fields) < len(inferred) else F.lit(None).cast("string")
        columns = nested_fields.merge_columns(_get_column, to_read_type(source), to_read_type(target))
        rows = rows.select(*columns, FILE_COLUMN, malformed.alias(MALFORMED_COLUMN))
        paths = [path[:end] for path, _ in nested_fields.list_scalars(source) for end in range(1, len(path) + 1)]
        if len({str(path).lower() for path in paths}) < len(set(paths)):
            rows = rows.localCheckpoint()  # a case-insensitive session cannot read these files
    return _cast_exact_doubles(rows, target) if is_json else rows


@contextmanager
def _enable_case_sensitivity(spark: SparkSession) -> Iterator[None]:
    """Otherwise Spark infers one field for keys that differ in case, and then reads only one of their spellings."""
    previous = spark.conf.get(key := "spark.sql.caseSensitive")
    spark.conf.set(key, "true")
    try:
        yield
    finally:
        spark.conf.set(key, str(previous))


def _cast_exact_doubles(rows: DataFrame, schema: T.StructType) -> DataFrame:
    """Cast the text of the doubles of `schema`, except in a field that has ids or more digits than a double holds."""

    def has_altered_value(path: nested_fields.FieldPath) -> Column:
        is_id = bool(ID_NAME.search([name for name in path if name is not None][-1]))
        return nested_fields.match_any(
            _get_column(str(path[0])), path[1:], lambda text: is_rounded_as_double(text) | (is_fraction(text) & is_id)
        )

    if not (paths := [path for path, data_type in nested_fields.list_scalars(schema) if data_type == T.DoubleType()]):
        return rows
    is_altered = dict(zip(paths, rows.agg(*map(F.bool_or, map(has_altered_value, paths))).collect()[0], strict=True))
    fields = _replace_doubles(schema, is_altered.__getitem__)
    columns = (_get_column(field.name).cast(field.dataType).alias(field.name) for field in fields)
    return rows.select(*columns, FILE_COLUMN, MALFORMED_COLUMN)


def _replace_doubles(schema: T.StructType, is_text: Callable[[nested_fields.FieldPath], bool]) -> Any:
    return nested_fields.replace_scalars(
        schema, lambda path, data_type: T.StringType() if data_type == T.DoubleType() and is_text(path) else data_type
    )


def _get_column(name: str) -> Column:
    return F.col(quote_identifier(name))


def _read_csv(reader: DataFrameReader, inputs: list[FileInput]) -> DataFrame:
    """Spark cannot skip lines, so titles, headers and units are dropped by their text, wherever they occur.

    A row is marked malformed if it fills an unnamed column, has an unclosed quote, or is a total with an empty cell.
    """
    layouts = [entry.layout for entry in inputs if entry.layout]
    dialect = layouts[0].dialect
    names = [name or f"_recjobs_{i}" for i, name in enumerate(dialect.names)]
    width, cells = len(names), [*map(_get_column, names)]
    line = F.concat_ws("\x1f", *(F.coalesce(F.trim(cell), F.lit("")) for cell in cells))

    def remove_bom(rows: DataFrame) -> DataFrame:
        return rows.withColumn(names[0], F.nullif(F.regexp_replace(cells[0], '^\ufeff(?:"(.*)"$)?', "$1"), F.lit("")))

    reader = reader.schema(T.StructType([T.StructField(name, T.StringType()) for name in (*names, MALFORMED_COLUMN)]))
    reader = reader.options(ignoreLeadingWhiteSpace=True, ignoreTrailingWhiteSpace=True, multiLine=True)
    separator = dialect.separator.replace("\\", "\\\\")
    reader = reader.options(sep=separator, quote=dialect.quote, escape=dialect.escape, lineSep=dialect.newline)
    rows = remove_bom(_load_rows(reader, inputs, lambda rows: remove_bom(rows).where(line.rlike(r"[^\s\x1f]"))))
    leading_rows = [row for layout in layouts for row in (*layout.skipped_rows, layout.header) if row]
    is_data = ~line.isin(["\x1f".join((row + [""] * width)[:width]) for row in (*leading_rows, [])])
    unnamed = [names[i] for i in range(width) if not dialect.names[i]]
    unclosed = [F.when(_has_unclosed_quote(cell, dialect), cell) for cell in cells]
    total = F.when(line.rlike("(?i)^(grand )?totals?:?\x1f(.*\x1f)?(\x1f|$)"), cells[0])
    malformed = F.coalesce(MALFORMED_COLUMN, *unnamed, *unclosed, total)
    rows = rows.where(is_data).withColumn(MALFORMED_COLUMN, malformed).drop(*unnamed)
    return rows.toDF(*map(sanitize_name, rows.columns))  # partition columns are named by directories


def _has_unclosed_quote(cell: Column, dialect: Dialect) -> Column:
    """An unclosed quote makes `cell` include the following rows, so its second line has a full row's separators.

    If a later stray quote closes it, the evidence is two lines with exactly as many cells as a row.
    """
    line, separator = F.substring_index(F.substring_index(cell, "\n", 2), "\n", -1), dialect.separator
    separator_count = (F.length(line) - F.length(F.replace(line, F.lit(separator)))) / len(separator)
    row_separator_count, escaped = max(1, len(dialect.names) - 1), re.escape(separator)
    is_unclosed = (cell.startswith('"') | cell.endswith("\n")) & (separator_count >= row_separator_count)
    text = rf"[^\n{escaped}]*"
    has_rows = cell.rlike(rf"(\n{text}({escaped}(?! ){text}){{{row_separator_count}}}){{2}}(\n|$)")
    return cell.contains("\n") & (is_unclosed | has_rows)
