"""recjobs turns an event log in Delta into a top-N recommendations table.

The functions use the caller's SparkSession, which they neither stop nor leave reconfigured. They import Spark and torch
when called, so that `recjobs --help` need not.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any, cast

from recjobs.config import loader
from recjobs.errors import GateError, InputError, RecjobsError

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

    from recjobs.manifests.run import RunManifest
    from recjobs.reporting.report_store import Report
    from recjobs.sources.ingest.loader import IngestResult
    from recjobs.storage.output_store import OutputStore
    from recjobs.workflows.erase import EraseResult
    from recjobs.workflows.refresh import RefreshResult
    from recjobs.workflows.status import Status

__all__ = ["GateError", "InputError", "RecjobsError"]
__all__ += ["erase", "evaluate", "explain", "ingest", "predict", "publish", "refresh", "report", "rollback", "run"]
__all__ += ["status", "tune"]


def _as_command[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    @wraps(function)
    def run_command(*args: P.args, **kwargs: P.kwargs) -> T:
        from recjobs.workflows.common import use_session

        with use_session(cast("SparkSession", args[0] if args else kwargs["spark"])):
            return function(*args, **kwargs)

    return run_command


@_as_command
def run(
    spark: "SparkSession",
    config: str | Path | None = None,
    *,
    cold: bool = False,
    force: bool = False,
    dry_run: bool = False,
    **settings: Any,
) -> "RunManifest":
    """The nightly job: prepare, train, evaluate, score and publish. Prints a summary, and returns the run's manifest.

    `settings` override the TOML file `config`, as in `events="shop.events", columns={"user": "customer"}`.
    If the gate refuses, and `force` is not set, this raises `GateError`.
    """
    from recjobs.settings import load_settings
    from recjobs.workflows.batch import BatchJob
    from recjobs.workflows.common import Flags

    job = BatchJob.start(spark, load_settings(config, settings), Flags(cold, force, dry_run))
    return job.execute("prepare", "train", "publish")


@_as_command
def refresh(
    spark: "SparkSession",
    output: str | Path,
    *,
    follow: bool = False,
    until: Event | None = None,
    force: bool = False,
    dry_run: bool = False,
) -> "RefreshResult":
    """Rescore the users whose events changed, with the live model. With `follow`, repeat until `until` is set."""
    from recjobs.workflows.common import Flags
    from recjobs.workflows.follow import follow_source
    from recjobs.workflows.refresh import refresh_output

    if follow and dry_run:
        raise InputError("A dry run changes nothing, so it cannot follow. Leave out one of the two.")
    store, flags = _open_output(spark, output), Flags(force=force, dry_run=dry_run)
    print(result := follow_source(store, flags, until or Event()) if follow else refresh_output(store, flags))
    return result


@_as_command
def publish(
    spark: "SparkSession",
    output: str | Path,
    origin: str | Path,
    *,
    force: bool = False,
    dry_run: bool = False,
    **settings: Any,
) -> "RunManifest":
    """Publish the model that is live in `origin` to `output`. `settings` may change the rules and `top_n`."""
    from recjobs.workflows.common import Flags
    from recjobs.workflows.promote import promote_run

    overrides, flags = loader.read_settings(None, settings), Flags(force=force, dry_run=dry_run)
    return promote_run(spark, _open_output(spark, origin), _open_output(spark, output), overrides, flags)


@_as_command
def rollback(spark: "SparkSession", output: str | Path, to: str | None = None) -> "RunManifest":
    """Restore the lists and the model of the run before the live one, or of the run `to`."""
    from recjobs.workflows.rollback import roll_back

    return roll_back(_open_output(spark, output), to)


@_as_command
def erase(spark: "SparkSession", output: str | Path, user: object, *, purge: bool = False) -> "EraseResult":
    """Remove one `user`, or a list of them, from `output` and every output that derives from it, for good.

    With `purge`, also delete old table versions and earlier runs. Prints and returns what remains, and until when.
    """
    from recjobs.workflows.erase import erase_users

    user_ids = list(user) if isinstance(user, Iterable) and not isinstance(user, str) else [user]
    print(result := erase_users(_open_output(spark, output), user_ids, purge))
    return result


@_as_command
def status(spark: "SparkSession", output: str | Path) -> "Status":
    """Return what is live, how old its newest event is, and how far it lags the source."""
    from recjobs.workflows.status import get_status

    return get_status(_open_output(spark, output))


@_as_command
def report(spark: "SparkSession", output: str | Path, run: str | None = None, work_dir: str | None = None) -> "Report":
    """Return the HTML report of `run`, by default the newest. It has `path` and `html`, and a notebook shows it."""
    from recjobs.workflows.report import find_report

    return find_report(_open_output(spark, output), run, work_dir)


@_as_command
def evaluate(spark: "SparkSession", config: str | Path | None = None, **settings: Any) -> "RunManifest":
    """Compare `models` on one split, and publish nothing. Takes the settings of `run`; see the result's `metrics`."""
    from recjobs.settings import load_settings
    from recjobs.workflows.batch import BatchJob

    return BatchJob.start_evaluation(spark, load_settings(config, settings)).execute("evaluate")


@_as_command
def tune(
    spark: "SparkSession", config: str | Path | None = None, *, into: str | Path, budget: str = "30m", **settings: Any
) -> dict[str, Any]:
    """Search the models' settings for `budget`, on the validation window. Returns the improved settings.

    `into` is a new TOML file, which receives the given and the improved settings, for `run`.
    """
    from recjobs.workflows.tune import tune_models

    return tune_models(spark, loader.read_settings(config, settings), budget, Path(into))


@_as_command
def explain(spark: "SparkSession", output: str | Path, user: object) -> str:
    """Return one user's history, MIND's interests with their items, and the published list with its reasons."""
    from recjobs.workflows.explain import explain_user

    return explain_user(_open_output(spark, output), user)


@_as_command
def predict(spark: "SparkSession", output: str | Path, pairs: "DataFrame") -> "DataFrame":
    """Add the published RBM's `predicted_rating` to `pairs`, which has the log's user and item columns."""
    from recjobs.workflows.predict import predict_pairs

    return predict_pairs(_open_output(spark, output), pairs)


@_as_command
def ingest(
    spark: "SparkSession", paths: str | Path | Sequence[str | Path], into: str | Path, **options: Any
) -> "IngestResult":
    """Load text, Parquet or JSON Lines files into a Delta table, each file once.

    `options` are the command's flags: `names`, `types`, `encoding`, `separator`, `skip_rows`, `dates` and `decimal`.
    """
    from recjobs.sources.ingest.loader import ingest_files
    from recjobs.sources.ingest.options import IngestOptions

    patterns = [str(path) for path in ([paths] if isinstance(paths, str | Path) else paths)]
    print(result := ingest_files(spark, patterns, str(into), IngestOptions(**options)))
    return result


def _open_output(spark: "SparkSession", location: str | Path) -> "OutputStore":
    from recjobs.storage.output_store import OutputStore

    return OutputStore(spark, str(location.absolute() if isinstance(location, Path) else location))
