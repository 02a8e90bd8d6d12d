"""Translates the properties of Hadoop's S3A connector to the options of s3fs."""

import os
import re
from collections.abc import Callable
from typing import Any

from fsspec import AbstractFileSystem
from s3fs import S3FileSystem

from recjobs.errors import InputError
from recjobs.runtime.connectors.configuration import HadoopConfiguration, UntranslatableError, get_class_name
from recjobs.runtime.urls import Url

_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_PROFILE")
_DEFAULT_PROVIDERS = "TemporaryAWSCredentialsProvider,SimpleAWSCredentialsProvider"
# The providers whose source is also in botocore's default chain, in either version of the AWS SDK for Java.
_CHAIN_PROVIDER = re.compile(
    r"(Default(AWS)?|IAMInstance|InstanceProfile|(EC2)?Container|WebIdentityToken(File)?|Profile(AWS)?)"
    r"CredentialsProvider(Chain|Wrapper)?"
)
_ENCRYPTION_HEADERS = {"AES256": "AES256", "SSE-KMS": "aws:kms", "DSSE-KMS": "aws:kms:dsse"}


def create_filesystem(url: Url, configuration: HadoopConfiguration) -> tuple[AbstractFileSystem, str]:
    return S3FileSystem(use_listings_cache=False, **get_options(url, configuration)), url.authority + url.path


def get_options(url: Url, configuration: HadoopConfiguration) -> dict[str, Any]:
    if configuration.get(f"fs.{url.scheme}.impl").endswith("EmrFileSystem"):  # which ignores fs.s3a.*
        return {}

    def get_property(*names: str) -> str:
        prefixes = f"fs.s3a.bucket.{url.authority}", "fs.s3a"
        return configuration.get(*(f"{prefix}.{name}" for prefix in prefixes for name in names))

    try:
        options = _get_credentials(get_property, configuration)
    except UntranslatableError as error:
        configuration.require_default_credentials(url.root, error, _VARIABLES)
        options = {}
    # botocore derives AWS's global endpoint from the bucket's region.
    if (endpoint := get_property("endpoint")) and endpoint != "s3.amazonaws.com":
        scheme = "http" if get_property("connection.ssl.enabled").lower() == "false" else "https"
        options["endpoint_url"] = endpoint if "://" in endpoint else f"{scheme}://{endpoint}"
    if region := get_property("endpoint.region"):
        options["client_kwargs"] = {"region_name": region}
    if get_property("path.style.access").lower() == "true":
        options["config_kwargs"] = {"s3": {"addressing_style": "path"}}
    if get_property("requester.pays.enabled").lower() == "true":
        options["requester_pays"] = True
    if algorithm := get_property("encryption.algorithm", "server-side-encryption-algorithm"):
        if algorithm not in _ENCRYPTION_HEADERS:
            raise InputError(
                f"Python cannot access {url.root} with fs.s3a.encryption.algorithm={algorithm}. "
                f"Use one of {', '.join(_ENCRYPTION_HEADERS)} for this bucket."
            )
        options["s3_additional_kwargs"] = {"ServerSideEncryption": _ENCRYPTION_HEADERS[algorithm]}
        if key_id := get_property("encryption.key", "server-side-encryption.key"):
            options["s3_additional_kwargs"]["SSEKMSKeyId"] = key_id
    return options


def _get_credentials(get_property: Callable[[str], str], configuration: HadoopConfiguration) -> dict[str, Any]:
    """Follow S3A's chain to the first provider that has credentials. Return {} for botocore's default chain."""
    if name := next(filter(get_property, ("delegation.token.binding", "stsAssumeRole.arn")), None):
        raise UntranslatableError(f"fs.s3a.{name}")
    for provider in map(get_class_name, (get_property("aws.credentials.provider") or _DEFAULT_PROVIDERS).split(",")):
        if provider in ("TemporaryAWSCredentialsProvider", "SimpleAWSCredentialsProvider"):
            credentials = {"key": get_property("access.key"), "secret": get_property("secret.key")}
            if provider.startswith("Temporary"):
                credentials["token"] = get_property("session.token")
            if all(credentials.values()):
                return credentials
            if provider.startswith("Simple"):
                if get_property("security.credential.provider.path"):
                    raise UntranslatableError("the keystore in fs.s3a.security.credential.provider.path")
                configuration.require_no_keystore()
        elif provider in ("AnonymousAWSCredentialsProvider", "AnonymousCredentialsProvider"):
            return {"anon": True}
        elif provider == "EnvironmentVariableCredentialsProvider":
            if "AWS_ACCESS_KEY_ID" in os.environ:
                break
        elif _CHAIN_PROVIDER.fullmatch(provider):
            break
        elif provider:
            raise UntranslatableError(f"{provider} in fs.s3a.aws.credentials.provider")
    return {}
