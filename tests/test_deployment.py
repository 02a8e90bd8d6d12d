"""The Databricks bundle, the Spark profiles, the Dockerfile and the wheel."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pyspark
import pytest
import yaml
from databricks.bundles.jobs import Job

from recjobs import cli
from recjobs.runtime import scheduling, session

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
BATCH_JOB, REFRESH_JOB = yaml.safe_load((ROOT / "databricks.yml").read_text())["resources"]["jobs"].values()
PROFILES = {path.stem: path for path in sorted(ROOT.glob("spark-conf/*.conf"))}
DOCKERFILE = (ROOT / "Dockerfile").read_text()
GPU_CLUSTER_CONF = {"spark.master": "yarn", "spark.executor.resource.gpu.amount": "1"}


def parse_task_arguments(task):
    return cli._build_parser().parse_args(task["python_wheel_task"]["parameters"])


def read_profile(name):
    return dict(line.split(None, 1) for line in PROFILES[name].read_text().splitlines() if line and line[0] != "#")


def test_the_refresh_job_follows_the_source_continuously():
    assert Job.from_dict(REFRESH_JOB).continuous
    assert parse_task_arguments(REFRESH_JOB["tasks"][0]).follow


def test_the_batch_job_prepares_on_cpus_and_trains_and_publishes_on_gpus():
    steps = [parse_task_arguments(task).steps for task in BATCH_JOB["tasks"]]
    clusters = [task.job_cluster_key for task in Job.from_dict(BATCH_JOB).tasks]
    assert (steps, clusters) == ([["prepare"], ["train"], ["publish"]], ["cpu", "gpu", "gpu"])


def test_the_batch_job_uses_the_wheels_entry_point():
    assert {task.python_wheel_task.entry_point for task in Job.from_dict(BATCH_JOB).tasks} == set(PROJECT["scripts"])


def test_every_cluster_of_the_batch_job_logs_to_one_mlflow_experiment():
    clusters = [cluster.new_cluster for cluster in Job.from_dict(BATCH_JOB).job_clusters]
    (experiment,) = {cluster.spark_env_vars["MLFLOW_EXPERIMENT_NAME"] for cluster in clusters}
    assert experiment.startswith("/Users/")


def test_bundle_validation_rejects_an_unknown_field():
    with pytest.raises(ValueError, match="num_worker"):
        Job.from_dict(json.loads(json.dumps(BATCH_JOB).replace("num_workers", "num_worker")))


@pytest.mark.parametrize("name", [name for name in PROFILES if "kubernetes" not in name])
def test_a_profile_names_the_installed_delta_coordinate(name):
    assert read_profile(name)["spark.jars.packages"] == session.get_delta_coordinate()


def test_the_image_has_the_installed_versions_of_spark_hadoop_and_delta():
    hadoop_version = next(Path(pyspark.__file__).parent.glob("jars/hadoop-client-api-*")).stem.rsplit("-", 1)[1]
    expected = [f"apache/spark:{pyspark.__version__}-", f"hadoop-aws:{hadoop_version}", session.get_delta_coordinate()]
    assert [text for text in expected if text not in DOCKERFILE] == []


@pytest.mark.parametrize("name", ["kubernetes", "kubernetes-gpu"])
def test_the_image_has_the_files_that_a_kubernetes_profile_names(name):
    directories = re.findall(r"^COPY (\S+) /opt/recjobs/\1$", DOCKERFILE, re.MULTILINE)
    copied = {str(path.relative_to(ROOT)) for directory in directories for path in (ROOT / directory).iterdir()}
    assert set() < set(re.findall(r"/opt/recjobs/(\S+)", PROFILES[name].read_text())) <= copied


@pytest.mark.parametrize("name", PROFILES)
def test_only_a_gpu_profile_requests_gpus_for_training_and_scoring(name):
    conf = {"spark.master": "k8s://host" if "kubernetes" in name else "spark://host"} | read_profile(name)
    assert scheduling.plan_gpu_requests(conf) == (((4, 1), (1, 0.25)) if "gpu" in name else (None, None))


@pytest.mark.parametrize(
    ("overrides", "training", "scoring"),
    [
        ({"spark.executor.resource.gpu.amount": "2", "spark.executor.cores": "16"}, (8, 1), (1, 1 / 8)),
        ({"spark.executor.resource.gpu.amount": "2", "spark.executor.cores": "3"}, (1, 1), (1, 0.5)),
        ({"spark.executor.resource.gpu.amount": "8", "spark.executor.cores": "4"}, (1, 1), (1, 1)),
        ({"spark.executor.cores": "4", "spark.task.cpus": "4"}, (4, 1), (4, 1)),
        ({"spark.task.resource.gpu.amount": "0"}, (1, 1), (1, 0.25)),
        ({"spark.task.resource.gpu.amount": "0.25"}, (1, 1), None),
        ({"spark.task.resource.gpu.amount": "1"}, None, None),
        ({"spark.task.resource.gpu.amount": "0.25", "spark.dynamicAllocation.enabled": "true"}, None, None),
        ({"spark.master": "local[*, 4]"}, None, None),
    ],
)
def test_gpu_requests_follow_the_executor_and_task_resources(overrides, training, scoring):
    assert scheduling.plan_gpu_requests(GPU_CLUSTER_CONF | overrides) == (training, scoring)


def test_dynamic_allocation_without_a_task_gpu_amount_logs_a_warning(capsys):
    assert scheduling.plan_gpu_requests(GPU_CLUSTER_CONF | {"spark.dynamicAllocation.enabled": "true"}) == (None, None)
    assert "Set spark.task.resource.gpu.amount to 1" in capsys.readouterr().err


@pytest.mark.parametrize(("visible_devices", "expected"), [(None, ["0", "1", "2"]), ("5,7", ["0", "1"]), ("", [])])
def test_the_discovery_script_indexes_the_visible_gpus(tmp_path, visible_devices, expected):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nseq 0 2\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    if visible_devices is not None:
        env["CUDA_VISIBLE_DEVICES"] = visible_devices
    stdout = subprocess.check_output(ROOT / "spark-conf/find-gpus.sh", env=env)
    assert json.loads(stdout) == {"name": "gpu", "addresses": expected}


def test_the_wheel_does_not_depend_on_spark():
    """Installing it must not replace a cluster's own Spark."""
    assert not [requirement for requirement in PROJECT["dependencies"] if "spark" in requirement]


def test_the_wheel_contains_the_package_and_the_deployment_files(tmp_path):
    for name in ("recjobs", "jobs", "notebooks", "spark-conf", "sql"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    expected |= {"recjobs/py.typed", f"recjobs-{PROJECT['version']}.dist-info/licenses/LICENSE"}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "."], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("share/recjobs/")[-1] for name in wheel.namelist()} > expected
