"""The base class and the shared types of all settings sections."""

import re
from typing import Annotated, ClassVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

_SECONDS_PER_UNIT = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400, "week": 604_800}

type SearchSpace = dict[str, list | tuple]  # maps a setting to a list of choices or a (low, high) range


class Options(BaseModel):
    """A settings section. Each attribute's docstring is its entry in the settings reference."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, use_attribute_docstrings=True
    )
    search_space: ClassVar[SearchSpace] = {}  # the hyperparameters that `recjobs tune` searches

    def list_source_keys(self) -> list[str]:
        """Return the source tables that scoring reads under these settings. It takes all else from the dataset."""
        return []


class SparkOptions(Options):
    """The `spark` section. It is defined here because it is needed before torch is imported."""

    memory: str | None = Field(None, pattern=r"^\d+[mg]$")
    """The JVM heap size of the embedded session, such as `"8g"`. Defaults to 40% of the machine's memory."""
    maven_mirror: str | None = None
    """The URL of the repository from which the embedded session downloads Delta's jars, instead of Maven Central."""
    jars: str | None = None
    """A directory that contains Delta's jars. If it is set, nothing is downloaded."""


def parse_duration(duration: str) -> float:
    """Convert a duration such as "90s", "20m", "12 hours", "30d" or "2w" to seconds."""
    if match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]+)\s*", duration):
        for unit, seconds in _SECONDS_PER_UNIT.items():
            if f"{unit}s".startswith(match[2]) and float(match[1]):
                return float(match[1]) * seconds
    raise ValueError('expected a positive number and a unit (s, m, h, d or w), such as "30d"')


def format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit, up to days, that gives a count of at least 2."""
    unit = next((unit for unit in ("day", "hour", "minute") if seconds >= 2 * _SECONDS_PER_UNIT[unit]), "second")
    return f"{seconds / _SECONDS_PER_UNIT[unit]:,.0f} {unit}s"


def _validate_duration(duration: str) -> str:
    parse_duration(duration)
    return duration


Duration = Annotated[str, AfterValidator(_validate_duration)]
