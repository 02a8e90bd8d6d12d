"""The `erasures` table, which hides the past events of erased users without holding their ids."""

import time
from dataclasses import dataclass
from functools import reduce
from typing import Self

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from recjobs.runtime.concurrency import retry_on_conflict
from recjobs.storage.output_store import OutputStore, TableSpec

ERASURES = TableSpec(
    "erasures",
    {
        "bucket": "16 bits of a hash of the user id, so that few events need the salted hash",
        "salt": "A random value that identifies this row",
        "user_hash": "The SHA-256 of the salt followed by the user id",
        "erased_until": "The user's events up to this time are ignored",
        "had_history": "Whether the user was in the histories table",
        "purged": "Whether --purge was given",
    },
    compact_appends=True,
)


@dataclass(frozen=True)
class Erasures:
    """The table only grows, so a job detects new erasures by `count`. `rows` include at least that many."""

    rows: DataFrame | None = None
    count: int = 0
    purge_count: int = 0
    history_count: int = 0

    @classmethod
    def read(cls, *outputs: OutputStore) -> Self:
        if not (tables := [output[ERASURES].read() for output in outputs if output[ERASURES].exists()]):
            return cls()
        return cls._from_rows(reduce(lambda left, right: left.union(right).distinct(), tables))

    @classmethod
    def _from_rows(cls, rows: DataFrame) -> Self:
        return cls(rows, *rows.agg(F.count("*"), F.count_if("purged"), F.count_if("had_history")).collect()[0])

    @classmethod
    def create(cls, users: DataFrame, purged: bool) -> Self:
        """`users` has `user_id`, `had_history` and `time`: that of the latest event, in microseconds, or null.

        The rows are collected, which fixes their salts. They are as many as the ids that the caller gave.
        """
        erased_until = F.timestamp_micros(F.greatest("time", F.lit(time.time_ns() // 1000)))
        columns = {"bucket": _get_bucket(), "user_hash": _hash_user_id(), "erased_until": erased_until}
        salted = users.withColumn("salt", F.expr("uuid()"))
        rows = ERASURES.select_columns(salted.withColumns(columns | {"purged": F.lit(purged)}))
        return cls._from_rows(users.sparkSession.createDataFrame(rows.toArrow()))

    def save(self, output: OutputStore) -> None:
        """Append the rows that `output` lacks."""
        rows, table = self.rows, output[ERASURES]
        if rows and not (missing := rows.join(table.read(), "salt", "left_anti") if table.exists() else rows).isEmpty():
            retry_on_conflict(lambda: output.write(ERASURES, missing.coalesce(1), append=True))

    def exclude(self, rows: DataFrame, time_us: Column | None = None) -> DataFrame:
        """Drop the `rows` of erased users, except those whose `time_us` is after the erasure."""
        if not self.rows:
            return rows
        is_later = (
            F.lit(False) if time_us is None else F.coalesce(time_us > F.unix_micros("erased_until"), F.lit(False))
        )
        is_erased = (F.col("bucket") == _get_bucket()) & (F.col("user_hash") == _hash_user_id()) & ~is_later
        return rows.join(F.broadcast(self.rows), is_erased, "left_anti")


def _get_bucket() -> Column:
    return F.pmod(F.xxhash64(F.col("user_id").cast("string")), F.lit(2**16)).cast("int")


def _hash_user_id() -> Column:
    return F.sha2(F.concat("salt", F.col("user_id").cast("string")), 256)
