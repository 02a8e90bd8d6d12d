"""The user's tables, each at one pinned version, as the settings interpret them."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from recjobs.config.schema import JobSettings
from recjobs.errors import SourceUnavailableError, extract_root_cause
from recjobs.runtime.concurrency import run_concurrently
from recjobs.sources import attributes, events
from recjobs.sources.erasures import Erasures
from recjobs.sources.versions import (
    ContentVersion,
    SourceVersion,
    SourceVersions,
    digest_content,
    pin_versions,
    read_current,
)
from recjobs.storage.delta_table import DeltaTable
from recjobs.storage.parquet_files import read_parquet, write_parquet

COPY_DIRECTORY = "sources"


@dataclass(frozen=True)
class SourceSnapshot:
    spark: SparkSession
    settings: JobSettings
    versions: SourceVersions
    erasures: Erasures = field(default_factory=Erasures)
    fixed_keys: frozenset[str] = frozenset()
    """The sources that `to_latest` leaves at their version."""
    copies: Mapping[str, str] = field(default_factory=dict)
    """The directories that hold copies. Without one, each query may see other rows of a source without history."""

    def to_latest(self) -> Self:
        """Pin the sources again, except those without history that are copied."""
        kept_keys = self.fixed_keys | (self.copies.keys() & self.list_unversioned())
        tables = {key: version.table for key, version in self.versions.items() if key not in kept_keys}
        copies = {key: path for key, path in self.copies.items() if key in kept_keys}
        return replace(self, versions=self.versions | pin_versions(self.spark, tables), copies=copies)

    def list_unversioned(self) -> list[str]:
        return [key for key, version in self.versions.items() if isinstance(version, ContentVersion)]

    def list_rule_keys(self) -> list[str]:
        """Return the sources that scoring reads."""
        return [key for key in self.settings.list_source_keys() if key in self.versions]

    def copy_tables(self, directory: str, extra_keys: Iterable[str] = ()) -> Self:
        """Copy `extra_keys`, and the sources without history, which may have changed since they were pinned."""

        def copy_table(key: str) -> SourceVersion:
            version = self.versions[key]
            try:
                rows = write_parquet(self.read_table(key), copies[key])
            except Exception as error:
                raise SourceUnavailableError(f"Cannot copy {version.table}: {extract_root_cause(error)}") from error
            return digest_content(version.table, rows) if isinstance(version, ContentVersion) else version

        copies = {key: f"{directory}/{key}" for key in (*self.list_unversioned(), *extra_keys)}
        versions = dict(zip(copies, run_concurrently(*(partial(copy_table, key) for key in copies)), strict=True))
        return replace(self, versions=self.versions | versions, copies=copies)

    def read_table(self, key: str) -> DataFrame:
        if key in self.copies:
            return read_parquet(self.spark, self.copies[key])
        version = self.versions[key]
        return (
            read_current(self.spark, version.table) if isinstance(version, ContentVersion) else version.read(self.spark)
        )

    @cached_property
    def tables(self) -> dict[str, DataFrame]:
        return {key: self.read_table(key) for key in self.versions}

    @cached_property
    def events(self) -> DataFrame:
        """The rows of the event table under standard column names, including the invalid ones."""
        return self.select_events({})

    def select_events(self, extra_columns: Mapping[str, Column]) -> DataFrame:
        rows = events.standardize_events(self.tables["events"], self.settings, extra_columns)
        return self.erasures.exclude(rows, F.col("time"))

    @cached_property
    def tokens(self) -> dict[str, DataFrame | None]:
        """The attribute tokens of each `user` and each `item`, or None without that table."""
        tables = {kind: self.tables.get(f"{kind}s") for kind in ("user", "item")}
        tokens = {
            kind: rows and attributes.tokenize_attributes(rows, kind, self.events, self.settings)
            for kind, rows in tables.items()
        }
        return tokens | {"user": tokens["user"] and self.erasures.exclude(tokens["user"])}

    def select_user_rows(self, key: str) -> DataFrame:
        """Return the `user_id` and the event `time` of every row of one table, whatever the filters and erasures."""
        if key == "events":
            unfiltered = self.settings.model_copy(update={"where": None, "as_of": None})
            return events.standardize_events(self.tables[key], unfiltered).select("user_id", "time")
        user_id = attributes.parse_key(self.tables[key], "user", self.events, self.settings, key)
        return self.tables[key].select(user_id, F.lit(None).cast("long").alias("time"))

    @cached_property
    def max_event_time_us(self) -> int:
        """A later event is in the future. The clock is the source's commit, so one version always gives one result."""
        if as_of := self.settings.as_of:
            return round(as_of.timestamp() * 1e6)
        if isinstance(pinned := self.versions["events"], ContentVersion):
            return time.time_ns() // 1000 + events.MAX_CLOCK_OFFSET_US
        return DeltaTable(self.spark, pinned.table).get_commit_time_us(pinned.version) + events.MAX_CLOCK_OFFSET_US

    def select_user_ids(self) -> DataFrame:
        """Return the user id of every row of the events and the users table that is not erased."""
        rows = self.select_user_rows("events")
        rows = rows.union(self.select_user_rows("users")) if "users" in self.versions else rows
        return self.erasures.exclude(rows, F.col("time")).select("user_id")
