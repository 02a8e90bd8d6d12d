"""Builds the hosts' read-only software: Spark, its extra jars, SeaweedFS, and recjobs at /opt/recjobs."""

import compileall
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from recjobs.runtime.session import get_delta_coordinate
from tests.cluster.launch import FAST_STARTUP_JVM_OPTIONS, ROOT, SPARK_HOME
from tests.hosts.network import Image

HADOOP_VERSION = next(SPARK_HOME.glob("jars/hadoop-client-api-*")).stem.rsplit("-", 1)[1]


def build_image(directory):
    """The first call downloads into .tools/, so it must precede `enter_private_network`."""
    tools = Path(subprocess.check_output(ROOT / "scripts/install-host-tools.sh", cwd=ROOT, text=True).strip())
    python_path = Path(sys.executable).resolve()
    java_home = Path(os.environ.get("JAVA_HOME") or Path(shutil.which("java")).resolve().parents[1]).resolve()
    mounts = {str(path): path for path in (java_home, python_path.parents[1], Path(sysconfig.get_path("purelib")))}
    mounts |= {
        "/opt/recjobs": _install_recjobs(directory / "recjobs", python_path),
        "/opt/spark": SPARK_HOME,
        "/opt/jars": _fetch_jars(),
        "/opt/tools": tools,
    }
    env = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "HOME": "/nonexistent",
        "JAVA_HOME": str(java_home),
        "OMP_WAIT_POLICY": "passive",  # the hosts share this machine's cores
        "PATH": "/opt/spark/bin:/opt/tools:/usr/bin:/bin",
        "SPARK_DAEMON_JAVA_OPTS": f"{FAST_STARTUP_JVM_OPTIONS} -Dspark.worker.timeout=12",  # the default is 60 s
        "SPARK_DIST_CLASSPATH": "/opt/jars/*",
        "SPARK_HOME": "/opt/spark",
        "SPARK_SCALA_VERSION": "2.13",
    }
    return Image(tools / "bwrap", mounts, env)


def _install_recjobs(prefix, python_path):
    """Create a virtual environment with a copy of this source tree, which borrows the tests' installed libraries."""
    subprocess.run([python_path, "-m", "venv", "--without-pip", prefix], check=True)
    (site_packages,) = prefix.glob("lib/python*/site-packages")
    (site_packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    copies = {"recjobs": site_packages, "tests/hosts": site_packages, "jobs": prefix, "spark-conf": prefix}
    for name, destination in copies.items():
        shutil.copytree(ROOT / name, destination / name, ignore=shutil.ignore_patterns("__pycache__"))
    (site_packages / "tests/__init__.py").touch()
    compileall.compile_dir(site_packages, quiet=1)
    return prefix


def _fetch_jars():
    coordinates = f"{get_delta_coordinate()},org.apache.hadoop:hadoop-aws:{HADOOP_VERSION}"
    if not (directory := ROOT / ".tools/hosts-jars" / re.sub("[:,]", "-", coordinates)).exists():
        env = os.environ | {"SPARK_HOME": str(SPARK_HOME)}
        subprocess.run([ROOT / "scripts/fetch-jars.sh", coordinates, directory], env=env, check=True)
    return directory
