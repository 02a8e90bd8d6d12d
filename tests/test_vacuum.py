"""Vacuuming and purging, on real Delta tables."""

import os
from pathlib import Path

import pandas as pd
import pytest

from recjobs.storage import vacuum
from recjobs.storage.delta_table import DELETION_VECTORS, DeltaTable
from tests import delta_helpers

VERSION_COUNT, PINNED_VERSION = 14, 1


@pytest.fixture
def table(spark, tmp_path):
    """Each version overwrites the one row with its own number."""
    for version in range(VERSION_COUNT):
        delta_helpers.write_table(tmp_path / "a table", pd.DataFrame({"id": [version]}))
    return DeltaTable(spark, str(tmp_path / "a table"))


def read_stored_ids(table):
    """Return the ids in all data files, whether or not a version has them."""
    return sorted(
        value for path in Path(table.location).glob("**/part-*.parquet") for value in pd.read_parquet(path).id
    )


def add_uncommitted_file(table, row_id, modified_at):
    pd.DataFrame({"id": [row_id]}).to_parquet(path := Path(table.location, f"part-{row_id}.parquet"))
    os.utime(path, (modified_at, modified_at))


def test_only_the_recent_and_pinned_versions_and_files_that_may_still_be_committed_are_kept(table):
    add_uncommitted_file(table, row_id=-1, modified_at=0)
    add_uncommitted_file(table, row_id=-2, modified_at=2**32)
    vacuum.vacuum_tables({table: [PINNED_VERSION]})
    assert read_stored_ids(table) == [-2, PINNED_VERSION, *range(VERSION_COUNT)[-vacuum.RETAINED_VERSION_COUNT :]]


def test_a_version_that_was_replaced_long_ago_is_deleted(table, monkeypatch):
    monkeypatch.setattr(vacuum, "MAX_RETENTION", 0 * vacuum.MAX_RETENTION)
    vacuum.vacuum_tables({table: []})
    assert read_stored_ids(table) == [VERSION_COUNT - 1]


def test_a_retention_of_the_user_applies(table):
    table.set_properties({"delta.deletedFileRetentionDuration": "interval 30 days"})
    vacuum.vacuum_tables({table: []})
    assert read_stored_ids(table) == list(range(VERSION_COUNT))


def test_a_purge_keeps_only_the_current_version(table):
    add_uncommitted_file(table, row_id=-1, modified_at=2**32)
    vacuum.purge_tables({table: []})
    assert read_stored_ids(table) == [VERSION_COUNT - 1]


def test_a_purge_rewrites_files_with_deletion_vectors(spark):
    table = DeltaTable(spark, "with_deletion_vectors")
    table.write(spark.range(3).coalesce(1), properties={DELETION_VECTORS: "true"})
    table.erase(spark.range(1), "id")
    vacuum.purge_tables({table: []})
    paths = Path(table.get_directory().removeprefix("file:")).glob("part-*.parquet")
    assert [pd.read_parquet(path).id.tolist() for path in paths] == [[1, 2]]
