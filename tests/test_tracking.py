"""Starting an MLflow run. tests/operations/test_examples.py covers what a run logs."""

import os
from unittest.mock import Mock

import mlflow
import pytest

from recjobs.errors import InputError
from recjobs.reporting.tracking import start_mlflow_run

pytestmark = pytest.mark.filterwarnings("ignore:codecs.open:DeprecationWarning")  # in MLflow's file store


@pytest.fixture
def file_store(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    return tmp_path / "mlruns"


def test_a_run_is_logged_to_a_file_store(file_store):
    with start_mlflow_run("run", {}):
        mlflow.log_param("top_n", 5)
    assert [path.read_text() for path in file_store.glob("0/*/params/top_n")] == ["5"]


@pytest.mark.usefixtures("file_store")
def test_the_environment_is_restored():
    with start_mlflow_run("run", {}):
        pass
    assert "MLFLOW_ALLOW_FILE_STORE" not in os.environ


def test_a_databricks_job_without_an_experiment_is_told_to_set_one(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks")
    monkeypatch.setattr(mlflow, "start_run", Mock(side_effect=mlflow.MlflowException("No experiment was found")))
    with pytest.raises(InputError, match="Set MLFLOW_EXPERIMENT_NAME"), start_mlflow_run("run", {}):
        pass
