"""Conditional commits and change detection, on real Delta tables."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import deltalake
import pandas as pd
import pytest

import recjobs
from recjobs.errors import ConflictError
from recjobs.sources.versions import is_same_table
from recjobs.storage import change_feed
from recjobs.storage.delta_conf import override_delta_conf
from recjobs.storage.delta_table import DeltaTable
from recjobs.storage.materialization import use_temp_directory
from recjobs.workflows.common import use_session
from tests import delta_helpers


@pytest.fixture
def table(spark, tmp_path):
    """Has versions 0 to 2, in which its only row holds the version number."""
    table = DeltaTable(spark, str(tmp_path / "table"))
    for version in range(3):
        table.commit(spark.range(version, version + 1), table.get_head())
    return table


def read_ids(table):
    return [row.id for row in table.read().collect()]


def test_the_second_commit_on_one_head_conflicts(spark, table):
    head = table.get_head()
    table.commit(spark.range(3, 4), head)
    with pytest.raises(ConflictError):
        table.commit(spark.range(4, 5), head)
    assert read_ids(table) == [3]


def test_a_commit_during_a_transaction_makes_it_conflict(spark, table, tmp_path):
    started, released, head = tmp_path / "started", tmp_path / "released", table.get_head()

    def block_until_released(batches):
        started.touch()
        while not released.exists():
            time.sleep(0.05)
        yield from batches

    with ThreadPoolExecutor() as pool:
        slow_commit = pool.submit(
            table.commit, spark.range(1, numPartitions=1).mapInArrow(block_until_released, "id long"), head
        )
        try:
            while not (started.exists() or slow_commit.done()):
                time.sleep(0.05)
            table.commit(spark.range(3, 4), head)
        finally:
            released.touch()
        with pytest.raises(ConflictError) as caught:
            slow_commit.result()
    assert caught.value.__cause__ is not None
    assert read_ids(table) == [3]


def test_maintenance_does_not_move_the_head(table):
    head = table.get_head()
    table.set_properties({"owner.team": "growth"})
    assert table.get_head() == head


def test_a_restore_becomes_the_head(spark, table):
    spark.sql(f"RESTORE TABLE {table.name} TO VERSION AS OF 0")
    head = table.get_head()
    assert (head.version, head.metadata) == (3, {})
    assert table.commit(spark.range(1), head).version == 4


def test_a_clone_accepts_commits(spark, table, tmp_path):
    clone = DeltaTable(spark, str(tmp_path / "clone"))
    spark.sql(f"CREATE TABLE {clone.name} SHALLOW CLONE {table.name}")
    clone.commit(spark.range(7, 8), clone.get_head())
    assert (read_ids(clone), read_ids(table)) == ([7], [2])


def test_changes_since_a_version_that_left_the_log_are_unknown(spark, tmp_path):
    table = DeltaTable(spark, str(tmp_path / "table"))
    table.write(spark.range(1))
    start = table.get_version()
    table.write(spark.range(1, 2), append=True)
    delta_helpers.expire_log(spark, tmp_path / "table")
    table.write(spark.range(2, 3), append=True)
    with use_temp_directory(str(tmp_path)):
        assert change_feed.stream_changed_keys(spark, start, lambda rows: rows.id) is None


def test_a_version_that_was_written_long_ago_is_readable_within_a_command(spark, tmp_path):
    table = DeltaTable(spark, delta_helpers.write_table(tmp_path, pd.DataFrame({"id": [0]})))
    os.utime(tmp_path / "_delta_log" / f"{0:020d}.json", (time.time() - 8 * 86_400,) * 2)
    delta_helpers.write_table(tmp_path, pd.DataFrame({"id": [1]}))
    with use_session(spark):
        assert table.read(0).first().id == 0
    with pytest.raises(recjobs.InputError, match="deletedFileRetentionDuration"):
        table.read(0)


def test_two_commits_in_one_second_are_streamed(spark, tmp_path):
    """Delta reports distinct times for them, which differ from that of the first when it was the latest."""
    table, second = DeltaTable(spark, str(tmp_path / "table")), int(time.time())
    for version in range(3):
        delta_helpers.write_table(table.location, pd.DataFrame({"id": [version]}), "append")
        os.utime(f"{table.location}/_delta_log/{version:020d}.json", (second, second))
        if version == 1:
            start = table.get_version()
    assert is_same_table(start, table.get_version())
    with use_temp_directory(str(tmp_path)):
        assert [row.id for row in change_feed.stream_changed_keys(spark, start, lambda rows: rows.id).collect()] == [2]


def test_a_new_table_ignores_defaults_that_raise_its_protocol(spark, tmp_path):
    defaults = {"enableDeletionVectors": "true", "checkpointPolicy": "v2", "enableRowTracking": "true"}
    defaults["columnMapping.mode"] = "name"
    with override_delta_conf(spark, {f"properties.defaults.{key}": value for key, value in defaults.items()}):
        DeltaTable(spark, str(tmp_path)).write(spark.range(1))
    assert deltalake.DeltaTable(tmp_path).protocol().min_reader_version == 1
