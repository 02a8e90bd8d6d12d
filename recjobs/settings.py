"""Builds validated `Settings` from a file and overrides."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError, create_model

from recjobs.config import loader
from recjobs.config.schema import SERVING_KEYS, SOURCE_KEYS, JobSettings
from recjobs.errors import InputError, find_closest_name
from recjobs.options import Options
from recjobs.runtime import filesystem
from recjobs.storage.delta_table import is_path
from recjobs.use_cases import USE_CASES, get_trained_use_cases

_USE_CASE_SECTIONS = {case.table.name: (case.Options, case.Options()) for case in USE_CASES if case.Options}
_REQUIRED_KEYS = {"signals.types": "columns.type", "signals.liked_from": "columns.rating"}
_REQUIRED_KEYS |= {"attributes.users": "users"}
_REQUIRED_KEYS |= dict.fromkeys(("attributes.items", "attributes.text", "attributes.encoder"), "items")

if TYPE_CHECKING:
    Settings = JobSettings
else:
    Settings = create_model("Settings", __base__=JobSettings, __module__=__name__, **_USE_CASE_SECTIONS)


def load_settings(config: str | Path | None = None, overrides: Mapping[str, Any] = {}) -> Settings:
    """Return the settings of a new run. One that could have no effect without another is refused."""
    settings = parse_settings(values := loader.read_settings(config, overrides))
    effective = settings.flatten()
    for prefix, required_key in _REQUIRED_KEYS.items():
        if not effective[required_key] and any(
            f"{key}.".startswith(f"{prefix}.") and _is_set(values[key]) for key in values
        ):
            raise InputError(f"{prefix} requires {required_key}. Set it with --set {required_key}=NAME")
    return settings


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """Validate settings by dotted key."""
    values = dict(values)
    if values.get("evaluation.split") == "random" and values.get("columns.rating"):
        values.setdefault("rbm.form", "ratings")
    if values.get("evaluation.split", "time") != "time" or values.get("columns.time") == "":
        values.setdefault("mind.loss", "next_event")
    fields, nested = dict(iterate_fields()), dict[str, Any]()
    for key, value in values.items():
        if mapping_key := next((name for name in _MAPPING_KEYS if key.startswith(f"{name}.")), None):
            section, _, name = mapping_key.rpartition(".")
            entry = {key.removeprefix(f"{mapping_key}."): value}
            if not isinstance(entries := nested.get(section, {}).get(name, {}), dict):
                raise InputError(f"{mapping_key} is set both to {entries!r} and by {key}. Keep one of them.")
            key, value = mapping_key, entries | entry
        if key not in fields:
            raise InputError(f"There is no setting {key}. Did you mean {find_closest_name(key, fields)}?")
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        settings = Settings(**nested)
    except ValidationError as error:
        raise InputError("\n".join(map(_format_error, error.errors()))) from None
    if not settings.columns.rating and any(settings.get_model_class(name).predicts_ratings for name in settings.models):
        raise InputError(
            "A model that predicts ratings requires a rating column. Set it with --set columns.rating=NAME"
        )
    if settings.rules.seen_for_type and not settings.columns.type:
        raise InputError("rules.seen_for_type requires an event type column. Set it with --set columns.type=NAME")
    if not settings.items and settings.rules.new_item_share:
        raise InputError("rules.new_item_share requires the items table. Pass it with --set items=TABLE")
    if not settings.items and settings.rules.diversity and settings.models == ["trending"]:
        raise InputError("With only trending, rules.diversity requires the items table. Pass it with --set items=TABLE")
    if settings.objective == "value" and not settings.columns.value:
        raise InputError('objective = "value" requires a revenue column. Set it with --set columns.value=NAME')
    for use_case in get_trained_use_cases().values():
        use_case.is_requested(settings)  # raises InputError for conflicting settings
    return settings


def apply_overrides(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Merge settings by dotted key. An overridden mapping, such as `rules.max_per`, is replaced as a whole."""
    replaced = tuple(f"{name}." for name in _MAPPING_KEYS if any(f"{key}.".startswith(f"{name}.") for key in overrides))
    return {key: value for key, value in stored.items() if not f"{key}.".startswith(replaced)} | dict(overrides)


def require_unchanged(stored: Mapping[str, Any], overrides: Mapping[str, Any], run_id: str) -> None:
    """Refuse `overrides` that differ from a run's resolved settings. Equal ones let all commands share their flags."""
    settings = parse_settings(apply_overrides(stored, overrides) | {"output": "-"})
    stored, requested = (
        _resolve_locations(stored),
        _resolve_locations(settings.flatten() | {"work_dir": settings.work_dir}),
    )
    for key in sorted(stored.keys() | requested.keys()):
        old, new = stored.get(key), requested.get(key)
        if old != new and (_is_set(old) or _is_set(new)):
            remedy = "recjobs run, or to publish --from" if is_serving_key(key) else "recjobs run"
            raise InputError(
                f"Run {run_id} was prepared with {key} = {old!r}, and this command cannot change it to {new!r}. "
                f"Leave the setting out, or give it to {remedy}."
            )


def diff_settings(old: Settings, new: Settings) -> dict[str, tuple[object, object]]:
    """Return the old and the new value of each setting that differs."""
    before, after = old.flatten(), new.flatten()
    pairs = {key: (before.get(key), after.get(key)) for key in sorted(before.keys() | after.keys())}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1] and any(map(_is_set, pair))}


def is_serving_key(key: str) -> bool:
    """Return whether the setting can change without retraining."""
    return key.startswith(SERVING_KEYS) or key.partition(".")[0] in _USE_CASE_SECTIONS


def iterate_fields(section: type[Options] = Settings, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each setting's dotted key and its pydantic field."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, Options):
            yield from iterate_fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def _is_set(value: object) -> bool:
    return value not in (None, "", [], {})


def _resolve_locations(values: Mapping[str, Any]) -> dict[str, Any]:
    """One location has several spellings, such as `/a` and `hdfs:///a`."""
    keys = [key for key in SOURCE_KEYS if is_path(values.get(key) or "")] + ["work_dir"] * bool(values.get("work_dir"))
    return dict(values) | {key: filesystem.to_absolute(values[key]) for key in keys}


def _format_error(error: Any) -> str:
    key = ".".join(map(str, error["loc"][:2]))
    if error["type"] == "missing":
        return f"The setting {key} is required. Give --{key}, or put it in the settings file."
    return f"The setting {key} cannot be {error['input']!r}: {error['msg'].removeprefix('Value error, ')}."


_MAPPING_KEYS = [key for key, field in iterate_fields() if isinstance(field.default, dict)]  # with user-defined keys
