"""A Spark Connect server with its own GPU executors, and an S3 server. No two processes share a local path.

Only the server is given the S3 endpoint. It redacts the S3 keys, so Python has those in its environment.
"""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pytest
import s3fs

from recjobs.runtime import session
from tests import delta_helpers, synthetic_data
from tests.cluster import launch

BIN_DIRECTORY = Path(sys.executable).parent
HADOOP_VERSION = next(launch.SPARK_HOME.glob("jars/hadoop-client-api-*")).stem.rsplit("-", 1)[1]
EVENT_TABLE, OUTPUT_SCHEMA = "spark_catalog.default.events", "spark_catalog.recs"
SCHEMA_PATH = "lake/warehouse/recs.db"
UNRELATED_FILE = f"{SCHEMA_PATH}/_recjobs/notes.txt"
AWS_ENV = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_EC2_METADATA_DISABLED": "true"}
EVENTS = synthetic_data.to_events(synthetic_data.generate_log())


@pytest.fixture(scope="module")
def s3_endpoint(tmp_path_factory):
    port, log_path = launch.find_free_port(), tmp_path_factory.mktemp("s3") / "log"
    with launch.run_server([BIN_DIRECTORY / "moto_server", "-H", "127.0.0.1", "-p", str(port)], port, log_path):
        yield f"http://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def s3(s3_endpoint):
    """A client of the local S3 server, which has the bucket `lake`."""
    options = {"endpoint_url": s3_endpoint, "region_name": "us-east-1"}
    filesystem = s3fs.S3FileSystem(key="test", secret="test", client_kwargs=options, use_listings_cache=False)
    filesystem.call_s3("create_bucket", Bucket="lake")
    return filesystem


@pytest.fixture(scope="module")
def run_client(s3_endpoint, s3, tmp_path_factory):
    """A function that runs `recjobs` against the Spark Connect server, and checks that it wrote no local file."""
    server_directory, client_directory = tmp_path_factory.mktemp("server"), tmp_path_factory.mktemp("client")
    port = launch.find_free_port()
    s3a_conf = {
        "endpoint": s3_endpoint,
        "endpoint.region": "us-east-1",
        "path.style.access": "true",
        "aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
        "access.key": "test",
        "secret.key": "test",
    }
    conf = {f"spark.hadoop.fs.s3a.{key}": value for key, value in s3a_conf.items()} | {
        "spark.jars.packages": f"{session.get_delta_coordinate()},org.apache.hadoop:hadoop-aws:{HADOOP_VERSION}",
        "spark.sql.warehouse.dir": "s3a://lake/warehouse",
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": port,
    }
    server_command, server_env = launch.build_submit_command(server_directory, "standalone-gpu.conf", conf)
    server_command += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer", "spark-internal"]
    server_env |= AWS_ENV | {"PYSPARK_PYTHON": sys.executable}

    def run_command(*arguments, expected_status=0):
        command = [BIN_DIRECTORY / "recjobs", *arguments]
        env = os.environ | AWS_ENV | {"SPARK_REMOTE": f"sc://127.0.0.1:{port}"}
        process = subprocess.run(command, env=env, cwd=client_directory, capture_output=True, text=True)
        assert process.returncode == expected_status, process.stderr[-5000:]
        assert not list(client_directory.iterdir())
        return process

    with launch.run_server(server_command, port, server_directory / "log", env=server_env, cwd=server_directory):
        yield run_command


@pytest.fixture(scope="module")
def published(run_client, s3, tmp_path_factory):
    """The state after ingesting a CSV file and running the job with two training workers."""
    s3.pipe_file("lake/raw/log.csv", EVENTS.to_csv(index=False).encode())
    s3.pipe_file(UNRELATED_FILE, b"not written by recjobs")
    run_client("ingest", "s3a://lake/raw", "--into", EVENT_TABLE, "--debug")
    overrides = ['models=["mind", "item_knn"]', "training.max_steps=60", "training.workers=2", "top_n=5"]
    flags = ["--events", EVENT_TABLE, "--output", OUTPUT_SCHEMA, *(f"--set={override}" for override in overrides)]
    process = run_client("run", *flags, "--debug")
    local_copy = tmp_path_factory.mktemp("download") / "recommendations"
    s3.get(f"{SCHEMA_PATH}/recommendations", str(local_copy), recursive=True)
    rows, work_files = delta_helpers.read_table(local_copy), s3.find(f"{SCHEMA_PATH}/_recjobs")
    return SimpleNamespace(stderr=process.stderr, rows=rows, work_files=work_files)


def test_worker_logs_reach_the_client(published):
    assert "Training mind on" in published.stderr


def test_the_workers_of_a_barrier_stage_are_assigned_different_gpus(published):
    (message,) = re.findall(r"Training mind on .*", published.stderr)
    assert sorted(re.findall(r"Spark assigned (cuda:\d)", message)) == ["cuda:0", "cuda:1"]


def test_every_user_gets_a_full_list(published):
    assert len(delta_helpers.to_lists(published.rows)) * 5 == len(published.rows) == 400 * 5


def test_recommended_items_are_in_the_users_group(published):
    rows, groups = published.rows, EVENTS.groupby("user_id").item_id.first() // 25
    assert (rows.item_id // 25 == rows.user_id.map(groups)).mean() > 0.9


def test_cleanup_keeps_unrelated_files(published):
    assert UNRELATED_FILE in published.work_files


def test_cleanup_keeps_the_models_and_deletes_the_training_files(published):
    assert any(path.endswith(".safetensors") for path in published.work_files)
    assert not any("/shards/" in path or "/training/" in path for path in published.work_files)


@pytest.mark.usefixtures("published")
def test_a_refresh_rescores_the_user_of_a_newly_ingested_file(run_client, s3):
    s3.pipe_file("lake/raw/later.csv", EVENTS.head(3).assign(user_id=400).to_csv(index=False).encode())
    run_client("ingest", "s3a://lake/raw", "--into", EVENT_TABLE)
    assert "Refreshed 1 user" in run_client("refresh", "--output", OUTPUT_SCHEMA, "--debug").stdout


def test_a_work_dir_that_executors_cannot_read_is_rejected(run_client, s3, tmp_path):
    delta_helpers.write_table(tmp_path, pa.table({"user_id": [1, 2], "item_id": [1, 2]}))
    s3.put(f"{tmp_path}/", "lake/tiny", recursive=True)
    flags = ["--events", "s3a://lake/tiny", "--output", "s3a://lake/output", "--set=work_dir=memory://work"]
    assert "The executors cannot read memory://work" in run_client("run", *flags, expected_status=2).stderr
