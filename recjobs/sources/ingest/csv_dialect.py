"""Detect a text file's dialect and header: the first of DuckDB's sniffer results that names every column is used."""

import csv
import io
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, product
from typing import Any, NamedTuple

import duckdb

from recjobs.errors import InputError
from recjobs.sources.ingest.options import IngestOptions
from recjobs.sources.ingest.source_files import ENCODING_ERROR, SourceFile
from recjobs.sources.ingest.value_parsers import ID_NAME, NULL_TOKENS

SAMPLE_CHARACTERS, SAMPLE_ROWS = 100_000, 50
ELLIPSIS = "..."  # as the last of --names, numbers the remaining columns
_NUMBER_OR_TIME = re.compile(r"[-+]?\d[-+\d.,:/TZ ]*")
_QUOTED_CELL = re.compile(r'\s*"(([^"]|"")*|([^"\\]|\\.)*)"\s*')
_UNIT = re.compile(
    r"(?i)[\[(].*[\])]|[^\w\s]|.*\b(yy|hh:mm).*|usd|eur|gbp|jpy|cny|[kmc]?[gml]|m?s|pcs|units?|stars|utc|none|n/a"
    r"|id|text|str(ing)?|int(eger)?|float|number|date|time|datetime|timestamp"
)


class Dialect(NamedTuple):
    separator: str
    quote: str  # "" if quotes are literal text
    escape: str
    newline: str
    names: tuple[str, ...]  # "" for an unnamed column, such as the one after a trailing separator


class FileLayout(NamedTuple):
    dialect: Dialect
    skipped_rows: list[list[str]]  # the titles above the header, and the units below it
    header: list[str] | None
    sample_rows: list[list[str]]


class _SnifferResult(NamedTuple):
    separator: str
    escape: str
    skip_rows: int
    has_header: bool
    types: list[str]


def sanitize_name(name: str) -> str:
    """Replace the characters that Delta does not allow in a column name."""
    return re.sub(r"[\s,;{}()=]+", "_", name.strip())


def parse_rows(lines: Iterable[str], separator: str, quote: str, escape: str) -> Iterator[list[str]]:
    """Split `lines` into rows of trimmed cells, as Spark does."""
    if quote and escape == "\\":
        lines = (re.sub(r'\\(["\\])', lambda match: '""' if match[1] == '"' else "\\", line) for line in lines)
    lines = (line.replace(separator, "\x1f") for line in lines)
    quoting: Any = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
    for row in csv.reader(lines, delimiter="\x1f", skipinitialspace=True, quoting=quoting):
        yield [cell.replace("\x1f", separator).strip(" \t\r\n") for cell in row]


def detect_layout(file: SourceFile, options: IngestOptions) -> FileLayout | None:
    """Return None if the file has only empty rows."""
    try:
        with file.open_content() as stream, io.TextIOWrapper(stream, options.encoding) as text:
            lines = "".join(text.readlines(SAMPLE_CHARACTERS)).removeprefix("\ufeff").split("\n")
            newline = "\r" if text.newlines == "\r" else "\n"  # the \r of \r\n is trimmed as whitespace
    except UnicodeError:
        raise InputError(f"{file.url} {ENCODING_ERROR.format(options.encoding)}.") from None
    is_terminated = not lines[-1]
    if not (lines := [f"{line}\n" for line in lines if line.strip(' \t,;|:"')]):
        return None
    message = ""
    sample = lines[options.skip_rows :]
    if not is_terminated and len(sample) > 2:
        sample.pop()  # it may be incomplete
    for sniffed in _sniff_dialects("".join(sample), options):
        try:
            quote = "" if _has_literal_quotes(file, sniffed, options.encoding) else '"'
            return _build_layout(lines, newline, quote, sniffed, options)
        except (ValueError, csv.Error) as error:
            message = message or str(error)
    message = message or f"has no recognized separator in {lines[0][:80].strip()!r}. Pass --separator"
    raise InputError(f"{file.url} {message}.")


def _sniff_dialects(sample: str, options: IngestOptions) -> Iterator[_SnifferResult]:
    """`ignore_errors` comes first, so that a ragged row is reported instead of making titles of the rows above it."""
    # The sniffer tries only single characters, and never a space.
    separators = [options.separator] if options.separator else ["::"] * ("::" in sample) + [None]
    with tempfile.TemporaryDirectory() as temp_directory:
        with open(path := f"{temp_directory}/sample.csv", "w", encoding="utf-8") as file:
            file.write(sample)
        for quote, ignore_errors, separator in product(['"', ""], [True, False], separators):  # "": an unclosed quote
            query = (
                "SELECT Delimiter, Escape, SkipRows, HasHeader, list_transform(Columns, lambda c: c.type) "
                f"FROM sniff_csv(?, comment = '', quote = ?, ignore_errors = ?{', delim = ?' * bool(separator)})"
            )
            parameters = [path, quote, ignore_errors, *filter(None, [separator])]
            with suppress(duckdb.Error), _get_connection().cursor() as cursor:
                sniffed = _SnifferResult(*cursor.execute(query, parameters).fetchall()[0])
                if len(sniffed.types) > 1 or options.separator:
                    yield sniffed


@cache
def _get_connection() -> Any:
    return duckdb.connect(config={"threads": 1})


