"""Paths and credentials mean to Python what they mean to Hadoop. tests/storage checks them against real servers."""

import os
import pickle
import sys
from types import SimpleNamespace

import pytest

from recjobs.errors import InputError
from recjobs.runtime import filesystem, hadoop
from recjobs.runtime.connectors import azure, gcs, hdfs, local, s3
from recjobs.runtime.connectors.azure_blob import Credential
from recjobs.runtime.connectors.configuration import DEFAULT_CREDENTIALS_KEY, HadoopConfiguration
from recjobs.runtime.connectors.webhdfs import WebHdfsFileSystem
from recjobs.sources.ingest.source_files import list_files

HDFS, DBFS = {"fs.defaultFS": "hdfs://nn:8020"}, {"fs.defaultFS": "dbfs:/"}
S3_URL, S3_KEYS = "s3a://lake/a", {"fs.s3a.access.key": "id", "fs.s3a.secret.key": "hunter2"}
S3_PROVIDER = "fs.s3a.aws.credentials.provider"
AZURE_HOST = "shop.dfs.core.windows.net"
AZURE_URL = f"abfss://lake@{AZURE_HOST}/a"
OAUTH = {
    "fs.azure.account.auth.type": "OAuth",
    "fs.azure.account.oauth.provider.type": "org.apache.hadoop.fs.azurebfs.oauth2.ClientCredsTokenProvider",
    "fs.azure.account.oauth2.client.id": "id",
    "fs.azure.account.oauth2.client.secret": "hunter2",
    "fs.azure.account.oauth2.client.endpoint": "https://login.example/tenant/oauth2/v2.0/token",
}


@pytest.fixture(autouse=True)
def isolate_configuration(monkeypatch):
    monkeypatch.setattr(filesystem, "_configuration", HadoopConfiguration())
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "HADOOP_", "ARROW_LIBHDFS")):
            monkeypatch.delenv(name)


def use_properties(properties):
    filesystem.set_configuration(HadoopConfiguration(properties, "ann"))


def translate_properties(function, url, properties):
    return function(filesystem.resolve_url(url), HadoopConfiguration(properties))


@pytest.mark.parametrize(
    ("properties", "path", "expected"),
    [
        ({}, "/a/b/", "/a/b"),
        ({}, "a/../b", os.path.abspath("b")),
        ({}, "~/a", os.path.expanduser("~/a")),
        ({}, "/Volumes/disk/a", "/Volumes/disk/a"),
        ({}, "file:/a/", "file:/a"),
        ({}, "s3a://lake//a/", "s3a://lake/a"),
        ({}, "s3a://lake/a?b#c%20", "s3a://lake/a?b#c%20"),
        ({}, "dbfs:/Volumes/c/s/v", "dbfs:/Volumes/c/s/v"),
        (HDFS, "/a", "hdfs://nn:8020/a"),
        (HDFS, "./a", "hdfs://nn:8020/user/ann/a"),
        (HDFS, "hdfs:/a", "hdfs://nn:8020/a"),
        (HDFS, "hdfs:///a", "hdfs://nn:8020/a"),
        (HDFS, "hdfs://other/a", "hdfs://other/a"),
        (HDFS, "file:///a", "file:///a"),
        (DBFS, "/mnt/a", "dbfs:/mnt/a"),
        (DBFS, "dbfs://mnt/a", "dbfs:/mnt/a"),
        (DBFS, "/Volumes/c/s/v", "/Volumes/c/s/v"),
        (DBFS, "dbfs:/Volumes/c/s/v", "/Volumes/c/s/v"),
    ],
)
def test_to_absolute_returns_a_fixed_point(properties, path, expected):
    use_properties(properties)
    assert filesystem.to_absolute(path) == filesystem.to_absolute(expected) == expected


