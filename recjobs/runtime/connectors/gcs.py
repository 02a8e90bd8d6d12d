"""Translates the properties of Hadoop's connectors for Google Cloud Storage to the options of gcsfs."""

import os
from typing import Any

from fsspec import AbstractFileSystem
from gcsfs.core import GCSFileSystem

from recjobs.runtime.connectors.configuration import HadoopConfiguration, UntranslatableError
from recjobs.runtime.urls import Url

_VARIABLES = ("GOOGLE_APPLICATION_CREDENTIALS",)
_UNTRANSLATABLE_NAMES = (
    "impersonation.service.account",
    "access.token.provider.impl",
    "service.account.private.key",
    "service.account.keyfile",
)


def create_filesystem(url: Url, configuration: HadoopConfiguration) -> tuple[AbstractFileSystem, str]:
    return GCSFileSystem(use_listings_cache=False, **get_options(url, configuration)), url.authority + url.path


def get_options(url: Url, configuration: HadoopConfiguration) -> dict[str, Any]:
    try:
        token = _get_token(configuration)
    except UntranslatableError as error:
        configuration.require_default_credentials(url.root, error, _VARIABLES)
        token = None
    options = {"token": token, "endpoint_url": configuration.get("fs.gs.storage.root.url").rstrip("/")}
    return {name: value for name, value in options.items() if value}


def _get_token(configuration: HadoopConfiguration) -> str | None:
    """Return the `token` option of gcsfs, or None for its default chain."""

    def get_property(name: str) -> str:
        return configuration.get(f"fs.gs.auth.{name}", f"google.cloud.auth.{name}")

    if name := next(filter(get_property, _UNTRANSLATABLE_NAMES), None):
        raise UntranslatableError(f"fs.gs.auth.{name}")
    key_path = get_property("service.account.json.keyfile")
    match get_property("type").upper() or ("SERVICE_ACCOUNT_JSON_KEYFILE" if key_path else "COMPUTE_ENGINE"):
        case "SERVICE_ACCOUNT_JSON_KEYFILE":
            if not os.path.isfile(key_path):
                raise UntranslatableError(f"the key file {key_path!r} of another machine")
            return key_path
        case "UNAUTHENTICATED":
            return "anon"
        case "APPLICATION_DEFAULT" | "COMPUTE_ENGINE":
            return None
        case auth_type:
            raise UntranslatableError(f"fs.gs.auth.type={auth_type}")
