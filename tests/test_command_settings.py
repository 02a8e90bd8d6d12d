"""Every command applies a setting or refuses it. Without Spark: the stored run and the commands' work are mocks."""

from contextlib import nullcontext
from datetime import UTC, datetime
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

import recjobs
from recjobs import cli, commands
from recjobs.config import loader
from recjobs.config.schema import SOURCE_KEYS
from recjobs.errors import InputError
from recjobs.manifests.run import EvaluationManifest, RunManifest, RunSpec
from recjobs.runtime import session
from recjobs.settings import is_serving_key, iterate_fields, load_settings
from recjobs.storage.delta_table import TableVersion
from recjobs.workflows import common, promote, rollback
from recjobs.workflows.batch import BatchJob

STORED = {key: f"/lake/{key}" for key in ("events", "output", "items", "users")}
STORED |= {"columns.type": "kind", "columns.rating": "stars", "columns.value": "total", "audiences.items": "is_new"}
CANDIDATE_VALUES = [
    2,
    3,
    0.5,
    False,
    True,
    "30d",
    ["als"],
    [5],
    {"x": 2},
    {"x": "7d"},
    datetime(2024, 1, 1, tzinfo=UTC),
]
STORED_SETTINGS_COMMANDS = {
    "train": [],
    "publish": [],
    "refresh": [],
    "rollback": [],
    "status": [],
    "report": [],
    "explain": ["--user", "1"],
    "erase": ["--user", "1"],
    "predict": ["--pairs", "/lake/pairs", "--into", "/lake/predicted"],
}


def find_other_value(key, field):
    """Return a valid value that changes the setting."""
    literals = [value for value in getattr(field.annotation, "__args__", ()) if isinstance(value, str | int)]
    for value in ["/lake/other"] if key in (*SOURCE_KEYS, "work_dir") else [*literals, *CANDIDATE_VALUES]:
        try:
            if load_settings(None, STORED | {key: value}) != load_settings(None, STORED):
                return value
        except InputError:
            continue
    raise AssertionError(f"no candidate value changes {key}")


CHANGES = {
    key: loader.read_settings(None, {key: find_other_value(key, field)})
    for key, field in iterate_fields()
    if not key.startswith(("spark.", "output"))
}


class SettingsAccepted(Exception):
    """Raised where a command would start its work, with the settings of the new run if it has one."""


@pytest.fixture
def dispatch(monkeypatch):
    """Return a function that runs a command with some overrides up to `SettingsAccepted`."""
    settings = load_settings(None, STORED)
    sources = {
        key: TableVersion(table=table, table_id="", version=0) for key, table in settings.get_source_tables().items()
    }
    spec = RunSpec(output=STORED["output"], settings=settings, sources=sources)
    run = RunManifest(directory="/lake/output/_recjobs/run", spec=spec, evaluation=EvaluationManifest(metrics=[]))

    def start_run(_, settings, *args, **kwargs):
        raise SettingsAccepted(settings)

    start_work = Mock(side_effect=SettingsAccepted(None))
    for name in ("refresh", "status", "report", "explain", "erase", "ingest"):
        monkeypatch.setattr(recjobs, name, start_work)
    monkeypatch.setattr(commands, "DeltaTable", start_work)
    for module in (commands, common):
        monkeypatch.setattr(module, "use_session", nullcontext)
    monkeypatch.setattr(BatchJob, "start", start_run)
    monkeypatch.setattr(BatchJob, "resume", lambda *_: SimpleNamespace(run=run, execute=start_work))
    monkeypatch.setattr(rollback, "require_live", lambda _: Mock(run=run, is_complete=False))
    monkeypatch.setattr(rollback, "_restore", start_work)
    for module in (commands, promote):
        monkeypatch.setattr(module, "find_latest_run", lambda _: run)
    parser = cli._build_parser()

    def dispatch_command(arguments, overrides):
        args = parser.parse_args([*arguments, *["--to", run.run_id] * (arguments[0] == "rollback")])
        with pytest.raises(SettingsAccepted) as exception_info:
            commands.dispatch_command(None, args, cli._read_overrides(args) | overrides)
        return exception_info.value.args[0]

    return dispatch_command


def assert_refused(dispatch, arguments, key):
    with pytest.raises(InputError, match=rf"\b{key}\b"):
        dispatch(arguments, CHANGES[key])


@pytest.mark.parametrize("command", STORED_SETTINGS_COMMANDS)
def test_a_command_with_stored_settings_refuses_every_change(dispatch, command):
    for key in CHANGES.keys() - ({"work_dir"} if command == "report" else set()):
        assert_refused(dispatch, [command, "--output", STORED["output"], *STORED_SETTINGS_COMMANDS[command]], key)


@pytest.mark.parametrize("command", STORED_SETTINGS_COMMANDS)
def test_a_command_with_stored_settings_accepts_the_flags_of_the_run(dispatch, command):
    assert dispatch([command, "--output", STORED["output"], *STORED_SETTINGS_COMMANDS[command]], STORED) is None


@pytest.mark.parametrize("command", ["run", "prepare"])
def test_a_new_run_applies_every_setting(dispatch, command):
    for change in CHANGES.values():
        assert dispatch([command], STORED | change) == load_settings(None, STORED | change)


def test_a_promotion_applies_the_serving_settings_and_refuses_the_others(dispatch):
    arguments = ["publish", "--from", STORED["output"], "--output", "/lake/email"]
    for key, change in CHANGES.items():
        if is_serving_key(key) or key == "work_dir":
            assert dispatch(arguments, change) == load_settings(None, STORED | change | {"output": "/lake/email"})
        else:
            assert_refused(dispatch, arguments, key)


def test_ingest_refuses_every_setting(dispatch):
    for key in CHANGES:
        assert_refused(dispatch, ["ingest", "events.csv", "--into", STORED["events"]], key)


def test_status_reads_only_the_output_from_a_settings_file(dispatch, tmp_path):
    loader.write_settings(config := tmp_path / "job.toml", STORED | {"top_n": 3})
    assert dispatch(["status", "--config", str(config)], {}) is None


@pytest.mark.parametrize(
    ("overrides", "required_key"),
    [
        ({"signals.types.view": 0.5}, "columns.type"),
        ({"signals.liked_from": 0}, "columns.rating"),
        ({"attributes.items": ["brand"]}, "items"),
        ({"attributes.users": ["country"]}, "users"),
    ],
)
def test_a_setting_that_needs_another_is_refused_without_it(overrides, required_key):
    with pytest.raises(InputError, match=f"requires {required_key}"):
        load_settings(None, {"events": "log", "output": "recs"} | overrides)


@pytest.mark.parametrize(
    "overrides", [{"objective": "value"}, {"audiences.size": 5}, {"bought_together.enabled": True}]
)
def test_the_command_line_leaves_a_promotions_requirements_to_the_stored_run(monkeypatch, overrides):
    monkeypatch.setattr(session, "get_platform_session", lambda: "session")
    args = cli._build_parser().parse_args(["publish", "--from", "/lake/recs", "--output", "/lake/email"])
    assert cli._start_session(args, cli._read_overrides(args) | overrides) == "session"
