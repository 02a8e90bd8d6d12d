"""Infer a column's type: select candidate parsers from a sample, count their matches in all rows, and choose one."""

import re
from dataclasses import dataclass, field

from pyspark.sql import Column, Row
from pyspark.sql import functions as F
from pyspark.sql import types as T

from recjobs.errors import InputError
from recjobs.sources.ingest.options import COMMA, DAY_FIRST, MONTH_FIRST, POINT, IngestOptions
from recjobs.sources.ingest.value_parsers import (
    ID_NAME,
    LARGE_NUMBER,
    NULL_TOKENS,
    PARSERS,
    TWO_DIGIT_YEAR,
    UNIX_TIME,
    ValueParser,
    cast_column,
    is_fraction,
    is_rounded_as_double,
    normalize_marks,
)
from recjobs.storage.delta_table import quote_identifier

CONVENTION_KEY = "recjobs.convention"  # in column metadata: the date order or decimal mark that later files must use
UNREADABLE_COLUMN = "_unreadable"  # a struct of the text of the values that were set to null
MAX_UNREADABLE_RATE = 0.1
_QUANTITY_NAME = re.compile(
    r"(?i)price|cost|amount|revenue|total|value|rating|score|stars|quantity|qty|units|stock|weight|duration|plays"
    r"|count$|time|date|(^|_)(ts|at|age|year)$"
)
_FLAGS = {DAY_FIRST: "--dates", MONTH_FIRST: "--dates", POINT: "--decimal", COMMA: "--decimal"}


