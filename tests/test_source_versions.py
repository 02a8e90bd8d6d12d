"""Parquet directories that Spark would read only in part are refused before it is called."""

import pytest

from recjobs.errors import InputError
from recjobs.sources import versions


def create_files(directory, paths):
    for path in paths:
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).touch()
    return str(directory)


@pytest.mark.parametrize(
    ("paths", "subdirectory"),
    [
        (["a.parquet", "late/a.parquet"], "late"),
        (["a.parquet", "day=1/a.parquet"], "day=1"),
        (["2026/01/a.parquet", "_temporary/0/a.parquet", ".staging/a.parquet"], "2026/01"),
    ],
)
def test_files_outside_the_partitions_are_refused(tmp_path, paths, subdirectory):
    with pytest.raises(InputError, match=f"has the subdirectory {subdirectory},"):
        versions.read_current(None, create_files(tmp_path, paths))


def test_a_partition_of_a_delta_table_is_refused(tmp_path):
    create_files(tmp_path, [f"_delta_log/{0:020d}.json", "day=1/a.parquet"])
    with pytest.raises(InputError, match="is a part of the Delta table"):
        versions.read_current(None, str(tmp_path / "day=1"))
