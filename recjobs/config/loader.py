"""Read and write unvalidated settings, as a flat mapping from dotted keys to values."""

import tomllib
from collections.abc import Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import tomli_w

from recjobs.errors import InputError


def read_settings(path: str | Path | None, overrides: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Return the settings of the TOML file `path`, updated with `overrides`. Both may have nested or dotted keys."""
    try:
        file_settings = tomllib.loads(Path(path).read_text("utf-8-sig")) if path else {}
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the settings file {path}: {error}") from None
    return dict(flatten_settings(file_settings)) | dict(flatten_settings(overrides))


def write_settings(path: Path, settings: Mapping[str, Any]) -> None:
    nested = dict[str, Any]()
    for key, value in settings.items():
        *sections, name = key.split(".", 2)
        if value is not None:
            reduce(lambda table, section: table.setdefault(section, {}), sections, nested)[name] = value
    path.write_text(tomli_w.dumps(nested), "utf-8")


def parse_assignment(text: str) -> tuple[str, Any]:
    """Parse `key=value`. A value that is not valid TOML is a string."""
    key, separator, value = text.partition("=")
    if not separator:
        raise InputError(f"--set {text} has no value. Write --set {text}=VALUE.")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key.strip(), value


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping) and (value or not (prefix or "." in key)):  # `rules.boost = {}` is a value
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, str(value.absolute()) if isinstance(value, Path) else value
