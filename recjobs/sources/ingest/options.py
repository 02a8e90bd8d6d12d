"""The options of `recjobs ingest`."""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from recjobs.errors import InputError

DAY_FIRST, MONTH_FIRST, POINT, COMMA = "day-first", "month-first", "point", "comma"


@dataclass(frozen=True)
class IngestOptions:
    """The command's flags. Whatever is unset is inferred from the files."""

    types: Mapping[str, str] = field(default_factory=dict)
    names: Sequence[str] = ()
    encoding: str = "utf-8"
    separator: str | None = None
    skip_rows: int | None = None
    dates: str | None = None
    decimal: str | None = None

    def __post_init__(self) -> None:
        for name, choices in (("dates", (DAY_FIRST, MONTH_FIRST)), ("decimal", (POINT, COMMA))):
            if getattr(self, name) not in (None, *choices):
                raise InputError(f"--{name} must be {' or '.join(choices)}, not {getattr(self, name)}.")
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise InputError(f"Unknown --encoding {self.encoding}. Try latin-1, cp1252 or utf-16.") from None
