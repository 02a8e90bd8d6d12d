"""Translates the properties of Hadoop's ABFS and WASB connectors to the endpoint and the credential of an account."""

import re
from collections.abc import Callable

from fsspec import AbstractFileSystem

from recjobs.errors import InputError
from recjobs.runtime.connectors.azure_blob import BlobFileSystem, Credential
from recjobs.runtime.connectors.configuration import HadoopConfiguration, UntranslatableError, get_class_name
from recjobs.runtime.urls import Url

_VARIABLES = (
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_CONNECTION_STRING",
    "AZURE_STORAGE_SAS_TOKEN",
    "AZURE_STORAGE_CLIENT_ID",
    "AZURE_CLIENT_ID",
)
_TOKEN_ENDPOINT = re.compile(r"https://(?P<authority>[^/]+)/(?P<tenant_id>[^/]+)/oauth2/(?:v2\.0/)?token")
_DEFAULT_TOKEN_FILE = "/var/run/secrets/azure/tokens/azure-identity-token"


def create_filesystem(url: Url, configuration: HadoopConfiguration) -> tuple[AbstractFileSystem, str]:
    container, account, _ = _split_authority(url)
    endpoint, credential = get_endpoint(url, configuration), get_credential(url, configuration)
    return BlobFileSystem(account, endpoint, credential), container + url.path


def get_endpoint(url: Url, configuration: HadoopConfiguration) -> str:
    """Return the URL of the account's Blob service, which also serves an account with a hierarchical namespace."""
    _, account, host = _split_authority(url)
    is_http = url.scheme == "abfs" and configuration.get("fs.azure.always.use.https").lower() == "false"
    address = configuration.get(f"fs.azure.abfs.endpoint.{host}", "fs.azure.abfs.endpoint")
    location = f"{address}/{account}" if address else host.replace(".dfs.", ".blob.", 1)
    return f"{'http' if is_http else 'https'}://{location}"


def get_credential(url: Url, configuration: HadoopConfiguration) -> Credential | None:
    """Return None for the default chain of adlfs."""
    container, account, host = _split_authority(url)

    def get_property(name: str) -> str:
        return configuration.get(*(f"fs.azure.{name}{suffix}" for suffix in (f".{container}.{host}", f".{host}", "")))

    try:
        if url.scheme.startswith("wasb") and (token := configuration.get(f"fs.azure.sas.{container}.{host}")):
            return Credential("sas", {"signature": token.removeprefix("?")})
        match "SharedKey" if url.scheme.startswith("wasb") else get_property("account.auth.type") or "SharedKey":
            case "SharedKey":
                if get_class_name(get_property("account.keyprovider")) not in ("", "SimpleKeyProvider"):
                    raise UntranslatableError("fs.azure.account.keyprovider")
                if key := get_property("account.key"):
                    return Credential("key", {"name": account, "key": key})
                configuration.require_no_keystore()
            case "SAS":
                if get_class_name(get_property("sas.token.provider.type")) not in ("", "FixedSASTokenProvider"):
                    raise UntranslatableError("fs.azure.sas.token.provider.type")
                return Credential("sas", {"signature": _require(get_property, "sas.fixed.token").removeprefix("?")})
            case "OAuth":
                return _get_oauth_credential(get_property)
            case auth_type:
                raise UntranslatableError(f"fs.azure.account.auth.type={auth_type}")
    except UntranslatableError as error:
        configuration.require_default_credentials(url.root, error, _VARIABLES)
    return None


def _get_oauth_credential(get_property: Callable[[str], str]) -> Credential:
    client_id = get_property("account.oauth2.client.id")
    match get_class_name(get_property("account.oauth.provider.type")):
        case "ClientCredsTokenProvider":
            if not (endpoint := _TOKEN_ENDPOINT.fullmatch(get_property("account.oauth2.client.endpoint"))):
                raise UntranslatableError("an fs.azure.account.oauth2.client.endpoint outside Microsoft Entra ID")
            names = {"client_id": "account.oauth2.client.id", "client_secret": "account.oauth2.client.secret"}
            arguments = {argument: _require(get_property, name) for argument, name in names.items()}
            return Credential("client_secret", arguments | endpoint.groupdict())
        case "MsiTokenProvider":
            return Credential("managed_identity", {"client_id": client_id} if client_id else {})
        case "WorkloadIdentityTokenProvider" if not get_property("account.oauth2.client.assertion.provider.type"):
            arguments = {"client_id": client_id, "tenant_id": _require(get_property, "account.oauth2.msi.tenant")}
            token_path = get_property("account.oauth2.token.file") or _DEFAULT_TOKEN_FILE
            return Credential("workload_identity", arguments | {"token_file_path": token_path})
        case provider:
            raise UntranslatableError(f"{provider or 'no class'} in fs.azure.account.oauth.provider.type")


def _require(get_property: Callable[[str], str], name: str) -> str:
    if not (value := get_property(name)):
        raise UntranslatableError(f"a fs.azure.{name} that is not among the session's properties")
    return value


def _split_authority(url: Url) -> tuple[str, str, str]:
    """Return the container, the account and the host."""
    container, _, host = url.authority.partition("@")
    if not (container and host):
        raise InputError(f"{url.root} names no account. Write {url.scheme}://CONTAINER@ACCOUNT.dfs.core.windows.net.")
    return container, host.partition(".")[0], host
