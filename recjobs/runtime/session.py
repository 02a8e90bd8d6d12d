"""The Spark session of a command: the platform's if there is one, otherwise an embedded one."""

import atexit
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from itertools import accumulate
from pathlib import Path

import pyspark
from pyspark.sql import SparkSession, is_remote
from pyspark.util import is_remote_only

from recjobs.errors import InputError, RecjobsError
from recjobs.options import SparkOptions
from recjobs.runtime import resources
from recjobs.runtime.logs import logger

# High C2 thresholds reserve the optimizing JIT compiler for the row loops, instead of the query planner's code.
JAVA_OPTIONS = (
    "-XX:+UseParallelGC -XX:InitialRAMPercentage=8 -XX:Tier4InvocationThreshold=100000 "
    "-XX:Tier4MinInvocationThreshold=20000 -XX:Tier4CompileThreshold=300000 -XX:Tier4BackEdgeThreshold=400000 "
    "-Darrow.enable_null_check_for_get=false"  # Spark checks for nulls itself
)
SMALL_TABLE_MAX_BYTES = 4_000_000  # of Parquet files, which is up to about a million events
SMALL_TABLE_CONF = {
    "spark.driver.extraJavaOptions": "-XX:+UseParallelGC -XX:InitialRAMPercentage=8 -XX:TieredStopAtLevel=1 "
    "-XX:ReservedCodeCacheSize=512m",
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.shuffle.partitions": "2",
}
"""For small tables, where adaptive query execution and the optimizing JIT compiler cost more than they save."""

_SPARK_HOME = Path(pyspark.__file__).parent
_PLATFORM_VARIABLES = ("PYSPARK_GATEWAY_PORT", "DATABRICKS_RUNTIME_VERSION", "SPARK_REMOTE")


def get_platform_session() -> SparkSession | None:
    """Return the session of spark-submit, Databricks, Spark Connect or this process, without reconfiguring it."""
    if SparkSession.getActiveSession() or any(name in os.environ for name in _PLATFORM_VARIABLES):
        return SparkSession.builder.getOrCreate()
    return None


