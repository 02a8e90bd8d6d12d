"""Real storage servers on loopback. Each fixture yields a root URL and the Hadoop properties that give access to it."""

import base64
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import pytest
import s3fs
from azure.storage.blob import ContainerClient

from recjobs.runtime import filesystem
from recjobs.runtime.connectors.configuration import HadoopConfiguration
from tests.cluster import launch

# With a custom endpoint and a host outside Azure, ABFS puts "null" in its request paths as the account name.
AZURE_ACCOUNT, AZURE_KEY = "null", base64.b64encode(b"the key of the test account").decode()


class Store(NamedTuple):
    root: str
    properties: dict[str, str]


@pytest.fixture(scope="session")
def tools_directory():
    env = os.environ | {"SPARK_HOME": str(launch.SPARK_HOME), "PYSPARK_PYTHON": sys.executable}
    command = [launch.ROOT / "scripts/install-storage-tools.sh"]
    return Path(subprocess.check_output(command, cwd=launch.ROOT, env=env, text=True).strip())


@pytest.fixture(scope="session")
def hadoop_conf_directory(tools_directory, tmp_path_factory):
    """The directory with the core-site.xml of a running HDFS."""
    directory = tmp_path_factory.mktemp("hdfs")
    class_path = f"{launch.SPARK_HOME}/jars/*:{tools_directory}/hadoop-client-minicluster/*"
    source = Path(__file__).with_name("MiniCluster.java")
    command = ["java", *launch.FAST_STARTUP_JVM_OPTIONS.split(), "-cp", class_path, source, directory]
    with (
        (directory / "log").open("w") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, cwd=directory) as server,
    ):
        assert b"ready\n" in server.stdout, (directory / "log").read_text()[-3000:]
        yield directory


@pytest.fixture(scope="session")
def hdfs(hadoop_conf_directory):
    """HDFS is the default file system, so the root is a bare path."""
    site = ElementTree.parse(hadoop_conf_directory / "core-site.xml").getroot()
    return Store("/recjobs-test", {entry.findtext("name"): entry.findtext("value") for entry in site})


@pytest.fixture(scope="session")
def azure(tools_directory, tmp_path_factory):
    """Azurite has only the Blob endpoint, which ABFS uses if the host's name has `.blob.`."""
    port, directory, host = launch.find_free_port(), tmp_path_factory.mktemp("azure"), f"{AZURE_ACCOUNT}.blob.invalid"
    command = [tools_directory / "node_modules/.bin/azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port)]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--loose", "--silent"]
    env = os.environ | {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"}
    with launch.run_server(command, port, directory / "log", env=env, cwd=directory):
        credential = {"account_name": AZURE_ACCOUNT, "account_key": AZURE_KEY}
        ContainerClient(f"http://127.0.0.1:{port}/{AZURE_ACCOUNT}", "lake", credential).create_container()
        properties = {
            f"fs.azure.account.key.{host}": AZURE_KEY,
            "fs.azure.account.hns.enabled": "false",
            "fs.azure.abfs.endpoint": f"127.0.0.1:{port}",
            "fs.azure.always.use.https": "false",
            "fs.azure.metrics.collection.enabled": "false",
            "fs.azure.networking.library": "JDK_HTTP_URL_CONNECTION",  # the default client requires HTTPS
        }
        yield Store(f"abfs://lake@{host}", properties)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    port, log_path = launch.find_free_port(), tmp_path_factory.mktemp("s3") / "log"
    command = [Path(sys.executable).with_name("moto_server"), "-H", "127.0.0.1", "-p", str(port)]
    with launch.run_server(command, port, log_path):
        endpoint, region = f"http://127.0.0.1:{port}", "us-east-1"
        client = s3fs.S3FileSystem(key="a", secret="b", endpoint_url=endpoint, client_kwargs={"region_name": region})
        client.call_s3("create_bucket", Bucket="lake")
        properties = {"access.key": "a", "secret.key": "b", "endpoint": endpoint, "endpoint.region": region}
        yield Store("s3a://lake", {f"fs.s3a.{name}": value for name, value in properties.items()})


@pytest.fixture(scope="session")
def gcs(tmp_path_factory):
    port, directory = launch.find_free_port(), tmp_path_factory.mktemp("gcs")
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host=127.0.0.1", f"--port={port}"]
    with launch.run_server([*command, "--in-memory", "--default-bucket=lake"], port, directory / "log", cwd=directory):
        properties = {"fs.gs.auth.type": "UNAUTHENTICATED", "fs.gs.storage.root.url": f"http://127.0.0.1:{port}/"}
        yield Store("gs://lake", properties)


@pytest.fixture(autouse=True)
def restore_configuration():
    yield
    filesystem.set_configuration(HadoopConfiguration())
