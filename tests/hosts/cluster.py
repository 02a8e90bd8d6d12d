"""A standalone Spark cluster with two workers, and an S3 server. Every server and every driver has its own host."""

import json
import select
import socket
import sysconfig
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import s3fs

from tests.cluster.launch import FAST_STARTUP_JVM_OPTIONS
from tests.hosts.faults import LISTENER_ADDRESS
from tests.hosts.image import build_image
from tests.hosts.network import Host, enter_private_network

EXECUTOR_CORE_COUNT = 2
ACCESS_KEY, SECRET_KEY = "test-access-key", "test-secret-key"
JOB_TIMEOUT_SECONDS = 600
_S3_PORT, _MASTER_PORT = 8333, 7077
_DRIVER_PATH = Path(sysconfig.get_path("purelib", vars={"base": "/opt/recjobs"}), "tests/hosts/driver.py")


@contextmanager
def run_cluster(directory):
    """The hosts' logs go in `directory`."""
    image = build_image(directory)
    with enter_private_network(), socket.create_server(LISTENER_ADDRESS) as listener, ExitStack() as exit_stack:
        hosts = []

        def add_host(name):
            hosts.append(Host(name, len(hosts) + 2, image, directory))
            exit_stack.callback(hosts[-1].kill)
            return hosts[-1]

        yield Cluster(add_host, listener)


class Cluster:
    def __init__(self, add_host, fault_listener):
        self._add_host, self._fault_listener = add_host, fault_listener
        storage, master = add_host("storage"), add_host("master")
        self._s3_url = f"http://{storage.address}:{_S3_PORT}"
        self._master_url = f"spark://{master.address}:{_MASTER_PORT}"
        self._workers = {name: add_host(name) for name in ("worker-a", "worker-b")}
        storage.start(
            *("env", f"AWS_ACCESS_KEY_ID={ACCESS_KEY}", f"AWS_SECRET_ACCESS_KEY={SECRET_KEY}", "weed", "server"),
            *("-s3", f"-ip={storage.address}", "-dir=/tmp", "-master.telemetry=false"),
            *("-master.volumeSizeLimitMB=64", "-volume.max=32"),
        )
        master.start("spark-class", "org.apache.spark.deploy.master.Master", "--host", master.address)
        master.wait_for_port(_MASTER_PORT)
        self.start_workers()
        storage.wait_for_port(_S3_PORT)
        self.s3 = s3fs.S3FileSystem(
            key=ACCESS_KEY, secret=SECRET_KEY, endpoint_url=self._s3_url, use_listings_cache=False
        )
        self.s3.call_s3("create_bucket", Bucket="lake")

    def start_workers(self):
        """Start the workers that are down, each with an empty disk."""
        for host in self._workers.values():
            if not host.process:
                options = ["--cores", EXECUTOR_CORE_COUNT, "--memory", "2g", "--work-dir", "/tmp/work"]
                host.start("spark-class", "org.apache.spark.deploy.worker.Worker", *options, self._master_url)

    def submit(self, name, job, *arguments):
        """Start `job`, a path in /opt/recjobs, with the standalone profile scaled down. Return the driver's host."""
        s3a_conf = {"endpoint": self._s3_url, "endpoint.region": "us-east-1", "path.style.access": "true"}
        s3a_conf |= {"access.key": ACCESS_KEY, "secret.key": SECRET_KEY}
        conf = {f"spark.hadoop.fs.s3a.{key}": value for key, value in s3a_conf.items()} | {
            "spark.jars.packages": "",  # the image has the jars
            "spark.executor.cores": EXECUTOR_CORE_COUNT,
            "spark.executor.memory": "1500m",
            "spark.driver.memory": "2g",
            "spark.driver.extraJavaOptions": FAST_STARTUP_JVM_OPTIONS,
            "spark.executor.extraJavaOptions": FAST_STARTUP_JVM_OPTIONS,
            "spark.python.daemon.module": "tests.hosts.daemon",
            "spark.scheduler.barrier.maxConcurrentTasksCheck.interval": "1s",  # 40 s in all
            "spark.sql.shuffle.partitions": 2,
            "spark.databricks.delta.snapshotPartitions": 1,
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.log.level": "WARN",
        }
        (driver := self._add_host(name)).start(
            *("spark-submit", "--properties-file", "/opt/recjobs/spark-conf/standalone.conf"),
            *("--master", self._master_url, *(f"--conf={key}={value}" for key, value in conf.items())),
            *(_DRIVER_PATH, Path("/opt/recjobs", job), *arguments),
        )
        return driver

    def wait_for_driver(self, driver, message=None, faults=None):
        """Wait until `driver` logs `message`, or else exits successfully. Return the faults' reports, by name.

        The first host to reach each fault point in `faults` is killed. It is started again once the driver has logged
        the text that `faults` maps that point to, and never for None.
        """
        reports, restart_message, deadline = {}, None, time.monotonic() + JOB_TIMEOUT_SECONDS
        while not (message in driver.read_log() if message else driver.process.poll() == 0):
            assert driver.process.poll() in ((None,) if message else (None, 0)), driver.read_log()[-8000:]
            assert time.monotonic() < deadline, f"Timeout. The log ends with:\n{driver.read_log()[-8000:]}"
            if report := self._serve_fault_point(set(faults or ()) - set(reports)):
                reports[report["name"]], restart_message = report, faults[report["name"]]
            if restart_message is not None and restart_message in driver.read_log():
                self.start_workers()
        return reports

    def _serve_fault_point(self, names):
        """If a task is at a fault point in `names`, kill its host and return its report. At any other, release it."""
        if not select.select([self._fault_listener], [], [], 0.5)[0]:
            return None
        with self._fault_listener.accept()[0] as connection, connection.makefile() as stream:
            connection.settimeout(5)
            with suppress(TimeoutError, ConnectionError, json.JSONDecodeError):  # the task has been killed
                if (report := json.loads(stream.readline()))["name"] in names:
                    self._workers[report["host"]].kill()
                    return report
        return None
