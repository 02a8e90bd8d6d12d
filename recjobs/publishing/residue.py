"""Searches an output's files and sources for user ids, and describes where they remain."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial, reduce
from itertools import chain

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from recjobs.data.baskets import BASKET_DIRECTORY
from recjobs.errors import InputError, RecjobsError
from recjobs.manifests.run import RunManifest
from recjobs.manifests.run_store import RunStore
from recjobs.publishing.erasure import list_user_tables
from recjobs.runtime import filesystem
from recjobs.runtime.concurrency import run_concurrently
from recjobs.sources.digests import DIGEST_DIRECTORY
from recjobs.sources.snapshot import COPY_DIRECTORY, SourceSnapshot
from recjobs.storage.delta_table import DeltaTable
from recjobs.storage.materialization import TEMP_DIRECTORY
from recjobs.storage.output_store import OutputStore
from recjobs.storage.vacuum import MAX_RETENTION

_STATISTICS_PREFIX_LENGTH = 32  # Delta truncates strings in a file's statistics
_READ_OPTIONS = {"ignoreMissingFiles": "true", "ignoreCorruptFiles": "true"}  # a killed job leaves partial files


@dataclass(frozen=True)
class Residue:
    location: str
    content: str
    until: str


def select_source_rows(output: OutputStore, run: RunManifest, key: str, users: DataFrame) -> DataFrame:
    """Return the `user_id` and `time` of the rows of `users` in the latest version of the source `key`."""
    versions = {name: run.spec.sources[name] for name in ("events", key)}
    rows = SourceSnapshot(output.spark, run.settings, versions).to_latest().select_user_rows(key)
    return rows.join(F.broadcast(users), "user_id", "left_semi")


def find_source_residue(output: OutputStore, run: RunManifest, users: DataFrame) -> Iterator[Residue]:
    for key, version in run.spec.sources.items():
        try:
            if key != "items" and (row_count := select_source_rows(output, run, key, users).count()):
                yield Residue(version.table, f"source rows with an id: {row_count:,}", "you delete and vacuum them")
        except InputError as error:
            yield Residue(version.table, f"not searched: {error}", "it can be read")


def find_residue(runs: RunStore, run: RunManifest, users: DataFrame, is_purged: bool) -> list[Residue]:
    """Search every table, its log and every run directory for `users`. `run` is the latest one."""
    specs = list_user_tables(runs.output)
    searches = [_search_table(runs.output[spec], spec.user_id_columns, users, is_purged) for spec in specs]
    searches += [_search_run(other, users) for other in runs.list_all_runs()]
    successor = "the next run, which is cold" if is_purged else "the run after --purge"
    until = f"publish --from follows {successor}" if run.spec.origin else successor
    models = Residue(run.work_dir, "the models and item counts hold no id, but may have learned from the users", until)
    return [*chain.from_iterable(run_concurrently(*(partial(list, search) for search in searches))), models]


def _search_table(table: DeltaTable, columns: tuple[str, ...], users: DataFrame, is_purged: bool) -> Iterator[Residue]:
    directory = table.get_directory()
    paths = filesystem.find_files(directory, (".parquet", ".json"))
    log_paths = {path for path in paths if path.startswith("_delta_log/")}
    data_paths = [f"{directory}/{path}" for path in paths if path.endswith(".parquet") and path not in log_paths]
    if file_count := _count_matching_files(data_paths, columns, users):
        if not _select_matches(table.read(), columns, users).isEmpty():
            raise RecjobsError(f"A concurrent job wrote an erased user to {table.location}. Repeat the command.")
        date = f"{datetime.now(UTC) + MAX_RETENTION:%Y-%m-%d}"
        expiry = f"--purge, or the first publication after {date}; if a rollback needs them, until their run expires"
        until = "no run reads them, and you repeat this command" if is_purged else expiry
        yield Residue(table.location, f"files of old versions with an id: {file_count:,}", until)
    if entry_count := _count_matching_statistics([f"{directory}/{path}" for path in log_paths], users):
        retention = table.get_properties().get("delta.logRetentionDuration", "30 days").removeprefix("interval ")
        content = f"file statistics with an id as their minimum or maximum: {entry_count:,}"
        yield Residue(f"{table.location}/_delta_log", content, f"Delta cleans its log, after {retention}")


def _search_run(run: RunManifest, users: DataFrame) -> Iterator[Residue]:
    until = "the run is published or deleted, at the latest by --purge once it has ended"
    paths = filesystem.find_files(run.directory, (".parquet",))
    if copies := {path for path in paths if path.startswith((f"{COPY_DIRECTORY}/", f"{TEMP_DIRECTORY}/"))}:
        yield Residue(run.directory, f"source snapshots and temporary files, not searched: {len(copies):,}", until)
    if any(path.startswith((f"{DIGEST_DIRECTORY}/users", f"{DIGEST_DIRECTORY}/rules")) for path in paths):
        content = "a hash of each id that the tables of users and rules had"
        yield Residue(f"{run.directory}/{DIGEST_DIRECTORY}", content, "you delete the users there, and the run expires")
    if any(path.startswith(f"{BASKET_DIRECTORY}/") for path in paths):
        content = "the times and items of orders, by a user index that no table maps to the id"
        yield Residue(
            f"{run.directory}/{BASKET_DIRECTORY}", content, "the run expires, or the run after --purge is live"
        )
    paths = [f"{run.directory}/{path}" for path in paths if path not in copies]
    if file_count := _count_matching_files(paths, ("user_id",), users):
        yield Residue(run.directory, f"files of training data with an id: {file_count:,}", until)


def _count_matching_files(paths: list[str], columns: tuple[str, ...], users: DataFrame) -> int:
    if not paths:
        return 0
    schema = T.StructType([T.StructField(name, users.schema["user_id"].dataType) for name in columns])
    rows = users.sparkSession.read.options(**_READ_OPTIONS).schema(schema).parquet(*map(filesystem.escape_glob, paths))
    return (
        _select_matches(rows.select("*", "_metadata.file_path"), columns, users).select("file_path").distinct().count()
    )


def _count_matching_statistics(log_paths: list[str], users: DataFrame) -> int:
    def read_actions(extension: str) -> DataFrame:
        paths = [filesystem.escape_glob(path) for path in log_paths if path.endswith(extension)]
        schema = "add struct<path: string, stats: string>, remove struct<path: string, stats: string>"
        return users.sparkSession.read.options(**_READ_OPTIONS).schema(schema).format(extension).load(paths)

    actions = read_actions("json")
    actions = (
        actions.union(read_actions("parquet")) if any(path.endswith(".parquet") for path in log_paths) else actions
    )
    files = actions.select(F.coalesce("add", "remove").alias("file")).select("file.*")
    bounds = {name: F.get_json_object("stats", f"$.{name}Values.user_id") for name in ("min", "max")}
    prefixes = {name: F.substring(bound, 1, _STATISTICS_PREFIX_LENGTH) for name, bound in bounds.items()}
    user_prefixes = users.select(F.substring(F.col("user_id").cast("string"), 1, _STATISTICS_PREFIX_LENGTH))
    return (
        _select_matches(files.withColumns(prefixes), tuple(prefixes), user_prefixes).select("path").distinct().count()
    )


def _select_matches(rows: DataFrame, columns: tuple[str, ...], users: DataFrame) -> DataFrame:
    keys = F.broadcast(users.toDF("_key"))
    return reduce(
        lambda left, right: left.union(right),
        (rows.join(keys, F.col(name) == F.col("_key"), "left_semi") for name in columns),
    )
