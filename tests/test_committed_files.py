"""A retried task can leave a second copy of a file, which must not shift item indices or repeat users."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from recjobs.data import committed_files
from recjobs.data.dataset import Fold
from recjobs.errors import RecjobsError
from recjobs.storage.parquet_files import read_parquet, write_parquet
from tests import synthetic_data


@pytest.fixture
def dataset(tmp_path):
    return synthetic_data.write_dataset(tmp_path, synthetic_data.generate_log())


def duplicate_file(directory):
    path = next(Path(directory).rglob("*.parquet"))
    shutil.copy(path, path.with_name("part-retry.parquet"))


def test_an_uncommitted_catalog_file_is_ignored(dataset):
    expected, directory = dataset.read_catalog(Fold.TEST), f"{dataset.directory}/items"
    committed_files.save_file_list(directory, committed_files.list_files(directory))
    duplicate_file(directory)
    np.testing.assert_array_equal(dataset.read_catalog(Fold.TEST).ids, expected.ids)


def test_a_duplicate_catalog_file_is_an_error_without_a_file_list(dataset):
    duplicate_file(f"{dataset.directory}/items")
    with pytest.raises(RecjobsError, match="items has 400 rows, and 200 were expected"):
        dataset.read_catalog(Fold.TEST)


def test_a_duplicate_shard_file_is_an_error_without_a_file_list(dataset):
    duplicate_file(f"{dataset.directory}/shards/shard=0")
    with pytest.raises(RecjobsError, match="a file is duplicated or missing"):
        dataset.read_shard(0)


def test_spark_and_python_read_only_the_files_that_were_written(spark, tmp_path):
    directory = str(tmp_path / "a [glob] directory")
    write_parquet(spark.range(4).selectExpr("id", "id % 2 AS shard"), directory, "shard")
    duplicate_file(directory)
    assert (
        read_parquet(spark, directory).count()
        == len(committed_files.read_table(committed_files.list_urls(directory)))
        == 4
    )
