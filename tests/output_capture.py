"""Captures output in fixtures of a wider scope than `capsys`."""

from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from types import SimpleNamespace

import pytest

from recjobs import cli


@contextmanager
def capture_output():
    """Yield an object whose `stdout` and `stderr` are set when the block ends."""
    captured = SimpleNamespace()
    with redirect_stdout(StringIO()) as stdout, redirect_stderr(StringIO()) as stderr:
        yield captured
    captured.stdout, captured.stderr = stdout.getvalue(), stderr.getvalue()


def run_cli(*arguments):
    """Run a command that must succeed, and return its `stdout` and `stderr`. A failure raises its own exception."""
    with capture_output() as captured:
        cli.main([*map(str, arguments), "--debug"])
    return captured


def run_failing_cli(*arguments):
    """Run a command that must fail, and return its `exit_status`, `stdout` and `stderr`."""
    with capture_output() as captured, pytest.raises(SystemExit) as exception_info:
        cli.main(list(map(str, arguments)))
    captured.exit_status = exception_info.value.code
    return captured
