import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from pyspark.errors import PythonException

from recjobs.errors import RecjobsError, extract_root_cause
from recjobs.options import SparkOptions
from recjobs.runtime import progress, session
from tests import delta_helpers, synthetic_data
from tests.output_capture import run_cli, run_failing_cli

BIN_DIRECTORY = Path(sys.executable).parent


def test_building_the_parser_imports_neither_spark_nor_torch():
    script = "import sys, recjobs.cli; recjobs.cli._build_parser(); assert not {'pyspark', 'torch'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_missing_java_is_reported_in_one_line(tmp_path):
    command = [BIN_DIRECTORY / "recjobs", "run", "--events", "a", "--output", "b"]
    process = subprocess.run(command, env=os.environ | {"JAVA_HOME": str(tmp_path)}, capture_output=True, text=True)
    assert process.returncode == 1
    assert re.fullmatch(r"recjobs: Spark needs Java 17 .*\n", process.stderr)


@pytest.fixture
def temporary_jar_cache(tmp_path, monkeypatch):
    """The fallback cache of a user whose own cache cannot be created. A download creates an empty directory."""
    monkeypatch.setenv("XDG_CACHE_HOME", f"{os.devnull}/cache")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(session, "_download_delta_jars", lambda directory, _: (directory / "jars").mkdir())
    return tmp_path / f"recjobs-jars-{os.getuid()}"


def test_jars_are_cached_in_the_temporary_directory_without_a_writable_home(temporary_jar_cache):
    assert [session.get_delta_jars(SparkOptions())] == list(temporary_jar_cache.glob("*"))


def test_a_jar_cache_that_other_users_can_write_to_is_refused(temporary_jar_cache):
    temporary_jar_cache.mkdir()
    temporary_jar_cache.chmod(0o777)
    with pytest.raises(RecjobsError, match="Other users can write"):
        session.get_delta_jars(SparkOptions())


def test_only_small_local_tables_select_the_small_table_configuration(tmp_path):
    (tmp_path / "day=1").mkdir()
    (tmp_path / "day=1/part.parquet").write_bytes(bytes(session.SMALL_TABLE_MAX_BYTES // 2))
    assert session.are_small_tables([str(tmp_path)])
    assert not session.are_small_tables([str(tmp_path)] * 2)
    assert not session.are_small_tables([str(tmp_path), "s3a://bucket/items"])


@pytest.mark.usefixtures("spark")
@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("run --output o", "events is required"),
        ("run --events {directory} --output o", "is neither a Delta table nor Parquet files"),
        ("run --events {directory}/missing --output o", "There is no table"),
        ("train --output {directory}", "Nothing is prepared"),
    ],
)
def test_invalid_input_exits_with_status_2_and_one_line(tmp_path, command, expected_message):
    (tmp_path / "part.parquet").touch()
    result = run_failing_cli(*(argument.format(directory=tmp_path) for argument in command.split()))
    assert (result.exit_status, result.stderr.count("\n")) == (2, 1)
    assert expected_message in result.stderr


def test_root_cause_of_a_worker_failure_omits_the_traceback(spark):
    def raise_error(_):
        raise ValueError("the root cause")

    with pytest.raises(PythonException) as exception_info:
        spark.range(1, numPartitions=1).mapInArrow(raise_error, "id long").collect()
    assert extract_root_cause(exception_info.value) == "ValueError: the root cause"


@pytest.fixture(scope="module")
def separate_steps(spark):
    """Runs `prepare`, `train` and `publish` on catalog tables, with two invalid commands after `prepare`."""
    events = spark.createDataFrame(synthetic_data.to_events(synthetic_data.generate_log()))
    events.write.format("delta").saveAsTable("clicks")
    settings = ["--set", "training.max_steps=20", "--set", "top_n=3", "--set=models=mind"]
    observed = SimpleNamespace()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(session, "has_persistent_catalog", lambda _: True)
        run_cli("prepare", "--events", "clicks", "--output", "recs", *settings)
        observed.early_publish = run_failing_cli("publish", "--output", "recs")
        observed.changed_setting = run_failing_cli("train", "--output", "recs", "--set", "top_n=4")
        run_cli("train", "--output", "recs")
        observed.has_table_after_train = spark.catalog.tableExists("recs.recommendations")
        run_cli("publish", "--output", "recs")
    return observed


def test_publish_requires_a_trained_run(separate_steps):
    assert "First: recjobs train" in separate_steps.early_publish.stderr


def test_train_rejects_a_setting_that_differs_from_prepare(separate_steps):
    assert "prepared with top_n = 3" in separate_steps.changed_setting.stderr


def test_train_publishes_nothing(separate_steps):
    assert not separate_steps.has_table_after_train


@pytest.mark.usefixtures("separate_steps")
def test_publish_writes_to_the_catalog_schema(spark):
    assert spark.table("recs.recommendations").count() == 400 * 3


@pytest.fixture(scope="module")
def demo(spark, tmp_path_factory):
    output = tmp_path_factory.mktemp("demo")
    stdout = run_cli("demo", "--output", output, "--set", "training.max_steps=150").stdout
    return SimpleNamespace(output=output, stdout=stdout)


def test_the_demo_evaluates_its_models_and_their_blend(demo):
    models = set(delta_helpers.read_table(demo.output / "metrics").model)
    assert models >= {"mind", "attrec", "cmn", "rbm", "trending", "blend"}


def test_the_demo_shows_every_placement(demo):
    assert re.findall(r"From (\w+):", demo.stdout) == [
        "bought_together",
        "audiences",
        "buy_again",
        "popular_by_segment",
    ]


def test_the_demo_recommends_items_from_each_customers_aisles(demo):
    customers = demo.stdout.split(" bought\n")[1:]
    assert len(customers) == 3
    for purchases, recommendations in (customer.split("and is recommended") for customer in customers):
        aisles = re.findall(r"\((\w+)\)", recommendations)
        assert len(aisles) == 6
        assert all(aisle in purchases for aisle in aisles)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_uses_escape_sequences_only_on_a_terminal(spark, monkeypatch, capsys, is_terminal):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0.1)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with progress.show_progress():
        spark.range(1, numPartitions=1).selectExpr("reflect('java.lang.Thread', 'sleep', id + 2000)").collect()
    stderr = capsys.readouterr().err
    assert "0 of 1 Spark tasks" in stderr
    assert ("\x1b[" in stderr) == is_terminal
