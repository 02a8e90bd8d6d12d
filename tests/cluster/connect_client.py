"""A client process whose environment has pyspark-client, and no pyspark, py4j, delta-spark or Java.

As a program, it evaluates one expression for each line of input, so that the tests import torch only once.
"""

import json
import subprocess
import sys
import sysconfig
import traceback
import venv
from contextlib import contextmanager, redirect_stdout
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXCLUDED_PACKAGES = ("pyspark", "py4j", "delta", "delta_spark")


class ClientError(Exception):
    """The traceback of an exception in the client process."""


def create_environment(directory):
    """Return the interpreter of a virtual environment that links the other packages of the running one."""
    venv.create(directory, symlinks=True)
    (site_packages,) = directory.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if entry.name.partition("-")[0] not in EXCLUDED_PACKAGES:
            (site_packages / entry.name).symlink_to(entry)
    install = [ROOT / ".tools/uv/bin/uv", "pip", "install", "--quiet", "--no-deps", "--python", directory]
    subprocess.run([*install, f"pyspark-client=={version('pyspark')}"], check=True)
    return directory / "bin/python"


def get_client_env(python):
    return {"PATH": str(python.parent), "PYTHONPATH": str(ROOT), "MLFLOW_DISABLE_TELEMETRY": "true"}


@contextmanager
def start_client(python, port):
    """Yield a function that evaluates an expression of `spark`, `run_cli` and `run_failing_cli` in the client."""
    env = get_client_env(python) | {"SPARK_REMOTE": f"sc://127.0.0.1:{port}"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, "-m", __name__], env=env, cwd=python.parents[1], **pipes) as client:

        def evaluate(expression):
            print(json.dumps(expression), file=client.stdin, flush=True)
            value, error = json.loads(client.stdout.readline())
            if error:
                raise ClientError(error)
            return value

        try:
            yield evaluate
        finally:
            client.terminate()


def main():
    from pyspark.sql import SparkSession

    from tests.output_capture import run_cli, run_failing_cli

    namespace = {"spark": SparkSession.builder.getOrCreate(), "run_cli": run_cli, "run_failing_cli": run_failing_cli}
    for line in sys.stdin:
        try:
            with redirect_stdout(sys.stderr):
                response = json.dumps([eval(json.loads(line), namespace), None], default=vars)
        except BaseException:  # pytest's failures and `SystemExit` are not an `Exception`
            response = json.dumps([None, traceback.format_exc()])
        print(response, flush=True)


if __name__ == "__main__":
    main()
