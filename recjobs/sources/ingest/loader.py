"""Append the new rows of the files, with the records that identify those files, in one commit."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
from pyspark.sql import DataFrame, Row, SparkSession
from pyspark.sql import functions as F

from recjobs.errors import ConflictError, InputError
from recjobs.runtime.concurrency import retry_on_conflict
from recjobs.runtime.logs import logger
from recjobs.runtime.serverless import require_classic_compute
from recjobs.sources.ingest.csv_dialect import FileLayout, detect_layout
from recjobs.sources.ingest.file_scan import FileScan, scan_files
from recjobs.sources.ingest.load_history import METADATA_KEY, SOURCE_COLUMN, LoadHistory, NewFile, recover_history
from recjobs.sources.ingest.options import IngestOptions
from recjobs.sources.ingest.readers import FileInput
from recjobs.sources.ingest.row_ranges import RowRange, find_new_rows
from recjobs.sources.ingest.source_files import SourceFile, get_current_size, list_files
from recjobs.storage.delta_table import Commit, DeltaTable, quote_identifier


@dataclass
class IngestResult:
    table: str
    skipped: int = 0
    files: int = 0
    rows: int = 0
    types: dict[str, str] = field(default_factory=dict)
    unreadable: dict[str, int] = field(default_factory=dict)
    """The number of values that were set to null, by column."""

    def __str__(self) -> str:
        if not self.files:
            return f"No new files: all {self.skipped:,} files were already loaded into {self.table}."
        skipped = f" ({self.skipped:,} already loaded)" if self.skipped else ""
        types = ", ".join(f"{name} {type_name}" for name, type_name in self.types.items())
        summary = f"Loaded {self.rows:,} rows from {self.files:,} files into {self.table}{skipped}.\n  columns: {types}"
        counts = ", ".join(f"{count:,} in {name}" for name, count in self.unreadable.items())
        return summary + (f"\n  unreadable values, set to null: {counts}" if counts else "")


class _TableState(NamedTuple):
    """`head` and `snapshot` are None if the table does not exist."""

    head: Commit | None
    snapshot: DataFrame | None
    history: LoadHistory


def ingest_files(spark: SparkSession, patterns: list[str], into: str, options: IngestOptions) -> IngestResult:
    """Append the new rows of the files that match `patterns` to the table `into`, atomically for each file format."""
    table, files = DeltaTable(spark, into), list_files(patterns)
    if table.has_other_files():
        raise InputError(f"{table.location} contains files but is not a Delta table. Pass a new directory to --into.")
    result, state = IngestResult(table.location), _read_state(table, files)
    new_files = state.history.select_new_files(files)
    for file_format in sorted({new.file.format for new in new_files}):
        if result.files:
            state = _read_state(table, files)
            new_files = state.history.select_new_files(files)
        group = [new for new in new_files if new.file.format == file_format]
        with _translate_value_errors(group):
            _append_files(table, state, group, options, result)
    if not result.files and state.head is None:
        raise InputError(f"The files at {', '.join(patterns)} contain no rows, so no table was created.")
    result.skipped = len(files) - result.files
    return result


def _read_state(table: DeltaTable, files: list[SourceFile]) -> _TableState:
    """The head is read first, so that a commit between the reads causes a conflict and not duplicate rows."""
    if (head := table.get_head()) is None:
        return _TableState(None, None, LoadHistory())
    snapshot = table.read_snapshot()
    return _TableState(head, snapshot, recover_history(table, head, snapshot, files))


@contextmanager
def _translate_value_errors(new_files: list[NewFile]) -> Iterator[None]:
    """Convert the errors that `nested_fields` raises in Spark, whose exception class depends on the query."""
    try:
        yield
    except Exception as error:
        if not (match := re.search(r"\[USER_RAISED_EXCEPTION\] (.*?)( SQLSTATE.*)?$", str(error), re.MULTILINE)):
            raise
        others = f" or one of {len(new_files) - 1:,} other new files" if len(new_files) > 1 else ""
        raise InputError(f"{new_files[0].file.url}{others} was rejected: {match[1]}.") from None


def _append_files(
    table: DeltaTable, state: _TableState, new_files: list[NewFile], options: IngestOptions, result: IngestResult
) -> None:
    """Append files of one format on top of `state.head`, and add their counts and types to `result`."""
    layouts = {new.file: detect_layout(new.file, options) for new in new_files if new.file.format == "csv"}
    inputs = [_create_input(new, layouts.get(new.file), options) for new in new_files if layouts.get(new.file, True)]
    previous_identities = {new.file: new.identity for new in new_files}
    while scan := scan_files(table, state.snapshot, inputs, options):
        revised = [_revise_input(entry, scan, table, previous_identities[entry.file], options) for entry in inputs]
        if revised == inputs:
            break
        inputs = revised
    else:
        return

    truncated = [(entry, previous_identities[entry.file]) for entry in inputs if entry.truncated_cells]
    _commit_rows(table, state, scan, truncated)
    if skipped := [
        " ".join(filter(None, row)) for entry in inputs if entry.layout for row in entry.layout.skipped_rows
    ]:
        logger.info(f"Skipped {len(skipped):,} rows of titles or units, such as {skipped[0][:80]!r}")
    for column in scan.columns:
        if column.log_message:
            (logger.warning if column.unreadable_count else logger.info)(column.log_message)
        if column.unreadable_count:
            result.unreadable[column.name] = result.unreadable.get(column.name, 0) + column.unreadable_count
    result.files += len(scan.row_counts)
    result.rows += sum(scan.row_counts.values())
    result.types |= dict(scan.rows.dtypes[: len(scan.columns)])


def _create_input(new: NewFile, layout: FileLayout | None, options: IngestOptions) -> FileInput:
    row_range = find_new_rows(new.file, new.loaded.length, layout, options.encoding) if new.loaded else None
    return FileInput(new.file, layout, row_range)


def _revise_input(
    entry: FileInput, scan: FileScan, table: DeltaTable, previous_identity: Row | None, options: IngestOptions
) -> FileInput:
    """Exclude the rows that were appended to the file during the scan, or a completed row that has been deleted."""
    file, row_range = entry.file, entry.row_range
    if row_range is None:
        is_growing = file.format != "parquet" and not file.is_compressed and get_current_size(file) > file.size
        return entry._replace(row_range=find_new_rows(file, 0, entry.layout, options.encoding)) if is_growing else entry
    if entry.truncated_cells and (
        previous_identity is None or _find_truncated_row(_read_rows(table, previous_identity), entry, scan).isEmpty()
    ):
        return entry._replace(row_range=RowRange(row_range.start + 1, row_range.stop))
    return entry


def _read_rows(table: DeltaTable, identity: Row) -> DataFrame:
    source = F.col(SOURCE_COLUMN)
    return table.read().where((source.path == identity.path) & (source.sha256 == identity.sha256))


def _find_truncated_row(rows: DataFrame, entry: FileInput, scan: FileScan) -> DataFrame:
    """Return the one of `rows`, if any, that was loaded from the incomplete line of `entry`."""
    cells = entry.truncated_cells
    columns = [column for column in scan.columns if column.name.lower() in cells]
    text = (F.lit(cells[column.name.lower()] or None).cast("string").alias(column.name) for column in columns)
    values = rows.sparkSession.range(1).select(*text)
    values = values.select(F.struct(*(column.build_typed_column() for column in columns)).alias("_recjobs_values"))
    is_match = F.struct(*(quote_identifier(column.name) for column in columns)) == F.col("_recjobs_values")
    return rows.join(values, is_match, "left_semi").limit(1)


def _commit_rows(table: DeltaTable, state: _TableState, scan: FileScan, truncated: list[tuple[FileInput, Any]]) -> None:
    """Add the rows and the records of their files in one commit, which also removes the `truncated` rows."""
    new_property = state.history.add_files(scan.row_counts)
    metadata, head, rows = {METADATA_KEY: new_property}, state.head, scan.rows
    if head is None or not truncated:
        table.commit(rows, head, metadata, append=True, properties=new_property)
    else:
        require_classic_compute(table.spark, f"Replacing the truncated last row of {truncated[0][0].file.url}")
        head = table.commit(rows.limit(0), head, append=True)  # adds any new columns, which MERGE does not
        for entry, identity in truncated:
            previous_rows = _read_rows(table, identity)
            rows = rows.unionByName(previous_rows.exceptAll(_find_truncated_row(previous_rows, entry, scan)), True)
        keys = pa.table({SOURCE_COLUMN: [identity.asDict() for _, identity in truncated]})
        table.merge(table.spark.createDataFrame(keys), rows, head, metadata)
    if head is not None:
        with suppress(ConflictError):  # the next load sets it
            retry_on_conflict(lambda: table.set_properties(new_property))
