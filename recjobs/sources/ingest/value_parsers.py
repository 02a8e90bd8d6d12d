"""Parsers from strings to numbers, timestamps and booleans. Each returns null for a value that it would alter."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from recjobs.sources.columns import parse_time_us
from recjobs.sources.ingest.options import COMMA, DAY_FIRST, MONTH_FIRST, POINT

NULL_TOKENS = ["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N"]  # kept as they are in a string column

_ENTITIES = "user|item|customer|client|visitor|product|session|order|account|member|device|article|movie|cookie"
ID_NAME = re.compile(
    rf"(?i:(^|[\W_])(id|key|code|no|number|sku|isbn|[cpu]id|[gu]uid|{_ENTITIES})|({_ENTITIES}|stock|bar|zip)(id|code))$"
    r"|[a-z\d](Id|ID|Key|Code|No|Number)$"
)
"""The name of an identifier column, matched by whole words so that `amount_paid` is not one."""
LARGE_NUMBER = 10**7  # a decimal with a longer integer part may be two joined ids

_INTEGER = r"-?(0|[1-9]\d*)"
_NO_BREAK_SPACES = "\u00a0\u202f"
_TIME_OF_DAY = r"((,? +|T)\d\d?:\d.*)?"
_YEAR_FIRST = r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)"
_YEAR_LAST = r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})"
TWO_DIGIT_YEAR = r"(\d\d?/\d\d?/|\d\d\.\d\d\.)(\d\d)(?!\d)"
UNIX_TIME = r"\d{9,19}(\.\d+)?"
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = rf"(?i:({'|'.join(_MONTHS)})[a-z]*\.?)"
_DAY_MONTH, _MONTH_DAY = rf"(\d\d?)[- ]{_MONTH}[- ](\d{{4}})", rf"{_MONTH} (\d\d?),? (\d{{4}})"
_ISO_8601 = r"\d{4}-\d\d?-\d\d?([ T]\d\d?:\d[-+:.\dZ ]*)?"
_DATETIME = f"({_YEAR_FIRST}|{_YEAR_LAST}|{TWO_DIGIT_YEAR}|{_DAY_MONTH}|{_MONTH_DAY}){_TIME_OF_DAY}"


@dataclass(frozen=True)
class ValueParser:
    data_type: T.DataType
    pattern: str  # valid in both Python and Java
    convert: Callable[[Column], Column]
    convention: str | None = None  # the date order or decimal mark, where two parsers differ only in that
    name_pattern: str = ""  # type inference tries the parser only on columns whose name matches

    def parse(self, text: Column) -> Column:
        return F.when(text.rlike(f"^({self.pattern})$"), self.convert(text))

    def matches(self, value: str) -> bool:
        return bool(re.fullmatch(self.pattern, value))


def _parse_integer(text: Column) -> Column:
    return F.substring_index(text, ".", 1).try_cast("long")


def _build_double_parser(decimal_mark: str, group_mark: str, convention: str) -> ValueParser:
    """Accept up to 15 digits before `decimal_mark`, which a double represents exactly."""
    group_marks, point = group_mark + _NO_BREAK_SPACES, re.escape(decimal_mark)
    integer_part = rf"(0|[1-9]\d{{0,14}}|[1-9]\d{{0,2}}([{group_marks}]\d{{3}}){{1,4}})"
    pattern = rf"-?{integer_part}({point}\d*([eE][-+]?\d+)?|[eE][-+]\d+)?|-?{point}\d+|NaN|-?(inf|Infinity)"
    return ValueParser(
        T.DoubleType(), pattern, lambda text: normalize_marks(text, convention).try_cast("double"), convention
    )


def normalize_marks(text: Column, convention: str | None) -> Column:
    """Remove the group marks of the number `text`, and make its decimal mark a point."""
    return F.translate(text, (",." if convention == COMMA else ".,") + _NO_BREAK_SPACES, ".")


def is_rounded_as_double(text: Column) -> Column:
    """Whether a double loses digits of the number `text`, which has a decimal point and no group marks.

    A small number with 17 digits, or one with an exponent, is how programs print a double.
    """
    digit_count = F.length(F.regexp_replace(F.regexp_replace(text, r"\D", ""), "^0+|0+$", ""))
    number, exact_type = text.try_cast("double"), T.DecimalType(38, 17)
    is_altered = (F.abs(number) >= LARGE_NUMBER) & (text.try_cast(exact_type) != number.try_cast(exact_type))
    is_rounded = (digit_count > 17) | is_altered | (F.abs(number) > 2**53)
    return F.when(F.length(text) > 15, ~text.rlike("[eE]") & is_rounded).otherwise(False)


def is_fraction(text: Column) -> Column:
    return text.rlike(r"\.\d*[1-9]\d*$")


def _parse_datetime(year_last_replacement: str, text: Column) -> Column:
    """Rewrite `text` as ISO 8601 and parse that, so that month names and AM/PM do not depend on the locale."""
    iso = F.regexp_replace(text, rf"^{TWO_DIGIT_YEAR}", "$1Y$2")
    for pattern, replacement in [
        (r"Y([0-6]\d)", "20$1"),
        (r"Y(\d\d)", "19$1"),
        (f"^{_YEAR_FIRST}", "$1-$2-$3"),
        (f"^{_YEAR_LAST}", year_last_replacement),
        (f"^{_DAY_MONTH}", "$3-$2-$1"),
        (f"^{_MONTH_DAY}", "$3-$1-$2"),
        *((f"(?i)-{month}-", f"-{number}-") for number, month in enumerate(_MONTHS, 1)),
        (r"^([\d-]+),? +", "$1 "),
        (r"(?i) 12(:[\d:.]+ *[ap]m)", " 0$1"),
        (r"(?i) *[ap]m\b", ""),
    ]:
        iso = F.regexp_replace(iso, pattern, replacement)
    pm_offset_us = F.when(text.rlike(r"(?i) (0?\d|1[0-2]):[\d:.]+ *pm\b"), 12 * 3_600_000_000).otherwise(0)
    return F.when(text.rlike(f"^{_ISO_8601}$"), _parse_timestamp(text)).otherwise(_parse_timestamp(iso, pm_offset_us))


def _parse_timestamp(text: Column, offset_us: Column | int = 0) -> Column:
    # Binding `text` to a lambda argument makes Spark evaluate it once.
    times_us = F.transform(F.array(text), lambda value: parse_time_us(value, T.StringType()))
    return F.timestamp_micros(F.get(times_us, 0) + offset_us)


def _parse_compact_date(text: Column) -> Column:
    return _parse_timestamp(F.regexp_replace(text, r"(\d{4})(\d\d)(\d\d)", "$1-$2-$3"))


# Reads "17850.0" as an integer in an id column, but not in a price column.
_ID_PARSER = ValueParser(T.LongType(), rf"{_INTEGER}(\.0|\.00)?", _parse_integer, None, r"(?i)(id|key|code|no|number)$")
PARSERS = [
    ValueParser(T.TimestampType(), r"(19|20)\d{6}", _parse_compact_date, name_pattern=r"(?i)date|time|day|(^|_)dt$"),
    ValueParser(T.LongType(), _INTEGER, _parse_integer),
    _ID_PARSER,
    _build_double_parser(".", ",", POINT),
    _build_double_parser(",", ".", COMMA),
    ValueParser(T.TimestampType(), _ISO_8601, _parse_timestamp),
    ValueParser(T.TimestampType(), _DATETIME, partial(_parse_datetime, "$3-$2-$1"), DAY_FIRST),
    ValueParser(T.TimestampType(), _DATETIME, partial(_parse_datetime, "$3-$1-$2"), MONTH_FIRST),
    ValueParser(T.BooleanType(), "(?i:true|false)", lambda text: text.try_cast("boolean")),
    ValueParser(T.TimestampType(), UNIX_TIME, _parse_timestamp, name_pattern="^$"),  # never inferred
]
"""A string column gets the first parser that accepts all of its values, so "007" and "85123A" remain strings."""


def cast_column(column: Column, source_type: T.DataType, target_type: T.DataType) -> Column:
    """Cast a column to which no parser applies. A value that cannot be cast becomes null."""
    if source_type == target_type:
        return column
    if target_type == T.TimestampType() and isinstance(source_type, T.DateType | T.TimestampNTZType | T.NumericType):
        return F.timestamp_micros(parse_time_us(column, source_type))
    if not isinstance(source_type, T.StringType):
        return F.when(column.try_cast(target_type).try_cast(source_type) == column, column.try_cast(target_type))
    return (_ID_PARSER.parse(column) if isinstance(target_type, T.IntegralType) else column).try_cast(target_type)
