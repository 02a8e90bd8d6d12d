"""The part of a Hadoop configuration that determines what a path means, and who accesses it."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache

from recjobs.errors import InputError
from recjobs.runtime.logs import logger

DEFAULT_CREDENTIALS_KEY = "recjobs.fs.default.credentials"
KEY_PATTERN = (
    r"^(fs\.(defaultFS$|s3[an]?\.|azure\.|gs\.)|google\.cloud\.auth\.|recjobs\.fs\."
    r"|dfs\.(ha\.namenodes\.|namenode\.(https?|rpc)-address|http\.policy$|user\.home\.)"
    r"|hadoop\.security\.(authentication|credential\.provider\.path)$)"
)
"""Matches the properties that the connectors read, in both Java's and Python's syntax."""
_REDACTED_VALUE = re.compile(r"\*+\(redacted\)|\[REDACTED\]|\{\{secrets/.*")


class UntranslatableError(Exception):
    """Hadoop authenticates in a way that Python cannot. The message names the property, and never a secret."""


@dataclass(frozen=True)
class HadoopConfiguration:
    properties: Mapping[str, str] = field(default_factory=dict, repr=False)  # includes secrets
    user: str = ""

    @property
    def default_filesystem(self) -> str:
        return self.get("fs.defaultFS") or "file:///"

    def get(self, *keys: str) -> str:
        """Return the value of the first of `keys` that is set, or ""."""
        for key in keys:
            if value := self.properties.get(key, "").strip():
                if _REDACTED_VALUE.fullmatch(value):
                    raise UntranslatableError(f"a value of {key} that the Spark server does not reveal")
                return value
        return ""

    def require_no_keystore(self) -> None:
        """Call this if the properties have no credentials, which may then be in a keystore that only Hadoop reads."""
        if self.get(key := "hadoop.security.credential.provider.path"):
            raise UntranslatableError(f"the keystore in {key}")

    def require_default_credentials(self, root_url: str, error: UntranslatableError, variables: Iterable[str]) -> None:
        """Raise `InputError` unless the user chose Python's own credentials, by property or in one of `variables`."""
        problem = f"Spark accesses {root_url} with {error}, which Python cannot use."
        if self.get(DEFAULT_CREDENTIALS_KEY).lower() == "true":
            return
        if variable := next(filter(os.environ.get, variables), None):
            return _warn_once(f"{problem} Python uses {variable} instead.")
        raise InputError(
            f"{problem} Give Python credentials in {' or '.join(variables)}, on the driver and the executors, or set "
            f"spark.hadoop.{DEFAULT_CREDENTIALS_KEY}=true to let it use the identity of the machine."
        ) from None


def get_class_name(qualified_name: str) -> str:
    """Strip the Java package, which vendors relocate."""
    return qualified_name.strip().rpartition(".")[2]


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)
