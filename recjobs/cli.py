"""The command line's arguments and exit status. Spark and torch are imported only once the arguments are valid."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from recjobs.config import loader
from recjobs.errors import RecjobsError, extract_root_cause
from recjobs.runtime import progress

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

_STEPS = ["prepare", "train", "publish"]
_TABLE_HELP = "a catalog name, or a Delta path"
_OUTPUT_HELP = "the schema or directory that receives the tables"


def main(arguments: list[str] | None = None) -> None:
    """Returns on success, since Databricks takes even `sys.exit(0)` for a failure."""
    args = _build_parser().parse_args(arguments)
    try:
        if not find_spec("pyspark"):
            raise RecjobsError(
                'Spark is not installed. Install recjobs with its extra, as in: pip install ".[spark]", or with '
                '".[connect]" for only the Spark Connect client.'
            )
        with progress.show_progress():
            overrides = _read_overrides(args)
            spark = _start_session(args, overrides)
            import_module("recjobs.commands").dispatch_command(spark, args, overrides)
    except KeyboardInterrupt:
        sys.exit("recjobs: interrupted. Run the same command to resume.")
    except Exception as error:
        if args.debug:
            raise
        is_expected = isinstance(error, RecjobsError)
        message = error if is_expected else f"{extract_root_cause(error)} (--debug shows the trace)"
        print(f"recjobs: {message}", file=sys.stderr)
        sys.exit(error.exit_status if isinstance(error, RecjobsError) else 1)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="recjobs", description="From an event log in Delta to top-N recommendations.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, help: str, **defaults: Any) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=help, description=help)
        sub.set_defaults(
            **{"command": name, "steps": [name], "locating_keys": (), "optional": ("events", "output", "items")}
            | defaults
        )
        sub.add_argument("--config", metavar="FILE", help="a TOML file of settings")
        sub.add_argument("--set", metavar="KEY=VALUE", action="append", default=[], help="override one setting")
        sub.add_argument("--debug", action="store_true", help="on failure, show the whole trace")
        return sub

    demo = add_command("demo", "run the job on a small synthetic shop, and show some lists")
    demo.add_argument("--output", metavar="DIR", default="recjobs-demo", help="default: %(default)s")

    ingest = add_command("ingest", "load CSV, Parquet or JSON Lines into a Delta table, each file once")
    ingest.add_argument("paths", metavar="FILE_OR_GLOB", nargs="+", help="files, directories or patterns")
    ingest.add_argument("--into", metavar="TABLE", required=True, help=_TABLE_HELP)
    ingest.add_argument("--type", metavar="COLUMN=TYPE", action="append", default=[], help="fix a column's SQL type")
    ingest.add_argument("--names", metavar="A,B,C", help="for files with no header; end with ,... to number the rest")
    ingest.add_argument("--encoding", metavar="NAME", default="utf-8", help="such as cp1252; default: %(default)s")
    ingest.add_argument("--dates", choices=["day-first", "month-first"], help="how to read 01/02/2024")
    ingest.add_argument("--decimal", choices=["point", "comma"], help="how to read 1,234")
    ingest.add_argument("--separator", metavar="TEXT", help="if it is none of , ; tab | ::")
    ingest.add_argument("--skip-rows", metavar="N", type=int, help="above the header, not counting empty ones")

    tune = add_command("tune", "search the models' settings on the validation window, and write a settings file")
    tune.add_argument("--budget", metavar="SPAN", default="30m", help="default: %(default)s")
    tune.add_argument("--into", metavar="FILE", default="tuned.toml", help="a new file; default: %(default)s")
    run = add_command("run", "the nightly job: prepare, train and publish", command="start", steps=_STEPS)
    prepare = add_command("prepare", "step 1: build id maps, histories and training shards", command="start")
    train = add_command("train", "step 2: train and evaluate on what was last prepared", command="resume")
    publish = add_command("publish", "step 3: score every user and publish the lists", command="resume")
    evaluate = add_command("evaluate", "compare models on one split, and publish nothing")
    refresh = add_command("refresh", "rescore the users whose events changed, without training")
    status = add_command("status", "show what is live, and how fresh it is")
    rollback = add_command("rollback", "restore the previous run's lists and model")
    erase = add_command("erase", "remove users from this output and all that derive from it, and verify it")
    explain = add_command("explain", "show one user's history, interests, and list with its reasons")
    report = add_command("report", "find a run's HTML page, or render it again")
    for sub in (tune, run, prepare, evaluate):
        sub.set_defaults(optional=())
        sub.add_argument("--events", metavar="TABLE", help=_TABLE_HELP)
        sub.add_argument("--output", metavar="WHERE", help=_OUTPUT_HELP)
    for sub in (train, publish, refresh, status, rollback, erase, explain, report):
        columns = (f"columns.{name}" for name in ("rating", "type", "basket", "value"))
        sub.set_defaults(optional=("events", "items", "users", "audiences.items", *columns))  # the output has them
        sub.add_argument("--events", help=argparse.SUPPRESS)  # so that all can take the same flags
        sub.add_argument("--output", metavar="WHERE", help="the schema or directory that holds the tables")
    for sub in (run, prepare):
        sub.add_argument("--cold", action="store_true", help="train from scratch, and not from the live run's weights")
    for sub in (run, prepare, publish, refresh):
        sub.add_argument("--force", action="store_true", help="proceed although the gate fails")
    for sub in (run, publish, refresh):
        sub.add_argument("--dry-run", action="store_true", help="show the gate's checks, and publish nothing")
    publish.add_argument("--from", dest="origin", metavar="WHERE", help="use the model that is live there")
    refresh.add_argument("--follow", action="store_true", help="keep refreshing as events arrive")
    status.add_argument("--json", action="store_true", help="for a monitor")
    rollback.add_argument("--to", metavar="RUN_ID", help="default: the run that the live one replaced")
    report.add_argument("--run", metavar="RUN_ID", help="default: the newest")
    report.add_argument("--into", metavar="FILE", help="also copy the page to a new file")
    explain.add_argument("--user", metavar="ID", required=True)
    erase.add_argument("--user", metavar="ID", nargs="+", action="extend", required=True)
    erase.add_argument("--purge", action="store_true", help="also delete old table versions and earlier runs")

    predict = add_command("predict", "predict ratings for a table of user-item pairs")
    predict.add_argument("--output", metavar="WHERE", required=True, help="where an RBM of ratings is published")
    predict.add_argument("--pairs", metavar="TABLE", required=True, help="with the log's user and item columns")
    predict.add_argument("--into", metavar="TABLE", required=True, help="a new table for the result")
    for sub in (status, erase, explain, predict):
        sub.set_defaults(locating_keys=("spark.", "output"))
    report.set_defaults(locating_keys=("spark.", "output", "work_dir"))
    ingest.set_defaults(locating_keys=("spark.",))
    return parser


def _read_overrides(args: argparse.Namespace) -> dict[str, Any]:
    """Merge the settings file, `--set` and the flags, in increasing precedence.

    A command that computes no lists takes only its `locating_keys` from the file, which may be ahead of the live run.
    """
    file_settings = loader.read_settings(args.config)
    if args.locating_keys:
        file_settings = {key: value for key, value in file_settings.items() if key.startswith(args.locating_keys)}
    flags = {key: value for key in ("events", "output") if (value := getattr(args, key, None))}
    return file_settings | loader.read_settings(None, dict(map(loader.parse_assignment, args.set))) | flags


def _start_session(args: argparse.Namespace, overrides: dict[str, Any]) -> "SparkSession":
    """Validating the settings imports torch, so the JVM starts concurrently. Their errors take precedence."""
    from recjobs import options
    from recjobs.runtime import session

    spark_options = {key.removeprefix("spark."): value for key, value in overrides.items() if key.startswith("spark.")}
    tables = [
        overrides.get("events") or f"{overrides.get('output')}/histories",
        *filter(None, map(overrides.get, ("items", "users"))),
    ]
    is_small = not getattr(args, "follow", False) and session.are_small_tables(list(map(str, tables)))
    placeholders = dict.fromkeys(args.optional, "-")
    with ThreadPoolExecutor() as pool:
        validation = pool.submit(
            lambda: import_module("recjobs.settings").load_settings(None, placeholders | overrides)
        )
        try:
            return session.get_platform_session() or session.start_embedded_session(
                options.SparkOptions(**spark_options), session.SMALL_TABLE_CONF if is_small else {}
            )
        finally:
            validation.result()
