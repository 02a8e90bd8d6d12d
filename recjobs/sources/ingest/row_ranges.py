"""Locate the new rows of a text file that grew. Spark cannot read a byte range, so the range is in row numbers."""

import csv
import io
import json
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from recjobs.errors import InputError
from recjobs.runtime.logs import logger
from recjobs.sources.ingest.csv_dialect import Dialect, FileLayout, parse_rows
from recjobs.sources.ingest.source_files import SourceFile


class RowRange(NamedTuple):
    """The non-empty rows `[start, stop)` of a file, counting its titles and header."""

    start: int
    stop: int
    truncated_row: tuple[str, ...] = ()
    """The cells that row `start` had when it was loaded, if its last cell was incomplete then."""


def find_new_rows(file: SourceFile, loaded_length: int, layout: FileLayout | None, encoding: str) -> RowRange:
    """Return the complete rows that follow the first `loaded_length` bytes. `layout` is None for JSON Lines."""
    dialect, start, last_loaded_row = layout.dialect if layout else None, 0, []
    for row in _read_rows(file, loaded_length, dialect, encoding):
        if row is not None:
            start, last_loaded_row = start + 1, row
    stop, is_truncated = 0, False
    for row in _read_rows(file, file.content.length, dialect, encoding):
        if row is None:
            logger.warning(f"The last line of {file.url} is incomplete. A later ingest loads it once it is complete")
        elif (stop := stop + 1) == start:
            is_truncated = row != last_loaded_row
    return RowRange(start - 1, stop, tuple(last_loaded_row)) if is_truncated else RowRange(start, stop)


def _read_rows(file: SourceFile, length: int, dialect: Dialect | None, encoding: str) -> Iterator[list[str] | None]:
    """Yield the cells of each non-empty row in the first `length` bytes, and None for an incomplete last row."""
    newline = dialect.newline if dialect else None
    with file.open_content(length) as stream, io.TextIOWrapper(stream, encoding, "replace", newline) as text:
        lines = chain([text.readline().removeprefix("\ufeff")], text)
        try:
            yield from _read_csv_rows(lines, dialect) if dialect else _read_json_rows(lines)
        except csv.Error as error:
            raise InputError(f"Cannot find the new rows of {file.url}: {error}. Save them in a new file.") from None


def _read_csv_rows(lines: Iterator[str], dialect: Dialect) -> Iterator[list[str] | None]:
    last_line, is_exhausted = "", False

    def track_lines() -> Iterator[str]:
        nonlocal last_line, is_exhausted
        for last_line in lines:
            yield last_line.replace("\r", "") if dialect.newline == "\n" else last_line
        is_exhausted = True  # before the last row is returned only if that row has an unclosed quote

    for row in filter(any, parse_rows(track_lines(), dialect.separator, dialect.quote, dialect.escape)):
        is_terminated = last_line.endswith(dialect.newline)
        is_complete = is_terminated or not (is_exhausted or len(row) < len(dialect.names))
        yield row if is_complete else None


def _read_json_rows(lines: Iterator[str]) -> Iterator[list[str] | None]:
    """A complete object cannot be continued, so its cells are omitted. Each element of an array is a row."""
    for line in filter(str.strip, lines):
        try:
            value = json.loads(line) if line.lstrip().startswith("[") or not line.endswith("\n") else {}
        except ValueError:
            yield [] if line.endswith("\n") else None
        else:
            yield from [[]] * (len(value) if isinstance(value, list) else 1)
