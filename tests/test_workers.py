"""Training in Spark tasks, and the runtime that supports it. tests/cluster covers separate executor processes."""

import io
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import redirect_stderr
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pyarrow as pa
import pytest
import torch
from pyspark.sql.types import StringType

from recjobs.data import petastorm_reader
from recjobs.data.dataset import Fold
from recjobs.errors import ConflictError, InputError, RecjobsError
from recjobs.evaluation.validation import train_with_validation
from recjobs.models import serialization
from recjobs.runtime import arrow_batches, concurrency, core_share, filesystem, preflight, scheduling, worker
from recjobs.train import launcher
from recjobs.train.spec import RetrieverContribution, TrainingResult
from tests import synthetic_data

TWO_WORKERS = {"training.workers": 2, "training.max_steps": 60}

FORMAT_1_RESULT = b"""{
  "curve": [], "steps": 0, "examples": 0, "stopped_by": null, "choice": null, "validation_ndcg": 0.25, "seconds": 1.5,
  "usable": true, "resumed_at": null, "workers": ["host cpu"],
  "members": {"als": {"gain": 0.125, "used": true, "milliseconds": 0.5}}
}"""


@pytest.fixture
def dataset(tmp_path):
    return synthetic_data.write_dataset(tmp_path, synthetic_data.generate_log())


@pytest.fixture
def job_group(spark):
    """A job group that is set on the test's thread."""
    spark.sparkContext.setLocalProperty("spark.jobGroup.id", "caller")
    yield "caller"
    spark.sparkContext.setLocalProperty("spark.jobGroup.id", None)


def run_python(script):
    """Run `script` in a new interpreter, which has neither pytest's warning filters nor a Spark session."""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process


@pytest.fixture(scope="module", params=[1, 3], ids=["one_shard", "three_shards"])
def distributed_training(request, spark, tmp_path_factory):
    """Two workers with unequal numbers of shards. With one shard, rank 1 has no examples."""
    directory, log = tmp_path_factory.mktemp("distributed"), synthetic_data.generate_log()
    dataset = synthetic_data.write_dataset(directory, log, request.param, users_per_item=100)
    specs = [synthetic_data.create_spec(dataset, name, **TWO_WORKERS) for name in ("cmn", "trending")]
    with redirect_stderr(io.StringIO()) as stderr:
        results = launcher.run_training(spark, specs, train_with_validation)
    return SimpleNamespace(dataset=dataset, results=results, stderr=stderr.getvalue())


def test_only_gradient_models_use_multiple_workers(distributed_training):
    worker_counts = {name: len(result.workers) for name, result in distributed_training.results.items()}
    assert worker_counts == {"cmn": 2, "trending": 1}


def test_worker_log_messages_reach_the_driver(distributed_training):
    assert "Training cmn on" in distributed_training.stderr


def test_model_trained_on_two_workers_outperforms_trending(distributed_training):
    dataset = distributed_training.dataset
    assert synthetic_data.measure_ndcg(dataset, "cmn") > 4 * synthetic_data.measure_ndcg(dataset, "trending")


def test_trained_user_mask_includes_the_users_of_every_worker(distributed_training):
    model = serialization.load_model("cmn", distributed_training.dataset, Fold.TEST)
    assert model.keys.interacted[:-1].all()  # the last entry represents unknown users


def test_worker_error_and_traceback_reach_the_driver(spark, dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "MAX_ATTEMPTS", 1)
    (tmp_path / "shards/shard=1/part.parquet").write_text("corrupt")
    spec = synthetic_data.create_spec(dataset, "mind", **TWO_WORKERS)
    with pytest.raises(RecjobsError, match=r"Training mind failed: ArrowInvalid.*shard=1") as exception_info:
        launcher.run_training(spark, [spec], train_with_validation)
    assert "dataset.py" in str(exception_info.value.__cause__)


def test_first_failure_stops_the_other_models(spark, dataset, tmp_path):
    unbounded = synthetic_data.create_spec(dataset, "rbm", **{"training.max_steps": None, "training.patience": 10**9})
    diverging = synthetic_data.create_spec(dataset, "mind", **{"mind.learning_rate": 1e6})
    with pytest.raises(InputError, match="diverged"):
        launcher.run_training(spark, [unbounded, diverging], train_with_validation)
    assert not list(tmp_path.glob("models/rbm*"))


def test_model_that_runs_out_of_gpu_memory_resumes_after_the_others(spark, dataset):
    specs = [synthetic_data.create_spec(dataset, name) for name in ("als", "trending")]

    def train(spec, device, context):
        if spec.name == "als" and not filesystem.exists(specs[1].result_path):
            filesystem.write_bytes(f"{spec.result_path}.failures/{time.time_ns()}", b"")
            raise torch.OutOfMemoryError
        while not filesystem.exists(f"{specs[0].result_path}.failures"):
            time.sleep(0.1)
        return TrainingResult()

    assert set(launcher.run_training(spark, specs, train)) == {"als", "trending"}
    assert len(filesystem.list_names(f"{specs[0].result_path}.failures")) == 1


def test_model_with_a_stored_result_is_not_retrained(spark, dataset):
    spec = synthetic_data.create_spec(dataset, "trending")
    expected = launcher.run_training(spark, [spec], train_with_validation)
    untrainable_spec = replace(spec, options=None)
    assert launcher.run_training(spark, [untrainable_spec], train_with_validation) == expected