def _has_literal_quotes(file: SourceFile, sniffed: _SnifferResult, encoding: str) -> bool:
    """Whether some quote is not CSV quoting, and none is required. Comma and semicolon files are always quoted.

    The whole file is read, since the only such quote may be on any line.
    """
    if (separator := sniffed.separator) in (",", ";"):
        return False
    separator_count, has_stray_quote = len(sniffed.types) - 1, False
    with file.open_content() as stream, io.TextIOWrapper(stream, encoding, "replace") as text:
        first_row = next((line for line in text if line.count(separator) >= separator_count), "")
        if all(map(_QUOTED_CELL.fullmatch, first_row.lstrip("\ufeff").split(separator))):
            return False
        for line in (line for line in chain([first_row], text) if '"' in line):
            if line.count(separator) != separator_count:  # a quoted cell contains a separator or a line break
                return False
            for cell in (cell for cell in line.lstrip("\ufeff").split(separator) if '"' in cell):
                if not _QUOTED_CELL.fullmatch(cell):
                    has_stray_quote = True
                elif cell.count('"') > 2:  # an escaped quote
                    return False
    return has_stray_quote


def _build_layout(
    lines: list[str], newline: str, quote: str, sniffed: _SnifferResult, options: IngestOptions
) -> FileLayout:
    """Find the title rows, header and column names. The message of a `ValueError` follows the file's URL."""
    separator, width, escape = sniffed.separator, len(sniffed.types), "\\" if sniffed.escape == "\\" else '"'
    rows = list(parse_rows(lines, separator, quote, escape))
    if (start := options.skip_rows) is None:
        title_count = 0 if options.names else sniffed.skip_rows  # without a header, a skipped row may be data
        start = next((i for i, row in enumerate(rows) if i >= title_count and not _is_title(row, width)), 0)
    first_row, *other_rows = rows[start:] or [[]]
    preview, skip_flag = repr(separator.join(first_row)[:80]), f"--skip-rows {start + 1}"
    if options.names:
        names = [sanitize_name(name) for name in options.names if name != ELLIPSIS]
        used_width = max((i + 1 for row in rows[start:] for i, cell in enumerate(row[:width]) if cell), default=0)
        if len(names) > width or (len(names) < used_width and ELLIPSIS not in options.names):
            raise ValueError(
                f"has {width} columns, as in {preview}, but --names has {len(names)}. Name all, or end with ,{ELLIPSIS}"
            )
        first_cells = [sanitize_name(cell).lower() for cell in first_row[: len(names)]]
        has_header = first_cells == [name.lower() for name in names]
        sniffed_header = sniffed.has_header and set(sniffed.types) != {"VARCHAR"}
        if not has_header and sniffed_header and _is_header(first_row, other_rows):
            raise ValueError(f"appears to have the header {preview}. Omit --names, or add {skip_flag}")
        names += [f"column_{i + 1}" if ELLIPSIS in options.names else "" for i in range(len(names), width)]
    elif has_header := _is_header(first_row, other_rows):
        names = [*map(sanitize_name, [first_row[0] or "_index", *first_row[1:]]), *[""] * (width - len(first_row))]
    else:
        raise ValueError(
            f"has no header: it starts with {preview}. Pass column names, such as --names user_id,item_id,timestamp, "
            "or --skip-rows with the number of rows above the header"
        )
    if len(lowercase_names := [name.lower() for name in names if name]) > len(set(lowercase_names)):
        raise ValueError(f"has duplicate column names in {', '.join(names)}. Pass --names and {skip_flag}")
    data_rows = other_rows if has_header else [first_row, *other_rows]
    unit_count = int(has_header and _is_units_row(names, data_rows[:SAMPLE_ROWS]))
    dialect = Dialect(separator, quote, escape, newline, tuple(names))
    skipped_rows = rows[:start] + data_rows[:unit_count]
    return FileLayout(dialect, skipped_rows, first_row if has_header else None, data_rows[unit_count:SAMPLE_ROWS])


def _is_title(row: list[str], width: int) -> bool:
    """A title has one non-empty cell; spreadsheets pad it with empty ones."""
    return sum(map(bool, row)) == 1 < width and not re.fullmatch(r"[\d.]*", row[0])


def _is_header(row: list[str], data_rows: list[list[str]]) -> bool:
    """No cell of a header is a number, a date, a time, or a value of its own column."""
    values = {(i, cell) for data_row in data_rows if data_row != row for i, cell in enumerate(data_row)}
    return any(row) and not any(
        _NUMBER_OR_TIME.fullmatch(cell) or (i, cell) in values for i, cell in enumerate(row) if cell
    )


def _is_units_row(names: list[str], rows: list[list[str]]) -> bool:
    """Whether `rows[0]` has text above a column of numbers or times, and only known units above the other columns."""
    first_row, *data_rows = rows or [[]]
    has_unit = False
    for i, (name, cell) in enumerate(zip(names, first_row, strict=False)):
        if cell in NULL_TOKENS:
            continue
        values = [row[i] for row in data_rows if i < len(row) and row[i] not in NULL_TOKENS]
        is_numeric = 2 * sum(bool(_NUMBER_OR_TIME.fullmatch(value)) for value in values) > len(values)
        if not (_UNIT.fullmatch(cell) or (is_numeric and not ID_NAME.search(name) and not re.search(r"\d", cell))):
            return False
        has_unit |= is_numeric
    return has_unit
