"""Expected failures, which the CLI reports without a traceback, and helpers that inspect Spark's exceptions."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


class RecjobsError(Exception):
    exit_status = 1


class InputError(RecjobsError):
    """The input data or the settings are invalid. The message states the cause and the remedy."""

    exit_status = 2


class SourceUnavailableError(InputError):
    """A source is missing, empty or unreadable, as it is for a while whenever it is recreated."""


class GateError(RecjobsError):
    """The quality gate failed, so the published recommendations are unchanged."""

    exit_status = 3


class ConflictError(RecjobsError):
    """A concurrent transaction committed first, so no rows were written."""


@contextmanager
def unwrap_gate_errors() -> Iterator[None]:
    """Re-raise a `GateError` that a worker raised and Spark wrapped in its own exception."""
    try:
        yield
    except Exception as error:
        type_name, _, message = extract_root_cause(error).partition(": ")
        if type_name.endswith(GateError.__name__):
            raise GateError(f"Quality gate failed: {message} The recommendations table is unchanged.") from error
        raise


def find_closest_name(name: str, valid_names: Iterable[str]) -> str:
    """Return the valid name that is most similar to the misspelled `name`, ignoring case."""
    return max(valid_names, key=lambda other: difflib.SequenceMatcher(None, name.lower(), other.lower()).ratio())


def get_error_condition(error: BaseException) -> str | None:
    """Return Spark's error condition, such as "DELTA_CONCURRENT_APPEND", or None if `error` has none."""
    exception: Any = getattr(error, "java_exception", error)
    try:
        return exception.getCondition()
    except Exception:  # a missing method raises AttributeError in Python and Py4JError in Java
        return None


def extract_root_cause(error: BaseException) -> str:
    """Return the message of `error` without the JVM stack trace, query plan or worker traceback that Spark adds."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    exception_lines = [line for line in lines if re.match(r"[\w.]+Error\b", line)]
    if exception_lines and "Traceback (most recent call last):" in lines:
        return exception_lines[-1]
    if lines[0].startswith("An error occurred while calling") and len(lines) > 1:
        return lines[1].removeprefix(": ")
    return lines[0].split("; line ")[0]