def test_format_1_training_result_is_upgraded(spark, dataset):
    spec = synthetic_data.create_spec(dataset, "trending")
    filesystem.write_bytes(f"{dataset.training_directory}/trending.json", FORMAT_1_RESULT)
    result = launcher.run_training(spark, [spec], train_with_validation)["trending"]
    assert result.retrievers == {"als": RetrieverContribution(gain=0.125, milliseconds=0.5)}


def test_training_jobs_inherit_the_job_group(spark, dataset, job_group):
    tracker = spark.sparkContext.statusTracker()
    previous_job_ids = set(tracker.getJobIdsForGroup(job_group))
    launcher.run_training(spark, [synthetic_data.create_spec(dataset, "trending")], train_with_validation)
    assert set(tracker.getJobIdsForGroup(job_group)) > previous_job_ids


def test_scoring_tasks_on_a_gpu_share_one_process(spark, monkeypatch):
    """The closure of the task references `scheduling` by value, so the worker also selects the substitute device."""
    select_device = lambda is_local_mode: torch.device("cpu:0" if is_local_mode else "cpu")  # noqa: E731
    substitute = SimpleNamespace(select_device=select_device, get_gpu_profiles=scheduling.get_gpu_profiles)
    monkeypatch.setattr(arrow_batches, "scheduling", substitute)

    def describe_process(batch):
        return [pa.array([f"{os.getpid()} {worker.get_device()}"] * len(batch))]

    rows = arrow_batches.map_batches(spark.range(8, numPartitions=4), describe_process, process=StringType()).collect()
    ((pid, device),) = {tuple(process.split()) for (process,) in rows}
    assert (len(rows), device) == (8, "cpu:0")
    os.kill(int(pid), signal.SIGTERM)


def test_the_default_parallelism_is_found_without_a_spark_context(spark):
    assert core_share.get_default_parallelism(spark) == spark.sparkContext.defaultParallelism


def test_more_workers_than_task_slots_are_rejected(spark):
    with pytest.raises(InputError, match="task slots"):
        preflight.check_task_slots(spark, 256)


def transform_with_row_limit(max_row_count):
    """Return the output batches of a transform of 250 rows that runs out of memory above `max_row_count` rows."""

    def transform(batch):
        if len(batch) > max_row_count:
            raise torch.OutOfMemoryError
        return batch["index"].to_pylist()

    return list(arrow_batches.iterate_batches(pa.table({"index": range(250)}).to_batches(100), transform, 2048))


def test_out_of_memory_halves_the_batch_size():
    batches = transform_with_row_limit(max_row_count=30)
    assert [index for batch in batches for index in batch] == list(range(250))
    assert {len(batch) for batch in batches} == {25}


def test_out_of_memory_on_a_single_row_is_raised():
    with pytest.raises(torch.OutOfMemoryError):
        transform_with_row_limit(max_row_count=0)


@pytest.mark.skipif(pa.__version__.startswith("14."), reason="petastorm supports pyarrow 14")
def test_petastorm_is_rejected_on_a_newer_pyarrow(tmp_path):
    with pytest.raises(InputError, match="pyarrow 14"):
        petastorm_reader.check_petastorm(str(tmp_path))


def test_run_concurrently_returns_results_in_order():
    second_action_ran = threading.Event()
    assert concurrency.run_concurrently(lambda: second_action_ran.wait(30), second_action_ran.set) == [True, None]


def test_run_concurrently_raises_after_all_actions_finish():
    finished = threading.Event()

    def finish_after_delay():
        time.sleep(0.1)
        finished.set()

    with pytest.raises(ZeroDivisionError):
        concurrency.run_concurrently(lambda: 1 / 0, finish_after_delay)
    assert finished.is_set()


@pytest.mark.filterwarnings("error::UserWarning")
def test_nested_concurrent_actions_inherit_the_job_group(spark, job_group):
    def run_nested_action():
        return concurrency.run_concurrently(lambda: spark.sparkContext.getLocalProperty("spark.jobGroup.id"))

    action_count = 2 * concurrency.MAX_THREAD_COUNT
    assert concurrency.run_concurrently(*[run_nested_action] * action_count) == [[job_group]] * action_count


def test_inherit_spark_context_without_a_session_returns_the_function():
    script = "from recjobs.runtime.concurrency import inherit_spark_context\nassert inherit_spark_context(len) is len"
    assert run_python(script).stderr == ""


def test_retry_on_conflict_returns_the_first_success():
    assert concurrency.retry_on_conflict(Mock(side_effect=[ConflictError, ConflictError, "committed"])) == "committed"


def test_retry_on_conflict_raises_after_the_last_attempt():
    action = Mock(side_effect=ConflictError)
    with pytest.raises(ConflictError):
        concurrency.retry_on_conflict(action)
    assert action.call_count == concurrency.MAX_COMMIT_ATTEMPTS


@pytest.mark.parametrize(
    "entry_point",
    ["import recjobs.cli", "import recjobs\nwith suppress(Exception): recjobs.ingest(None, [], 'events')"],
    ids=["command_line", "python_api"],
)
def test_only_the_pandas_3_warning_of_pyspark_is_filtered(entry_point):
    """The API call fails for lack of a session, but only after its imports have installed the filter."""
    script = f"""
import warnings
from contextlib import suppress
from pyspark.sql.pandas.utils import require_minimum_pandas_version
{entry_point}
require_minimum_pandas_version()
warnings.warn("unrelated warning", FutureWarning)
"""
    stderr = run_python(script).stderr
    assert "pandas" not in stderr
    assert "unrelated warning" in stderr


def test_warning_filter_does_not_import_pyspark():
    run_python("import sys, recjobs.runtime\nassert 'pyspark' not in sys.modules")