@pytest.mark.parametrize(
    ("properties", "path", "remedy"),
    [
        ({}, "hdfs:/a", "hdfs://NAME/path"),
        (HDFS, "s3a:/lake/a", "s3a://NAME/path"),
        ({}, "file://a/b", "file:///absolute/path"),
        ({}, "s4://lake/a", "The supported schemes are abfs, "),
        ({}, "abfss://lake/a", "CONTAINER@ACCOUNT"),
        ({}, "dbfs:/a", "/dbfs is not mounted"),
        (DBFS, "/Volumes/c/s/v/a", "/Volumes/c/s/v is not mounted"),
        (DBFS, "./a", "no relative path"),
        (HDFS | {"hadoop.security.authentication": "kerberos"}, "/a", "HADOOP_HOME"),
    ],
)
def test_an_inaccessible_path_is_an_input_error(properties, path, remedy):
    use_properties(properties)
    with pytest.raises(InputError, match=remedy):
        filesystem.get_filesystem(path)


@pytest.mark.parametrize(("url", "client", "extra"), [(S3_URL, "s3fs", "s3"), ("gs://lake/a", "gcsfs.core", "gcs")])
def test_a_missing_client_names_its_extra(monkeypatch, url, client, extra):
    monkeypatch.delitem(sys.modules, f"recjobs.runtime.connectors.{extra}")
    monkeypatch.setitem(sys.modules, client, None)
    with pytest.raises(InputError, match=rf"recjobs\[{extra}\]"):
        filesystem.get_filesystem(url)


def test_a_dbfs_path_is_accessed_through_the_mount(monkeypatch, tmp_path):
    monkeypatch.setattr(local, "DBFS_MOUNT", str(tmp_path))
    filesystem.write_bytes("dbfs:/raw/a.csv", b"1")
    assert (tmp_path / "raw/a.csv").read_bytes() == b"1"
    assert [file.url for file in list_files(["dbfs:/raw/*.csv"])] == ["dbfs:/raw/a.csv"]


def test_a_volume_is_accessed_at_its_own_path(monkeypatch):
    monkeypatch.setattr(os.path, "isdir", "/Volumes/c/s/v".__eq__)
    assert filesystem.get_filesystem("dbfs:/Volumes/c/s/v/a")[1] == "/Volumes/c/s/v/a"


def test_a_client_file_is_local_whatever_the_default_file_system(monkeypatch, tmp_path):
    use_properties(DBFS)
    monkeypatch.chdir(tmp_path)
    filesystem.write_bytes(filesystem.to_client_url("report.html"), b"page")
    assert (tmp_path / "report.html").read_bytes() == b"page"


@pytest.mark.parametrize("prefix", ["", "file:", "file://"])
def test_ingest_keeps_the_spelling_that_load_histories_hash(tmp_path, prefix):
    (tmp_path / "a.csv").touch()
    assert [file.url for file in list_files([f"{prefix}{tmp_path}/*.csv"])] == [f"{prefix}{tmp_path}/a.csv"]


def test_a_file_lists_itself(tmp_path):
    (tmp_path / "a.csv").touch()
    assert filesystem.list_names(f"{tmp_path}/a.csv") == ["a.csv"]


def test_each_bound_function_installs_its_own_configuration():
    payloads = []
    for properties in (HDFS, {}):
        use_properties(properties)
        payloads.append(pickle.dumps(filesystem.bind_configuration(filesystem.to_absolute)))
    assert [pickle.loads(payload)("/a") for payload in payloads] == ["hdfs://nn:8020/a", "/a"]


def test_the_representation_of_a_bound_function_has_no_secret():
    use_properties(S3_KEYS)
    assert "hunter2" not in repr(filesystem.bind_configuration(print))


def test_a_connect_session_on_databricks_defaults_to_dbfs(monkeypatch):
    class Session:
        client = SimpleNamespace(host="shop.cloud.databricks.com")
        conf = SimpleNamespace(getAll={"spark.hadoop.fs.s3a.access.key": "a", "fs.s3a.access.key": "b", "other": "c"})

    monkeypatch.setattr(hadoop, "is_serverless", lambda _: False)
    hadoop.configure_filesystems(Session())
    assert filesystem._configuration.properties == DBFS | {"fs.s3a.access.key": "b"}


