"""Ingest, the nightly job and a refresh on HDFS and on Azure, with a configuration that only Spark is given."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

import recjobs
from recjobs.options import SparkOptions
from recjobs.runtime import filesystem, session
from recjobs.runtime.hadoop import configure_filesystems
from tests import delta_helpers, synthetic_data
from tests.cluster import launch
from tests.conftest import INTERPRETED_CONF
from tests.storage.conftest import AZURE_KEY

USER_COUNT = 200
EVENTS = synthetic_data.to_events(synthetic_data.generate_log(USER_COUNT, group_count=4))
CONNECT_PORT = launch.find_free_port()


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("driver")


@pytest.fixture(scope="module")
def spark(tools_directory, hadoop_conf_directory, azure, working_directory):
    """HDFS is the default file system, through core-site.xml. The session also serves Spark Connect."""
    conf = session.SMALL_TABLE_CONF | INTERPRETED_CONF
    conf |= {f"spark.hadoop.{key}": value for key, value in azure.properties.items()} | {
        "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": str(CONNECT_PORT),
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("HADOOP_CONF_DIR", str(hadoop_conf_directory))
        monkeypatch.setenv("SPARK_DIST_CLASSPATH", f"{tools_directory}/hadoop-azure/*")
        monkeypatch.chdir(working_directory)
        spark_session = session.start_embedded_session(SparkOptions(memory="2g"), conf)
        yield spark_session
        spark_session.stop()


@pytest.fixture(autouse=True)
def use_session(spark):
    configure_filesystems(spark)


@pytest.fixture(scope="module", params=["hdfs", "azure"])
def job(request, spark):
    """The state after a run, and after a refresh for one new user, whose rows extend the ingested file."""
    root = request.getfixturevalue(request.param).root
    events, output, csv_path = f"{root}/events", f"{root}/recs", f"{root}/raw/log 1.csv"

    def ingest_rows(rows):
        filesystem.write_bytes(csv_path, rows.to_csv(index=False).encode())
        return recjobs.ingest(spark, f"{root}/raw", events).rows

    def read_lists():
        return delta_helpers.to_lists(spark.read.format("delta").load(f"{output}/recommendations").toPandas())

    configure_filesystems(spark)
    row_counts = [ingest_rows(EVENTS)]
    recjobs.run(spark, events=events, output=output, models=["item_knn"], top_n=5)
    lists = read_lists()
    row_counts.append(ingest_rows(pd.concat([EVENTS, EVENTS.head(6).assign(user_id=USER_COUNT)])))
    recjobs.refresh(spark, output)
    locations = {"root": root, "events": events, "output": output, "csv_path": csv_path}
    return SimpleNamespace(**locations, row_counts=row_counts, lists=lists, refreshed_lists=read_lists())


def test_ingest_loads_each_row_once(job):
    assert job.row_counts == [len(EVENTS), 6]


def test_ingest_records_the_qualified_url_of_the_file(spark, job):
    paths = spark.read.format("delta").load(job.events).select("_source.path").distinct().collect()
    assert paths == [(job.csv_path if "://" in job.root else f"hdfs://lake{job.csv_path}",)]


def test_every_user_gets_a_full_list_from_their_item_group(job):
    groups = EVENTS.groupby("user_id").item_id.first() // 25
    assert {user: [item // 25 for item in items] for user, items in job.lists.items()} == {
        user: [group] * 5 for user, group in groups.items()
    }


def test_a_refresh_adds_the_list_of_the_new_user(job):
    assert job.refreshed_lists.keys() - job.lists.keys() == {USER_COUNT}
    assert job.refreshed_lists.items() >= job.lists.items()


def test_cleanup_keeps_the_models_and_deletes_the_training_files(job):
    paths = filesystem.find_files(f"{job.output}/_recjobs", ("",))
    assert any(path.endswith(".safetensors") for path in paths)
    assert not any("/shards/" in path or "/training/" in path for path in paths)


def test_nothing_is_written_to_the_local_disk(job, working_directory):
    assert not list(working_directory.iterdir())
    assert not os.path.exists(job.root)


def test_no_manifest_report_or_delta_log_contains_the_key(job):
    paths = filesystem.find_files(job.output, (".json", ".html"))
    assert paths
    assert not [path for path in paths if AZURE_KEY.encode() in filesystem.read_bytes(f"{job.output}/{path}")]


def test_a_connect_client_finds_the_run_with_no_configuration_of_its_own(job, tmp_path):
    command = [Path(sys.executable).with_name("recjobs"), "status", "--output", job.output, "--json", "--debug"]
    env = {"SPARK_REMOTE": f"sc://127.0.0.1:{CONNECT_PORT}"}
    status = json.loads(subprocess.check_output(command, cwd=tmp_path, env=env))
    assert status["run_id"] in filesystem.list_names(f"{job.output}/_recjobs")


@pytest.mark.parametrize("path", ["/a/../b", "relative", "./dotted", "hdfs:/one-slash", "hdfs:///no-authority"])
def test_a_path_is_qualified_as_hadoop_qualifies_it(spark, path):
    hadoop_path = spark._jvm.org.apache.hadoop.fs.Path(path)
    qualified = hadoop_path.getFileSystem(spark._jsc.hadoopConfiguration()).makeQualified(hadoop_path)
    assert filesystem.to_absolute(path) == qualified.toString()


def test_a_session_property_overrides_that_of_the_application(spark):
    other_session = spark.newSession()
    other_session.conf.set("fs.defaultFS", "s3a://lake")
    configure_filesystems(other_session)
    assert filesystem.to_absolute("/a") == "s3a://lake/a"