@dataclass
class ColumnInference:
    name: str
    source_type: T.DataType
    target_type: T.DataType | None = None  # from the table's schema or --type
    is_type_explicit: bool = False  # whether --type sets `target_type`
    is_date_order_explicit: bool = False
    candidates: list[ValueParser] = field(default_factory=list)
    fallback_candidates: list[ValueParser] = field(default_factory=list)
    """Every candidate, while only the sample's best match is tried: each one costs a parse of every value."""
    statistics: dict[str, Row] = field(default_factory=dict)  # the results of `build_statistics`, by file URL
    parser: ValueParser | None = None
    unreadable_count: int = 0  # of the values that `parser` does not accept
    log_message: str | None = None

    def select_candidates(self, sample: set[str] | None, options: IngestOptions, stored_convention: str | None) -> None:
        """`sample` is None for formats that carry their own types, which are not inferred."""
        if self.source_type != T.StringType() or not (self.target_type or sample is not None):
            return
        values = (sample or set()) - set(NULL_TOKENS)
        self.is_date_order_explicit = bool(options.dates)
        if self.target_type:
            self.candidates = [parser for parser in PARSERS if parser.data_type == self.target_type]
        else:
            applicable = (parser for parser in PARSERS if re.search(parser.name_pattern, self.name))
            self.candidates = [parser for parser in applicable if not values or any(map(parser.matches, values))]
        for convention in filter(None, (options.dates, options.decimal, stored_convention)):
            excluded = [self._find_alternative(parser) for parser in self.candidates if parser.convention == convention]
            self.candidates = [parser for parser in self.candidates if parser not in excluded]
        best_match = next((parser for parser in self.candidates if values and all(map(parser.matches, values))), None)
        if best_match and not best_match.convention:
            self.candidates, self.fallback_candidates = [best_match], self.candidates

    def restore_candidates(self) -> bool:
        """Restore `fallback_candidates` if the sample's best match failed. Return whether to scan again."""
        if needs_rescan := bool(self.fallback_candidates and self._get_match_rate(0) < 1):
            self.candidates, self.fallback_candidates = self.fallback_candidates, []
        return needs_rescan

    def build_statistics(self) -> Column:
        """Return a struct aggregate: counts of values and of matches per candidate, and examples of problem values."""
        values = self._normalize_values()
        text, parsed = values.cast("string"), {parser: parser.parse(values) for parser in self.candidates}
        results = list(parsed.values()) or [cast_column(values, self.source_type, self._get_default_type())]
        is_ambiguous = is_non_iso = F.lit(False)
        for parser, result in parsed.items():
            if parser.convention in (DAY_FIRST, POINT) and (alternative := self._find_alternative(parser)):
                is_ambiguous |= text.rlike(f"^{TWO_DIGIT_YEAR}") if parser.convention == DAY_FIRST else F.lit(False)
                is_ambiguous |= text.rlike(r"^-?\d\d?\d?[-/.,]\d") & (result != parsed[alternative])
            if parser.data_type == T.TimestampType():
                is_non_iso |= ~text.rlike(r"^\d{4}-") & result.isNotNull()
        conflicts = [result.isNull() & self._is_conflicting(parser, text) for parser, result in parsed.items()]
        losses = [self._is_lossy(parser, text, result) for parser, result in parsed.items()]
        examples = {"ambiguous": is_ambiguous, "non_iso": is_non_iso, "with_comma": text.contains(",")}
        return F.struct(
            F.count(values).alias("value_count"),
            F.array(*map(F.count, results)).alias("match_counts"),
            F.array(*(F.min(F.when(result.isNull(), text)) for result in results)).alias("mismatches"),
            F.array(*(F.min(F.when(condition, text)) for condition in conflicts)).alias("conflicts"),
            F.array(*(F.min(F.when(condition, text)) for condition in losses)).alias("losses"),
            F.min(F.when(text.contains("\ufffd"), text)).alias("undecodable"),
            *(F.min(F.when(condition, text)).alias(name) for name, condition in examples.items()),
        ).alias(self.name)

    def get_matching_parsers(self) -> list[ValueParser]:
        """Return the candidates that accept the most values and have the type of the first one, if that is valid."""
        rates = [self._get_match_rate(i) for i in range(len(self.candidates))]
        best_indices = [i for i, rate in enumerate(rates) if rate == max(rates)]
        has_loss = any(self._find_example("losses", i)[1] for i in best_indices)  # "12.345" must not become 12345
        matching = [
            self.candidates[i]
            for i in best_indices
            if self._is_valid(i) and not (has_loss and self.candidates[i].data_type == T.DoubleType())
        ]
        return [parser for parser in matching if parser.data_type == matching[0].data_type]

    def choose_parser(self, confirmed_conventions: set[str | None], is_comma_separated: bool) -> None:
        """Set `parser`. A convention is confirmed if it is the only one that matches some column of the batch."""
        if not (matching := self.get_matching_parsers()):
            return self._report_mismatch()
        self.parser, (url, ambiguous_value) = matching[0], self._find_example("ambiguous")
        index = self.candidates.index(self.parser)
        self.unreadable_count = sum(row.value_count - row.match_counts[index] for row in self.statistics.values())
        if self.unreadable_count:
            mismatch_url, value = self._find_example("mismatches", index)
            self.log_message = (
                f"Column {self.name} has {self.unreadable_count:,} unreadable values, such as {value[:80]!r} in "
                f"{mismatch_url}. They are null, and their text is in {UNREADABLE_COLUMN}.{self.name}"
            )
        if not self._find_alternative(self.parser):
            return
        confirmed = [parser for parser in matching if parser.convention in confirmed_conventions]
        if len(matching) == 1 and self.parser.convention == COMMA and is_comma_separated:  # "1,5" may be a list
            url, ambiguous_value = self._find_example("with_comma")
        elif len(matching) == 1 and not re.match(TWO_DIGIT_YEAR, ambiguous_value):
            return
        elif len(confirmed) == 1 < len(matching):
            self.parser, ambiguous_value = confirmed[0], ""
        elif self.parser.convention == POINT and COMMA not in confirmed_conventions:
            ambiguous_value = ambiguous_value if self._find_example("with_comma")[1] else ""
        if ambiguous_value:
            flag = _FLAGS[str(self.parser.convention)]
            choices = " or ".join(f"{flag} {convention}" for convention in _FLAGS if _FLAGS[convention] == flag)
            raise InputError(
                f"{url} has the ambiguous value {ambiguous_value!r} in column {self.name}. "
                f"Pass {choices}, or keep the text with --type {self.name}=string"
            )

    def build_typed_column(self) -> Column:
        if parser := self.parser:
            is_confirmed = parser.convention and len(self.get_matching_parsers()) == 1
            metadata = {CONVENTION_KEY: parser.convention} if is_confirmed else {}
            return parser.parse(self._normalize_values()).alias(self.name, metadata=metadata)
        data_type = self._get_default_type()
        values = F.col(quote_identifier(self.name)) if data_type == T.StringType() else self._normalize_values()
        return cast_column(values, self.source_type, data_type).alias(self.name)

    def build_unreadable_text(self) -> Column:
        return F.when(self.build_typed_column().isNull(), self._normalize_values()).alias(self.name)

    def _is_valid(self, candidate_index: int) -> bool:
        """Whether the candidate accepts all values, except for a few times or numbers that are unreadable."""
        if self._find_example("conflicts", candidate_index)[1]:
            return False
        if (match_rate := self._get_match_rate(candidate_index)) == 1:
            return True
        data_type = self.candidates[candidate_index].data_type
        return (
            (data_type == T.TimestampType() or (isinstance(data_type, T.NumericType) and not ID_NAME.search(self.name)))
            and 1 - match_rate <= MAX_UNREADABLE_RATE
            and all(
                row.value_count - row.match_counts[candidate_index] <= max(2, MAX_UNREADABLE_RATE * row.value_count)
                for row in self.statistics.values()
            )
        )

    def _is_conflicting(self, parser: ValueParser, text: Column) -> Column:
        """Whether `text`, which `parser` rejects, is readable with another type or convention, or may be a code."""
        if isinstance(parser.data_type, T.NumericType):
            if _QUANTITY_NAME.search(self.name):
                return text.rlike(r"^[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?$")
            return ~text.rlike(r"^(#[A-Z/]+0?[!?]|[-#?.*]+)$")  # a spreadsheet's error, or a placeholder
        is_unix_time = text.rlike(f"^{UNIX_TIME}$")
        if not parser.convention or self.is_date_order_explicit:
            return is_unix_time
        other_order = MONTH_FIRST if parser.convention == DAY_FIRST else DAY_FIRST
        return (
            is_unix_time | next(other for other in PARSERS if other.convention == other_order).parse(text).isNotNull()
        )

    def _is_lossy(self, parser: ValueParser, text: Column, result: Column) -> Column:
        """Whether `text` is an id or has digits that a double drops. A table's double column takes small numbers."""
        if parser.data_type != T.DoubleType() or self.is_type_explicit:
            return F.lit(False)
        number, is_id = normalize_marks(text, parser.convention), bool(ID_NAME.search(self.name))
        if self.target_type:
            return is_rounded_as_double(number) & ((F.abs(result) >= LARGE_NUMBER) | is_id)
        return result.isNotNull() & (is_rounded_as_double(number) | (is_fraction(number) & is_id))

    def _report_mismatch(self) -> None:
        """Raise `InputError` if the column must be typed. Set `log_message` if most values match a candidate."""
        scores = [(self._get_match_rate(i), bool(parser.convention)) for i, parser in enumerate(self.candidates)]
        best_index = scores.index(max(scores)) if scores else 0
        closest = self.candidates[best_index] if scores else None
        examples = (self._find_example(name, best_index) for name in ("losses", "conflicts") if scores)
        url, value = next((pair for pair in examples if pair[1]), self._find_example("mismatches", best_index))
        majority_type = closest.data_type if closest and self._get_match_rate(best_index) > 0.5 else None
        if not value or not (self.target_type or majority_type):
            return
        # A run parses ISO timestamps from a string column and rejects the invalid rows, but no other date format.
        if self.target_type or (majority_type == T.TimestampType() and self._find_example("non_iso")[1]):
            expected_type = self.target_type or T.TimestampType()
            expected = expected_type.simpleString()
            expected += f" ({closest.convention})" if closest and closest.convention else ""
            is_loss = closest and self._find_example("losses", best_index)[1]
            cause = "a double would round it, in" if is_loss else f"expected {expected}, like the rest of"
            condition = " if a run does not use it as the time" if expected_type == T.TimestampType() else ""
            raise InputError(
                f"{url} was rejected at {value[:80]!r}: {cause} column {self.name}. "
                f"Correct the file, or load into a new table with --type {self.name}=string{condition}"
            )
        self.log_message = f"Column {self.name} has type string because of values such as {value[:80]!r} in {url}"

    def _get_default_type(self) -> T.DataType:
        return self.target_type or (T.TimestampType() if self.source_type == T.TimestampNTZType() else self.source_type)

    def _normalize_values(self) -> Column:
        raw = F.col(quote_identifier(self.name))
        return F.when(~F.trim(raw).isin(NULL_TOKENS), F.trim(raw)) if self.source_type == T.StringType() else raw

    def _find_alternative(self, parser: ValueParser) -> ValueParser | None:
        """Return the candidate of the same type with the other convention, unless a flag or the table excluded it."""
        others = (other for other in self.candidates if other is not parser and other.data_type == parser.data_type)
        return next((other for other in others if other.convention), None) if parser.convention else None

    def _get_match_rate(self, candidate_index: int) -> float:
        match_count = sum(row.match_counts[candidate_index] for row in self.statistics.values())
        return match_count / max(1, sum(row.value_count for row in self.statistics.values()))

    def _find_example(self, statistic: str, candidate_index: int | None = None) -> tuple[str, str]:
        """Return `(url, value)` from the first file that has an example for `statistic`, or empty strings."""
        for url, row in self.statistics.items():
            if value := row[statistic] if candidate_index is None else row[statistic][candidate_index]:
                return url, value
        return "", ""