@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        ({}, {}),
        (S3_KEYS, {"key": "id", "secret": "hunter2"}),
        (S3_KEYS | {"fs.s3a.session.token": "t"}, {"key": "id", "secret": "hunter2", "token": "t"}),
        (S3_KEYS | {"fs.s3a.bucket.lake.access.key": "own"}, {"key": "own", "secret": "hunter2"}),
        ({"fs.s3a.bucket.other.endpoint": "minio"}, {}),
        (S3_KEYS | {S3_PROVIDER: "com.amazonaws.auth.InstanceProfileCredentialsProvider"}, {}),
        ({S3_PROVIDER: "org.apache.hadoop.fs.s3a.AnonymousAWSCredentialsProvider"}, {"anon": True}),
        ({"fs.s3a.endpoint": "minio:9000"}, {"endpoint_url": "https://minio:9000"}),
        ({"fs.s3a.endpoint": "minio", "fs.s3a.connection.ssl.enabled": "false"}, {"endpoint_url": "http://minio"}),
        ({"fs.s3a.endpoint.region": "eu-west-1"}, {"client_kwargs": {"region_name": "eu-west-1"}}),
        ({"fs.s3a.path.style.access": "true"}, {"config_kwargs": {"s3": {"addressing_style": "path"}}}),
        (
            {"fs.s3a.encryption.algorithm": "SSE-KMS", "fs.s3a.encryption.key": "arn"},
            {"s3_additional_kwargs": {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "arn"}},
        ),
    ],
)
def test_s3a_properties_are_translated(properties, expected):
    assert translate_properties(s3.get_options, S3_URL, properties) == expected


def test_emrfs_ignores_s3a_properties():
    properties = S3_KEYS | {"fs.s3.impl": "com.amazon.ws.emr.hadoop.fs.EmrFileSystem"}
    assert translate_properties(s3.get_options, "s3://lake/a", properties) == {}


def test_client_side_encryption_is_rejected():
    with pytest.raises(InputError, match="CSE-KMS"):
        translate_properties(s3.get_options, S3_URL, {"fs.s3a.encryption.algorithm": "CSE-KMS"})


@pytest.mark.parametrize(
    ("url", "properties", "expected"),
    [
        (AZURE_URL, {"fs.azure.account.key.other.dfs.core.windows.net": "k"}, None),
        (AZURE_URL, {f"fs.azure.account.key.{AZURE_HOST}": "k"}, Credential("key", {"name": "shop", "key": "k"})),
        (
            AZURE_URL,
            OAUTH | {f"fs.azure.account.auth.type.{AZURE_HOST}": "SAS", "fs.azure.sas.fixed.token": "?sig=1"},
            Credential("sas", {"signature": "sig=1"}),
        ),
        (
            "wasbs://lake@shop.blob.core.windows.net/a",
            {"fs.azure.sas.lake.shop.blob.core.windows.net": "sig=1"},
            Credential("sas", {"signature": "sig=1"}),
        ),
        (
            AZURE_URL,
            OAUTH,
            Credential(
                "client_secret",
                {"client_id": "id", "client_secret": "hunter2", "authority": "login.example", "tenant_id": "tenant"},
            ),
        ),
        (
            AZURE_URL,
            OAUTH | {"fs.azure.account.oauth.provider.type": "MsiTokenProvider"},
            Credential("managed_identity", {"client_id": "id"}),
        ),
    ],
)
def test_azure_properties_are_translated(url, properties, expected):
    assert translate_properties(azure.get_credential, url, properties) == expected


def test_an_azure_client_uses_the_blob_endpoint_and_the_service_principal():
    use_properties(OAUTH)
    fs, path = filesystem.get_filesystem(AZURE_URL)
    assert (fs.service_client.url, path) == ("https://shop.blob.core.windows.net/", "lake/a")
    assert type(fs.service_client.credential).__name__ == "ClientSecretCredential"


@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        ({"fs.gs.auth.type": "COMPUTE_ENGINE"}, {}),
        ({"fs.gs.auth.type": "UNAUTHENTICATED"}, {"token": "anon"}),
        ({"google.cloud.auth.service.account.json.keyfile": __file__}, {"token": __file__}),
        (
            {"fs.gs.auth.type": "SERVICE_ACCOUNT_JSON_KEYFILE", "fs.gs.auth.service.account.json.keyfile": __file__},
            {"token": __file__},
        ),
    ],
)
def test_gcs_properties_are_translated(properties, expected):
    assert translate_properties(gcs.get_options, "gs://lake/a", properties) == expected


