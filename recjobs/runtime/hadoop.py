"""Derives Python's file system configuration from the Hadoop configuration of a Spark session."""

import json
import os
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from recjobs.runtime import filesystem
from recjobs.runtime.connectors.configuration import KEY_PATTERN, HadoopConfiguration
from recjobs.runtime.serverless import is_serverless

_S3A_NAMES = ("endpoint", "endpoint.region", "path.style.access", "connection.ssl.enabled", "access.key", "secret.key")
_HDFS_KEYS = ("hadoop.security.authentication", "dfs.http.policy", "dfs.user.home.dir.prefix")


def configure_filesystems(spark: SparkSession) -> None:
    """Make paths mean to Python what they mean to `spark`, and access them with its credentials."""
    filesystem.set_configuration(_read_jvm_configuration(spark) or _read_remote_configuration(spark))


def _read_jvm_configuration(spark: Any) -> HadoopConfiguration | None:
    """Return None if the session has no JVM, as with Spark Connect."""
    if "_jsparkSession" not in vars(spark):
        return None
    properties = spark._jsparkSession.sessionState().newHadoopConf().getValByRegex(KEY_PATTERN)
    document = spark._jvm.com.fasterxml.jackson.databind.ObjectMapper().writeValueAsString(properties)  # in one call
    user = spark._jvm.org.apache.hadoop.security.UserGroupInformation.getCurrentUser().getShortUserName()
    return HadoopConfiguration(json.loads(document), user)


def _read_remote_configuration(spark: SparkSession) -> HadoopConfiguration:
    """As in Spark, a session's own properties override `spark.hadoop.*`, which override the server's XML files."""
    site = _read_site_configuration(spark)
    conf = {} if is_serverless(spark) else spark.conf.getAll
    prefixed = {key.removeprefix("spark.hadoop."): conf[key] for key in conf if key.startswith("spark.hadoop.")}
    properties = {key: value for key, value in (prefixed | conf).items() if re.match(KEY_PATTERN, key)}
    return HadoopConfiguration({**site.properties, **properties}, site.user)


@lru_cache(maxsize=1)
def _read_site_configuration(spark: SparkSession) -> HadoopConfiguration:
    """Query the main properties of the server's XML files, which cannot be listed. The server redacts their secrets."""
    if "DATABRICKS_RUNTIME_VERSION" in os.environ or "databricks" in spark.client.host:
        return HadoopConfiguration({"fs.defaultFS": "dbfs:/"})
    if is_serverless(spark):
        return HadoopConfiguration()
    try:
        properties = _query_properties(spark, ["fs.defaultFS", *(f"fs.s3a.{name}" for name in _S3A_NAMES)])
        if match := re.match(r"hdfs://([^/:]+)", properties.get("fs.defaultFS", "")):
            properties |= _query_properties(spark, [*_HDFS_KEYS, namenodes_key := f"dfs.ha.namenodes.{match[1]}"])
            namenodes = re.findall(r"[^,\s]+", properties.get(namenodes_key, ""))
            suffixes = [f".{match[1]}.{namenode}" for namenode in namenodes] or [""]
            keys = (f"dfs.namenode.{kind}-address{suffix}" for kind in ("http", "https", "rpc") for suffix in suffixes)
            properties |= _query_properties(spark, keys)
        users = spark.sql("SELECT '${env:HADOOP_USER_NAME}', '${system:user.name}'").collect()[0]
    except PySparkException:  # the server restricts its configuration
        return HadoopConfiguration()
    return HadoopConfiguration(properties, next((user for user in users if user and not user.startswith("$")), ""))


def _query_properties(spark: SparkSession, keys: Iterable[str]) -> dict[str, str]:
    """Unlike `spark.conf.get`, `SET key` falls back to the server's Hadoop configuration."""
    values = {key: spark.sql(f"SET `{key}`").collect()[0].value for key in keys}
    return {key: value for key, value in values.items() if value != "<undefined>"}
