"""The handler of each command. It receives the session, the parsed arguments and the settings by dotted key."""

import os
from argparse import Namespace
from typing import Any

from pyspark.sql import SparkSession

import recjobs
from recjobs import demo
from recjobs.config.schema import SOURCE_KEYS
from recjobs.errors import InputError
from recjobs.manifests.run_store import RunStore
from recjobs.publishing.lineage import find_latest_run
from recjobs.runtime import filesystem, session
from recjobs.settings import load_settings
from recjobs.storage.delta_table import DeltaTable, is_path
from recjobs.storage.output_store import OutputStore
from recjobs.workflows.batch import BatchJob
from recjobs.workflows.common import Flags, use_session
from recjobs.workflows.rollback import roll_back

type Overrides = dict[str, Any]


def dispatch_command(spark: SparkSession, args: Namespace, overrides: Overrides) -> None:
    keys = filter(overrides.get, (*SOURCE_KEYS, "output"))
    overrides |= {key: _resolve_location(spark, overrides[key]) for key in keys}
    with use_session(spark):
        if args.locating_keys or args.command == "refresh":
            _refuse_unused_settings(spark, args, overrides)
        globals()[f"_handle_{args.command}"](spark, args, overrides)


def _refuse_unused_settings(spark: SparkSession, args: Namespace, overrides: Overrides) -> None:
    """A command that cannot apply a setting accepts it only if the output's run already has it."""
    used_keys = args.locating_keys or ("spark.", "output")
    if unused := {key: value for key, value in overrides.items() if not key.startswith(used_keys)}:
        if args.command == "ingest":
            raise InputError(f"ingest does not use the setting {min(unused)}. Leave it out, and see its --help.")
        if run := find_latest_run(RunStore(OutputStore(spark, overrides["output"]))):
            run.require_settings(unused)


def _handle_start(spark: SparkSession, args: Namespace, overrides: Overrides) -> None:
    BatchJob.start(spark, load_settings(None, overrides), _get_flags(args), args.steps).execute(*args.steps)


def _handle_resume(spark: SparkSession, args: Namespace, overrides: Overrides) -> None:
    output = overrides.pop("output")
    if origin := getattr(args, "origin", None):
        origin = _resolve_location(spark, origin)
        recjobs.publish(spark, output, origin, force=args.force, dry_run=args.dry_run, **overrides)
    else:
        job = BatchJob.resume(spark, output, _get_flags(args))
        job.run.require_settings(overrides)
        job.execute(*args.steps)


def _handle_evaluate(spark: SparkSession, _: Namespace, overrides: Overrides) -> None:
    recjobs.evaluate(spark, **overrides)


def _handle_tune(spark: SparkSession, args: Namespace, overrides: Overrides) -> None:
    recjobs.tune(spark, into=args.into, budget=args.budget, **overrides)


def _handle_refresh(spark: SparkSession, args: Namespace, overrides: Overrides) -> None:
    recjobs.refresh(spark, overrides["output"], follow=args.follow, force=args.force, dry_run=args.dry_run)


def _handle_status(spark: SparkSession, args: Namespace, overrides: Overrides) -> None:
    status = recjobs.status(spark, overrides["output"])
    print(status.model_dump_json(indent=2) if args.json else status)


def _handle_rollback(spark: SparkSession, args: Namespace, overrides: Overrides) -> None:
    roll_back(OutputStore(spark, overrides["output"]), args.to, overrides)


def _handle_erase(spark: SparkSession, args: Namespace, overrides: Overrides) -> None:
    recjobs.erase(spark, overrides["output"], args.user, purge=args.purge)


def _handle_explain(spark: SparkSession, args: Namespace, overrides: Overrides) -> None:
    print(recjobs.explain(spark, overrides["output"], args.user))


def _handle_report(spark: SparkSession, args: Namespace, overrides: Overrides) -> None:
    if args.into and filesystem.exists(filesystem.to_client_url(args.into)):
        raise InputError(f"{args.into} already exists. Give --into a new file.")
    report = recjobs.report(spark, overrides["output"], args.run, overrides.get("work_dir"))
    if args.into:
        filesystem.write_bytes(filesystem.to_client_url(args.into), report.html.encode())
    print(args.into or report.path)


def _handle_ingest(spark: SparkSession, args: Namespace, _: Overrides) -> None:
    if untyped := [pair for pair in args.type if "=" not in pair]:
        raise InputError(f"--type {untyped[0]} names no type. Write, for example, --type {untyped[0]}=string")
    options = {name: getattr(args, name) for name in ("encoding", "dates", "decimal", "skip_rows")}
    options |= {
        "types": dict(pair.rsplit("=", 1) for pair in args.type),
        "names": args.names.split(",") if args.names else (),
        "separator": args.separator and args.separator.replace(r"\t", "\t"),
    }
    recjobs.ingest(spark, args.paths, _resolve_location(spark, args.into), **options)


def _handle_predict(spark: SparkSession, args: Namespace, overrides: Overrides) -> None:
    pairs, target = (DeltaTable(spark, _resolve_location(spark, location)) for location in (args.pairs, args.into))
    if target.exists() or target.has_other_files():
        raise InputError(f"{target.location} already exists. Give --into a new table.")
    target.write(recjobs.predict(spark, overrides["output"], pairs.read_snapshot()), append=True)
    print(f"Wrote predicted ratings to {target.location}")


def _handle_demo(spark: SparkSession, _: Namespace, overrides: Overrides) -> None:
    demo.run_demo(spark, os.path.abspath(overrides.pop("output")), overrides)


def _get_flags(args: Namespace) -> Flags:
    return Flags(**{name: getattr(args, name, False) for name in vars(Flags())})


def _resolve_location(spark: SparkSession, location: object) -> str:
    """If the session's catalog ends with the process, as the embedded one does, a bare name means a directory."""
    return str(location) if is_path(str(location)) or session.has_persistent_catalog(spark) else f"./{location}"
