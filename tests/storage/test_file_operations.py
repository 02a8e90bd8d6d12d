"""Every file system gives the same results through `recjobs.runtime.filesystem`, configured by Hadoop properties."""

import getpass
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from azure.storage.blob import generate_container_sas

from recjobs.errors import InputError
from recjobs.runtime import filesystem
from recjobs.runtime.connectors import webhdfs
from recjobs.runtime.connectors.configuration import HadoopConfiguration
from recjobs.sources.ingest.source_files import list_files
from tests.cluster import launch
from tests.storage.conftest import AZURE_ACCOUNT, AZURE_KEY


def use_store(store, overrides=None, user=None):
    """Return the URL of a new directory in `store`."""
    filesystem.set_configuration(HadoopConfiguration(store.properties | (overrides or {}), user or getpass.getuser()))
    return filesystem.to_absolute(f"{store.root}/{uuid.uuid4().hex}")


def write_files(directory, *names):
    for name in names:
        filesystem.write_bytes(f"{directory}/{name}", name.encode())


def create_directory(url):
    """Create what Hadoop's `mkdirs` does, which in an object store is a marker."""
    fs, path = filesystem.get_filesystem(url)
    if url.startswith("abfs:"):
        with fs.open(path, "wb", metadata={"hdi_isfolder": "true"}):
            pass
    elif url.startswith("s3a:"):
        fs.call_s3("put_object", Bucket="lake", Key=f"{path.removeprefix('lake/')}/")
    elif url.startswith("gs:"):
        fs.pipe_file(f"{path}/", b"")
    else:
        fs.makedirs(path, exist_ok=True)


@pytest.fixture(params=["hdfs", "azure", "s3", "gcs"])
def directory(request):
    return use_store(request.getfixturevalue(request.param))


@pytest.fixture
def tree(directory):
    """`directory` with markers, except for `b`, and beside a file whose name extends its own."""
    for suffix in ("", "/a", "/empty", "/b/c"):
        create_directory(directory + suffix)
    write_files(directory, "a/1.csv", "a.csv", "b/c/2.csv")
    filesystem.write_bytes(f"{directory}-sibling", b"")
    return directory


def test_a_write_replaces_the_file(directory):
    filesystem.write_bytes(f"{directory}/gate.json", b"the first version")
    filesystem.write_bytes(f"{directory}/gate.json", b"second")
    assert filesystem.read_bytes(f"{directory}/gate.json") == b"second"
    assert filesystem.list_names(directory) == ["gate.json"]


def test_an_empty_file_is_read(directory):
    filesystem.write_bytes(f"{directory}/stop", b"")
    assert filesystem.read_bytes(f"{directory}/stop") == b""


def test_reading_a_missing_file_raises_file_not_found(directory):
    with pytest.raises(FileNotFoundError):
        filesystem.read_bytes(f"{directory}/missing")


def test_a_missing_directory_is_empty(directory):
    assert not filesystem.exists(directory)
    assert filesystem.list_names(directory) == filesystem.find_files(directory, ("",)) == []


def test_list_names_has_each_child_once(tree):
    assert filesystem.list_names(tree) == ["a", "a.csv", "b", "empty"]


def test_a_directory_with_only_a_marker_has_no_children(tree):
    assert filesystem.list_names(f"{tree}/empty") == []


def test_find_files_omits_markers(tree):
    assert sorted(filesystem.find_files(tree, ("",))) == ["a.csv", "a/1.csv", "b/c/2.csv"]


def test_copy_directory_copies_only_files(tree):
    filesystem.copy_directory(tree, f"{tree}-copy")
    assert sorted(filesystem.find_files(f"{tree}-copy", ("",))) == ["a.csv", "a/1.csv", "b/c/2.csv"]
    assert filesystem.read_bytes(f"{tree}-copy/b/c/2.csv") == b"b/c/2.csv"


def test_remove_path_removes_the_markers_and_no_sibling(tree):
    filesystem.remove_path(tree)
    assert not filesystem.exists(tree)
    assert filesystem.exists(f"{tree}-sibling")


def test_remove_path_removes_one_file(tree):
    filesystem.remove_path(f"{tree}/a.csv")
    assert filesystem.list_names(tree) == ["a", "b", "empty"]


def test_modification_times_omit_missing_files(tree):
    times_us = filesystem.get_modification_times(tree, ["a/1.csv", "missing.csv"])
    assert times_us == {"a/1.csv": pytest.approx(1e6 * time.time(), abs=60e6)}


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [("", ["a.csv", "a/1.csv", "b/c/2.csv"]), ("/*/*.csv", ["a/1.csv"]), ("/a.csv", ["a.csv"])],
    ids=["directory", "glob", "file"],
)
def test_ingest_lists_the_urls_of_files(tree, suffix, expected):
    assert [file.url for file in list_files([tree + suffix])] == [f"{tree}/{name}" for name in expected]


def test_ingest_reads_a_file_whose_name_has_url_delimiters(directory):
    write_files(directory, name := "day=1/a b#1%20+.csv")
    (file,) = list_files([directory])
    with file.open_content() as stream:
        assert (file.url, stream.read()) == (f"{directory}/{name}", name.encode())


def test_a_file_that_is_replaced_on_hdfs_is_always_complete(hdfs):
    path, versions = f"{use_store(hdfs)}/lease", [bytes([index]) * (100 + index) for index in range(20)]
    filesystem.write_bytes(path, versions[0])
    with ThreadPoolExecutor(1) as pool:
        writes, contents = pool.submit(lambda: [filesystem.write_bytes(path, version) for version in versions]), set()
        while not writes.done():
            contents.add(filesystem.read_bytes(path))
    writes.result()
    assert len(contents) > 1
    assert contents <= set(versions)


def test_hdfs_checks_the_permissions_of_sparks_user(hdfs):
    with pytest.raises(PermissionError, match="user=guest"):
        filesystem.write_bytes(f"{use_store(hdfs, user='guest')}/file", b"")


def test_hdfs_without_an_active_namenode_is_an_input_error(hdfs, monkeypatch):
    monkeypatch.setattr(webhdfs, "RETRY_DELAYS_SECONDS", [0])
    directory = use_store(hdfs, {"dfs.namenode.http-address.lake.nn1": f"127.0.0.1:{launch.find_free_port()}"})
    with pytest.raises(InputError, match=r"dfs\.namenode\.http-address"):
        filesystem.exists(directory)


def test_azure_accepts_a_sas_token(azure):
    expiry = datetime.now(UTC) + timedelta(hours=1)
    token = generate_container_sas(AZURE_ACCOUNT, "lake", AZURE_KEY, permission="rwl", expiry=expiry)
    directory = use_store(azure, {"fs.azure.account.auth.type": "SAS", "fs.azure.sas.fixed.token": token})
    write_files(directory, "a")
    assert filesystem.read_bytes(f"{directory}/a") == b"a"


def test_an_azure_key_of_spark_overrides_the_environment(azure, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", "not a connection string")
    directory = use_store(azure)
    type(filesystem.get_filesystem(directory)[0]).clear_instance_cache()
    write_files(directory, "a")
    assert list_files([f"{directory}/a"])[0].content.length == 1