UNTRANSLATABLE = [
    (s3.get_options, S3_URL, S3_KEYS | {S3_PROVIDER: "a.AssumedRoleCredentialProvider"}, "AssumedRole"),
    (s3.get_options, S3_URL, {"hadoop.security.credential.provider.path": "jceks://file/a"}, "keystore"),
    (s3.get_options, S3_URL, S3_KEYS | {"fs.s3a.access.key": "*********(redacted)"}, "does not reveal"),
    (azure.get_credential, AZURE_URL, OAUTH | {"fs.azure.account.auth.type": "Custom"}, "auth.type=Custom"),
    (azure.get_credential, AZURE_URL, OAUTH | {"fs.azure.account.oauth2.client.id": ""}, "client.id"),
    (gcs.get_options, "gs://lake", {"fs.gs.auth.impersonation.service.account": "a"}, "impersonation"),
    (gcs.get_options, "gs://lake", {"fs.gs.auth.service.account.json.keyfile": "/missing.json"}, "missing.json"),
]


@pytest.mark.parametrize(("function", "url", "properties", "cause"), UNTRANSLATABLE)
def test_untranslatable_credentials_are_rejected_without_their_secret(function, url, properties, cause):
    with pytest.raises(InputError, match=f"{cause}.*{DEFAULT_CREDENTIALS_KEY}") as error:
        translate_properties(function, url, properties)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(("function", "url", "properties"), [case[:3] for case in UNTRANSLATABLE])
def test_a_property_selects_the_default_chain_for_untranslatable_credentials(function, url, properties):
    assert not translate_properties(function, url, properties | {DEFAULT_CREDENTIALS_KEY: "true"})


def test_credentials_in_the_environment_replace_untranslatable_ones_with_a_warning(monkeypatch):
    warnings = []
    monkeypatch.setattr("recjobs.runtime.logs.logger.warning", warnings.append)
    monkeypatch.setenv("AWS_PROFILE", "recs")
    assert translate_properties(s3.get_options, S3_URL, {S3_PROVIDER: "com.example.VaultProvider"}) == {}
    assert ["VaultProvider" in warning and "AWS_PROFILE" in warning for warning in warnings] == [True]


@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        ({}, ["http://nn:9870"]),
        ({"dfs.http.policy": "HTTPS_ONLY"}, ["https://nn:9871"]),
        ({"dfs.namenode.http-address": "0.0.0.0:50070"}, ["http://nn:50070"]),
        ({"dfs.namenode.http-address": "web:1", "fs.defaultFS": "hdfs://nn"}, ["http://web:1"]),
        ({"dfs.namenode.http-address": "other:1", "fs.defaultFS": "hdfs://other"}, ["http://nn:9870"]),
        (
            {
                "dfs.ha.namenodes.nn": "a, b",
                "dfs.namenode.http-address.nn.a": "first:1",
                "dfs.namenode.rpc-address.nn.b": "second:8020",
            },
            ["http://first:1", "http://second:9870"],
        ),
    ],
)
def test_the_http_addresses_of_namenodes(properties, expected):
    assert list(translate_properties(hdfs.get_http_addresses, "hdfs://nn/a", properties)) == expected


@pytest.mark.parametrize(
    ("authentication", "is_reachable", "expected"),
    [("simple", True, WebHdfsFileSystem), ("simple", False, tuple), ("kerberos", True, tuple)],
)
def test_libhdfs_is_used_only_if_webhdfs_cannot_be(monkeypatch, tmp_path, authentication, is_reachable, expected):
    (tmp_path / "libhdfs.so").touch()
    monkeypatch.setenv("ARROW_LIBHDFS_DIR", str(tmp_path))
    monkeypatch.setattr(WebHdfsFileSystem, "is_reachable", is_reachable)
    monkeypatch.setattr(hdfs, "HadoopFileSystem", lambda *address: address)
    use_properties(HDFS | {"hadoop.security.authentication": authentication})
    assert isinstance(filesystem.get_filesystem("/a")[0], expected)
