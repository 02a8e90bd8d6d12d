"""Parses and qualifies paths as Hadoop does. No character of a path is special: `?`, `#` and `%` are literal."""

import os
import posixpath
import re
from typing import NamedTuple

from recjobs.errors import InputError
from recjobs.runtime.connectors.configuration import HadoopConfiguration

_URL = re.compile(r"([a-zA-Z][\w+.-]*):(?=/)(?://([^/]*))?(.*)", re.DOTALL)
_VOLUME_PATH = re.compile(r"/Volumes(/|$)")


class Url(NamedTuple):
    scheme: str
    authority: str
    path: str
    """Empty for the root, and otherwise with a leading slash and no trailing one."""

    @property
    def root(self) -> str:
        return f"{self.scheme}://{self.authority}"

    @property
    def is_volume(self) -> bool:
        """Whether this is in a Unity Catalog volume."""
        return self.scheme == "dbfs" and bool(_VOLUME_PATH.match(self.path))


def has_scheme(location: str) -> bool:
    return bool(_URL.match(location))


def resolve_url(location: str, configuration: HadoopConfiguration) -> Url:
    """Complete `location` with the default file system and the working directory."""
    default = _parse_url(configuration.default_filesystem)
    if not has_scheme(location):
        path = os.path.expanduser(location)
        if default.scheme == "file":
            return Url("file", "", os.path.abspath(path).rstrip("/"))
        if not path.startswith("/"):
            path = f"{_get_working_directory(location, default, configuration)}/{path}"
        return default._replace(path=_normalize_path(path))
    url = _parse_url(location)
    if url.scheme == "dbfs":  # which has no authority, so Databricks reads dbfs://a as dbfs:/a
        return Url("dbfs", "", _normalize_path(f"{url.authority}{url.path}"))
    if url.scheme == "file":
        if url.authority:
            raise InputError(f"{location} has the host {url.authority}. Write a local path as file:///absolute/path.")
        return url
    if not (authority := url.authority or (default.authority if url.scheme == default.scheme else "")):
        raise InputError(
            f"{location} has no host or bucket, and Spark's default file system is {configuration.default_filesystem}. "
            f"Write it as {url.scheme}://NAME/path."
        )
    return Url(url.scheme, authority, _normalize_path(url.path))


def qualify_path(location: str, configuration: HadoopConfiguration) -> str:
    """Return the canonical form of `location`.

    Manifests and load histories store these strings, so local and volume paths stay bare, and `file:` URLs unchanged.
    """
    url = resolve_url(location, configuration)
    if url.scheme == "file":
        return location.rstrip("/") if has_scheme(location) else url.path or "/"
    if url.scheme == "dbfs":
        is_bare = url.is_volume and configuration.default_filesystem.startswith("dbfs:")
        return url.path if is_bare else f"dbfs:{url.path or '/'}"
    return url.root + url.path


def _parse_url(location: str) -> Url:
    if not (match := _URL.match(location)):  # Hadoop's deprecated form of fs.defaultFS, host:port
        return Url("hdfs", location, "")
    return Url(match[1].lower(), match[2] or "", match[3].rstrip("/"))


def _normalize_path(path: str) -> str:
    return posixpath.normpath(f"/{path.lstrip('/')}").rstrip("/")


def _get_working_directory(location: str, default: Url, configuration: HadoopConfiguration) -> str:
    if default.scheme == "dbfs":
        raise InputError(f"Spark accepts no relative path on Databricks. Write {location} as /Volumes/... or a URL.")
    if default.scheme == "gs":
        return configuration.get("fs.gs.working.dir")
    return f"{configuration.get('dfs.user.home.dir.prefix') or '/user'}/{configuration.user}"
