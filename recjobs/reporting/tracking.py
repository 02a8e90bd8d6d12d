"""Logs a run's settings, metrics and page to MLflow, if tracking is configured."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter

from recjobs.errors import InputError
from recjobs.reporting.content import ReportContent
from recjobs.reporting.page import render_page
from recjobs.settings import iterate_fields

_EXPERIMENT_VARIABLES = ("MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID")
_VARIABLES = ("MLFLOW_TRACKING_URI", *_EXPERIMENT_VARIABLES)
_ALLOW_FILE_STORE = "MLFLOW_ALLOW_FILE_STORE"


def log_to_mlflow(content: ReportContent) -> None:
    """The page is logged without its sample users, since erasure cannot reach MLflow."""
    imported = sys.modules.get("mlflow")
    if not (any(map(os.environ.get, _VARIABLES)) or (imported and imported.is_tracking_uri_set())):
        return
    import mlflow

    run, prefix = content.run, "previous_publication." if content.run.warm_start_run_id else ""
    metrics = {
        f"{prefix}{one.model}.{one.metric}{f'_at_{one.k}' if one.k else ''}": one.value
        for one in run.list_all_metrics()
    }
    metrics |= {f"seconds.{stage}": seconds for stage, seconds in run.seconds.items()}
    metrics |= {f"count.{name.replace(':', '')}": count for name, count in run.counts.items()}
    tags = {"recjobs.outcome": content.outcome, "recjobs.output": run.output}
    with start_mlflow_run(run.run_id, tags):
        mlflow.log_params({key: attrgetter(key)(run.settings) for key, _ in iterate_fields()})
        mlflow.log_metrics(metrics)
        mlflow.log_text(render_page(content.model_copy(update={"samples": []})), "report.html")


@contextmanager
def start_mlflow_run(name: str, tags: dict[str, str]) -> Iterator[None]:
    import mlflow

    with _allow_file_store():
        try:
            active_run = mlflow.start_run(run_name=name, tags=tags, nested=bool(mlflow.active_run()))
        except mlflow.MlflowException as error:
            if mlflow.get_tracking_uri().startswith("databricks") and not any(map(os.getenv, _EXPERIMENT_VARIABLES)):
                raise InputError(
                    "A Databricks job has no default experiment. Set MLFLOW_EXPERIMENT_NAME to a workspace path, such "
                    f"as /Users/NAME/recjobs, in the cluster's environment variables. MLflow reported: {error}"
                ) from error
            raise
        with active_run:
            yield


@contextmanager
def _allow_file_store() -> Iterator[None]:
    """Recent MLflow releases refuse a tracking URI that is a directory, unless an environment variable allows it."""
    is_unset = _ALLOW_FILE_STORE not in os.environ
    os.environ.setdefault(_ALLOW_FILE_STORE, "true")
    try:
        yield
    finally:
        if is_unset:
            del os.environ[_ALLOW_FILE_STORE]