def start_embedded_session(options: SparkOptions = SparkOptions(), overrides: Mapping[str, str] = {}) -> SparkSession:
    """Start a local session with Delta on all cores, bound to loopback. `overrides` are Spark properties."""
    if is_remote_only():
        raise RecjobsError(
            "Only the Spark Connect client is installed, and it cannot start Spark. Set SPARK_REMOTE to a server, "
            'such as sc://HOST:15002, or replace pyspark-client with the extra: pip install ".[spark]"'
        )
    from pyspark.java_gateway import launch_gateway  # it imports py4j, which pyspark-client lacks

    _check_java_version()
    os.environ.update(SPARK_HOME=str(_SPARK_HOME), PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    temp_directory = tempfile.mkdtemp(prefix="recjobs-")
    atexit.register(shutil.rmtree, temp_directory, ignore_errors=True)
    core_count, jar_directories = resources.get_core_count(), (_SPARK_HOME / "jars", get_delta_jars(options))
    conf = {
        "spark.app.name": "recjobs",
        "spark.master": f"local[{core_count}]",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.memory": options.memory or f"{max(1024, int(0.4 * resources.get_memory_limit()) >> 20)}m",
        # Spark's jars come first, because Delta's dependencies include older versions of some of them.
        "spark.driver.extraClassPath": os.pathsep.join(f"{directory}/*" for directory in jar_directories),
        "spark.driver.extraJavaOptions": JAVA_OPTIONS,
        "spark.sql.ui.explainMode": "simple",
        "spark.sql.maxPlanStringLength": "4096",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.python.sql.dataFrameDebugging.enabled": "false",  # it doubles the number of calls into the JVM
        "spark.python.daemon.module": "recjobs.worker_daemon" if sys.platform == "linux" else "pyspark.daemon",
        # A job generates several hundred classes, and each refresh iteration reuses them.
        "spark.sql.codegen.cache.maxEntries": "5000",
        "spark.sql.artifact.isolation.enabled": "false",
        "spark.sql.inMemoryColumnarStorage.compressed": "false",  # timestamps and hashes do not compress
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.sql.warehouse.dir": f"{temp_directory}/warehouse",
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.shuffle.partitions": str(4 * core_count),
        "spark.sql.sources.parallelPartitionDiscovery.threshold": "100000",
        "spark.sql.legacy.parquet.nanosAsLong": "true",  # pandas writes nanoseconds, which Spark otherwise rejects
        "spark.sql.legacy.javaCharsets": "true",  # required to read Windows encodings
        "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
        # Writing Parquet is half the cost of long lists, and no reader benefits from these statistics and dictionaries.
        "spark.hadoop.parquet.size.statistics.enabled": "false",
        "spark.hadoop.parquet.enable.dictionary#score": "false",
        "spark.hadoop.parquet.column.statistics.enabled#run_id": "false",
        "spark.hadoop.parquet.column.statistics.enabled#source": "false",
        "spark.databricks.delta.snapshotPartitions": "1",
    }
    spark_conf = pyspark.SparkConf().setAll(list((conf | dict(overrides)).items()))
    # The JVM and its Python workers write to a file, since some of their output cannot be disabled by a log level.
    with open(f"{temp_directory}/spark.log", "w") as log_file:
        try:
            gateway = launch_gateway(spark_conf, {"stdout": log_file, "stderr": log_file})
        except pyspark.errors.PySparkRuntimeError:
            raise RecjobsError(f"Spark did not start: {Path(log_file.name).read_text()[-500:].strip()}") from None
    return SparkSession(pyspark.SparkContext(conf=spark_conf, gateway=gateway))


def are_small_tables(tables: list[str]) -> bool:
    """Whether all `tables` are local directories, with less than `SMALL_TABLE_MAX_BYTES` of Parquet files in total."""
    directories = [Path(os.path.expanduser(table)) for table in tables]
    file_sizes = (file.stat().st_size for directory in directories for file in directory.rglob("*.parquet"))
    try:
        return all(map(Path.is_dir, directories)) and all(
            total < SMALL_TABLE_MAX_BYTES for total in accumulate(file_sizes)
        )
    except OSError:  # a concurrent VACUUM deleted a file
        return False


def has_persistent_catalog(spark: SparkSession) -> bool:
    """Whether the session's catalog outlives this command."""
    if "DATABRICKS_RUNTIME_VERSION" in os.environ or is_remote():
        return True
    catalogs = [key for key in spark.conf.getAll if re.fullmatch(r"spark\.sql\.catalog\.(?!spark_catalog$)\w+", key)]
    return bool(catalogs) or spark.conf.get("spark.sql.catalogImplementation") != "in-memory"


def get_delta_coordinate() -> str:
    """Return the Maven coordinate of the Delta jars for the installed pyspark and delta-spark."""
    try:
        return f"io.delta:delta-spark_{'.'.join(pyspark.__version__.split('.')[:2])}_2.13:{version('delta-spark')}"
    except PackageNotFoundError:
        raise RecjobsError('delta-spark is not installed. Install the extra: pip install ".[spark]"') from None


def get_delta_jars(options: SparkOptions) -> Path:
    """Return the directory of Delta's jars. They are downloaded once and cached, so later starts need no network."""
    if options.jars:
        if not any(Path(options.jars).expanduser().glob("*delta-spark*.jar")):
            raise InputError(f"spark.jars must be a directory with {get_delta_coordinate()} and its dependencies.")
        return Path(options.jars).expanduser().resolve()
    jar_directory = _locate_cache_entry(get_delta_coordinate().replace(":", "-"))
    if not jar_directory.exists():
        logger.info(f"Downloading Delta's jars to {jar_directory}")
        with tempfile.TemporaryDirectory(dir=jar_directory.parent) as temp_directory:
            _download_delta_jars(Path(temp_directory), options.maven_mirror)
            if not jar_directory.exists():
                Path(temp_directory, "jars").rename(jar_directory)
    return jar_directory


def _locate_cache_entry(name: str) -> Path:
    """Return the path of `name` in the user's cache if it exists or can be created there, else in a temporary cache."""
    with suppress(OSError, RuntimeError):  # `Path.home` raises RuntimeError for a user without a home directory
        directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "recjobs"
        directory.mkdir(parents=True, exist_ok=True)
        if (directory / name).exists() or os.access(directory, os.W_OK):
            return directory / name
    directory = Path(tempfile.gettempdir(), f"recjobs-jars-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    if (status := directory.lstat()).st_uid != os.getuid() or status.st_mode & 0o022:  # its jars are executed
        raise RecjobsError(
            f"Other users can write to the jar cache {directory}. Remove it, or set XDG_CACHE_HOME to a writable "
            "directory."
        )
    return directory / name


def _download_delta_jars(ivy_directory: Path, mirror_url: str | None) -> None:
    """Run spark-submit on an empty program, which resolves the jars into `ivy_directory`."""
    (ivy_directory / "empty.py").touch()
    arguments = ["--packages", get_delta_coordinate(), "--conf", f"spark.jars.ivy={ivy_directory}", "empty.py"]
    command = [str(_SPARK_HOME / "bin" / "spark-submit"), *arguments]
    environment = os.environ | ({"DEFAULT_ARTIFACT_REPOSITORY": mirror_url} if mirror_url else {})
    if subprocess.run(command, cwd=ivy_directory, env=environment, capture_output=True).returncode:
        raise RecjobsError(
            f"Could not download {get_delta_coordinate()} from {mirror_url or 'Maven Central'}. Behind a firewall, "
            "pass --set spark.maven_mirror=URL, or --set spark.jars=DIRECTORY for local jars."
        )


def _check_java_version() -> None:
    java_home = os.environ.get("JAVA_HOME")
    java_path = shutil.which(f"{java_home}/bin/java" if java_home else "java")
    output = subprocess.run([java_path, "-version"], capture_output=True, text=True).stderr if java_path else ""
    match = re.search(r'version "(?:1\.)?(\d+)', output)
    if not match or int(match[1]) < 17:
        installed = f"Java {match[1]}" if match else "none"
        raise RecjobsError(f"Spark needs Java 17 or newer, and {installed} was found. Install it, or set JAVA_HOME.")
    if int(match[1]) > 22 and pyspark.__version__.startswith("4.0."):  # its Hadoop client fails at startup
        raise RecjobsError(f"Spark 4.0 needs Java 17 or 21, and Java {match[1]} was found. Point JAVA_HOME at one.")
