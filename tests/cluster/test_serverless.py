"""A client with only pyspark-client, and a Spark Connect server behind a proxy that rejects what serverless does."""

import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recjobs.runtime.serverless import WORKER_MEMORY_LIMIT
from tests import conftest, delta_helpers, synthetic_data
from tests.cluster import connect_client, launch, serverless_proxy

EVENT_TABLE, OUTPUT_SCHEMA = "spark_catalog.default.events", "spark_catalog.recs"
EVENTS = synthetic_data.to_events(synthetic_data.generate_log())
VIEW_FLAGS = ["--events=spark_catalog.default.sample", "--output=from_view", "--set=models=als"]
USER_COUNT, TOP_N = 400, 5


@pytest.fixture(scope="module")
def client_python(tmp_path_factory):
    return connect_client.create_environment(tmp_path_factory.mktemp("client"))


@pytest.fixture(scope="module")
def server_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("server")


@pytest.fixture(scope="module")
def rejections():
    return []


@pytest.fixture(scope="module")
def evaluate(client_python, server_directory, rejections):
    """A function that evaluates an expression in the client process."""
    port = launch.find_free_port()
    conf = conftest.INTERPRETED_CONF | {
        "spark.master": "local[1]",
        "spark.worker.resource.gpu.amount": 0,
        "spark.sql.shuffle.partitions": 1,
        "spark.sql.warehouse.dir": server_directory / "warehouse",
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": port,
    }
    command, env = launch.build_submit_command(server_directory, "local.conf", conf)
    command += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer", "spark-internal"]
    env |= {"PYSPARK_PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}
    with (
        launch.run_server(command, port, server_directory / "log", env=env, cwd=server_directory),
        serverless_proxy.run_proxy(port, rejections) as proxy_port,
        connect_client.start_client(client_python, proxy_port) as evaluate_expression,
    ):
        yield evaluate_expression


@pytest.fixture(scope="module")
def run_cli(evaluate, rejections):
    """A function that runs a command, and checks that it suppressed no rejection of work that it needs."""

    def run_command(*arguments, fails=False):
        function = "run_failing_cli" if fails else "run_cli"
        rejections.clear()
        result = SimpleNamespace(**evaluate(f"{function}(*{list(map(str, arguments))})"))
        assert set(rejections) <= {"Configuration spark.recjobs.probe", "RefreshTable"}
        return result

    return run_command


@pytest.fixture(scope="module")
def job_flags(run_cli, tmp_path_factory):
    """The flags of a job on `EVENT_TABLE`, which is ingested from JSON Lines."""
    directory = tmp_path_factory.mktemp("volume")
    EVENTS.to_json(directory / "log.jsonl", orient="records", lines=True, date_format="iso")
    run_cli("ingest", directory / "log.jsonl", "--into", EVENT_TABLE)
    overrides = [f"work_dir={directory}/work", "models=mind", "training.max_steps=60", f"top_n={TOP_N}"]
    return ["--events", EVENT_TABLE, "--output", OUTPUT_SCHEMA, *(f"--set={override}" for override in overrides)]


@pytest.fixture(scope="module")
def read_output(server_directory):
    return lambda name, schema="recs": delta_helpers.read_table(server_directory / f"warehouse/{schema}.db/{name}")


@pytest.fixture(scope="module")
def published(run_cli, job_flags, read_output, server_directory):
    """The state after `prepare` and a `run` that resumes it, with a model that uses neighbor sets in its blend."""
    flags = [*job_flags, "--set=models=mind,item_knn"]
    run_cli("prepare", *flags)
    stderr = run_cli("run", *flags).stderr
    return SimpleNamespace(
        stderr=stderr, rows=read_output("recommendations"), peaks=read_worker_peaks(server_directory)
    )


@pytest.fixture(scope="module")
def refreshed(published, run_cli, evaluate):
    append_event(evaluate, USER_COUNT)
    return run_cli("refresh", "--output", OUTPUT_SCHEMA)


@pytest.fixture(scope="module")
def view_output(run_cli, evaluate, job_flags):
    """The schema of a run on a view, which has the users below 100."""
    evaluate(f"spark.sql('CREATE VIEW default.sample AS SELECT * FROM {EVENT_TABLE} WHERE user_id < 100').collect()")
    run_cli("run", *job_flags, *VIEW_FLAGS)
    return "from_view"


def append_event(evaluate, user_id):
    row = f"SELECT {user_id} user_id, 7 item_id, TIMESTAMP '2024-02-22' timestamp"
    evaluate(f'spark.sql("INSERT INTO {EVENT_TABLE} BY NAME {row}").collect()')


def read_worker_peaks(server_directory):
    """Return the peak resident bytes of each of the server's Python processes. Spark keeps its idle workers."""
    peaks = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_worker = b"pyspark.daemon" in (process / "cmdline").read_bytes()
            if is_worker and f"SPARK_HOME={server_directory}/".encode() in (process / "environ").read_bytes():
                peaks.append(1024 * int(re.search(r"VmHWM:\s+(\d+)", (process / "status").read_text())[1]))
    return peaks


def test_without_spark_remote_the_client_names_that_variable(client_python):
    command, env = (
        [client_python, "-m", "recjobs", "status", "--output=a"],
        connect_client.get_client_env(client_python),
    )
    process = subprocess.run(command, env=env, capture_output=True, text=True)
    assert re.fullmatch(r"recjobs: Only the Spark Connect client is installed.* Set SPARK_REMOTE .*\n", process.stderr)


@pytest.mark.parametrize("module", ["pyspark.core", "py4j", "delta"])
def test_the_client_lacks_the_modules_of_classic_spark(evaluate, module):
    with pytest.raises(connect_client.ClientError, match="ModuleNotFoundError"):
        evaluate(f"__import__({module!r})")


def test_every_module_imports_in_the_client(evaluate):
    paths = (path.relative_to(launch.ROOT).with_suffix("") for path in launch.ROOT.glob("recjobs/**/[!_]*.py"))
    names = [".".join(path.parts) for path in paths]
    assert evaluate(f"[__import__('importlib').import_module(name).__name__ for name in {names}]") == names


@pytest.mark.parametrize(
    "expression",
    [
        "spark.range(1).persist()",
        "spark.range(1).cache()",
        "spark.range(1).localCheckpoint()",
        "spark.range(1).checkpoint()",
        "spark.range(1).mapInArrow(lambda batches: batches, 'id long', barrier=True).collect()",
        "__import__('pyspark.resource').resource.ResourceProfile().id",
        "spark.readStream.format('rate').load().writeStream.format('noop').start()",
        "spark.conf.get('spark.master', None)",
        "spark.conf.set('spark.sql.caseSensitive', 'true')",
        "spark.conf.getAll",
        "spark.sql('SET spark.sql.caseSensitive = true')",
    ],
)
def test_the_proxy_rejects_what_serverless_does(evaluate, expression):
    with pytest.raises(connect_client.ClientError, match=r"AnalysisException: .* is not available"):
        evaluate(expression)


def test_run_resumes_what_prepare_stored(published):
    assert "Resuming run" in published.stderr


def test_every_user_gets_a_full_list(published):
    assert len(delta_helpers.to_lists(published.rows)) * TOP_N == len(published.rows) == USER_COUNT * TOP_N


def test_recommended_items_are_in_the_users_group(published):
    rows, groups = published.rows, EVENTS.groupby("user_id").item_id.first() // 25
    assert (rows.item_id // 25 == rows.user_id.map(groups)).mean() > 0.9


def test_workers_stay_under_the_memory_limit(published):
    assert WORKER_MEMORY_LIMIT / 4 < max(published.peaks) < WORKER_MEMORY_LIMIT


def test_a_refresh_scores_only_the_appended_user(refreshed, read_output):
    assert "Refreshed 1 user" in refreshed.stdout
    assert len(delta_helpers.to_lists(read_output("recommendations"))[USER_COUNT]) == TOP_N


@pytest.mark.usefixtures("refreshed")
def test_status_reports_the_refresh(run_cli):
    assert "by refresh" in run_cli("status", "--output", OUTPUT_SCHEMA).stdout


def test_explain_shows_the_users_list(published, run_cli):
    stdout = run_cli("explain", "--output", OUTPUT_SCHEMA, "--user=1").stdout
    assert set(map(str, delta_helpers.to_lists(published.rows)[1])) <= set(re.findall(r"\d+", stdout))


@pytest.mark.usefixtures("published")
def test_the_run_has_a_report(run_cli):
    assert "<html" in Path(run_cli("report", "--output", OUTPUT_SCHEMA).stdout.strip()).read_text()


def test_a_view_can_be_the_source(view_output, read_output):
    assert len(read_output("recommendations", view_output)) == 100 * TOP_N


def test_a_refresh_finds_the_changed_user_of_a_view(view_output, evaluate, run_cli):
    append_event(evaluate, 1)
    assert "Refreshed 1 user" in run_cli("refresh", "--output", view_output).stdout


def test_a_warm_run_without_test_users_publishes(view_output, evaluate, run_cli, job_flags, read_output):
    """Its metrics are an empty table, for which Spark Connect infers no schema."""
    append_event(evaluate, -1)
    run_cli("run", *job_flags, *VIEW_FLAGS)
    assert read_output("runs", view_output).outcome.tolist().count("published") == 2


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("training.workers=2", "training.workers = 2 is not supported on serverless"),
        ("deletion_vectors=true", "deletion_vectors = true is not supported on serverless"),
        ("training.reader=petastorm", "petastorm"),
        ("mind.dimensions=1024", "Training mind needs an estimated"),
    ],
)
def test_an_unsupported_run_is_refused_before_it_writes(
    server_directory, run_cli, job_flags, override, expected_message
):
    result = run_cli("run", *job_flags, "--output=spark_catalog.refused", f"--set={override}", fails=True)
    assert (result.exit_status, list(server_directory.glob("warehouse/refused.db/*"))) == (2, [])
    assert expected_message in result.stderr


@pytest.mark.usefixtures("published")
def test_a_purge_is_refused(run_cli):
    result = run_cli("erase", "--output", OUTPUT_SCHEMA, "--user=1", "--purge", fails=True)
    assert "erase --purge is not supported on serverless" in result.stderr


def test_json_keys_that_differ_in_case_are_refused(run_cli, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"user": {"id": 1}, "note": "\\"User\\": 0"}\n{"user": {"ID" : 2}}\n')
    result = run_cli("ingest", tmp_path / "a.jsonl", "--into", "spark_catalog.default.refused", fails=True)
    assert "keys 'ID' and 'id' differ only in case is not supported on serverless" in result.stderr


def test_parquet_columns_that_differ_in_case_are_refused(run_cli, tmp_path):
    pq.write_table(pa.table({"id": [1], "ID": [1]}), tmp_path / "a.parquet")
    result = run_cli("ingest", tmp_path / "a.parquet", "--into", "spark_catalog.default.refused", fails=True)
    assert "names differ only in case, is not supported on serverless" in result.stderr
