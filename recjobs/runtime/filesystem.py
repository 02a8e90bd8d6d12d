"""File access on a local disk, HDFS or object storage, where a path means what it means to Spark."""

import os
import re
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from functools import partial
from importlib import import_module
from typing import Any

import fsspec

from recjobs.errors import InputError
from recjobs.runtime import urls
from recjobs.runtime.connectors.configuration import HadoopConfiguration

# The module in `recjobs.runtime.connectors` of each scheme. The extra that installs its client has the same name.
_CONNECTORS = {"file": "local", "dbfs": "local", "hdfs": "hdfs", "gs": "gcs"}
_CONNECTORS |= dict.fromkeys(("s3", "s3a", "s3n"), "s3") | dict.fromkeys(("abfs", "abfss", "wasb", "wasbs"), "azure")
_MARKER_SUFFIXES = ("/", "_$folder$")  # of the empty objects that represent directories in an object store

_configuration = HadoopConfiguration()


def set_configuration(configuration: HadoopConfiguration) -> None:
    global _configuration
    _configuration = configuration


def bind_configuration[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Wrap `function` to run in another process with this process's file system configuration."""
    return partial(_call_with_configuration, _configuration, function)


def _call_with_configuration[T](
    configuration: HadoopConfiguration, function: Callable[..., T], /, *args: Any, **kwargs: Any
) -> T:
    set_configuration(configuration)  # and not restored, since the result may be a lazy iterator
    return function(*args, **kwargs)


def to_absolute(path: str) -> str:
    """Return a form of `path` that Spark, the Python workers and the driver all resolve to the same location."""
    return urls.qualify_path(path, _configuration)


def to_client_url(path: str) -> str:
    """Return the URL of a file that Spark never accesses, so that a bare `path` is on this machine's disk."""
    return path if urls.has_scheme(path) else f"file://{os.path.abspath(os.path.expanduser(path))}"


def resolve_url(path: str) -> urls.Url:
    return urls.resolve_url(path, _configuration)


def get_filesystem(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the filesystem and the path of `url`. Listings are not cached, since other processes write there too."""
    resolved = resolve_url(url)
    if connector := _CONNECTORS.get(resolved.scheme):
        try:
            return import_module(f"recjobs.runtime.connectors.{connector}").create_filesystem(resolved, _configuration)
        except ImportError as error:
            raise InputError(f'Cannot access {url}: {error}. Run pip install "recjobs[{connector}]".') from None
    try:
        return fsspec.core.url_to_fs(resolved.root + resolved.path, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        schemes = ", ".join(sorted(_CONNECTORS))
        raise InputError(f"Cannot access {url}: {error}. The supported schemes are {schemes}.") from None


def is_local(url: str) -> bool:
    """Whether `url` is on a local disk or a mount, such as a Unity Catalog volume."""
    return _CONNECTORS.get(resolve_url(url).scheme) == "local"


def exists(url: str) -> bool:
    fs, path = get_filesystem(url)
    return fs.exists(path)


def escape_glob(path: str) -> str:
    """Escape `path` for Spark's file readers, which would otherwise expand it as a glob pattern."""
    return re.sub(r"([][{}*?\\])", r"\\\1", path)


def expand_glob(pattern: str) -> list[str]:
    """Return the URLs that match the absolute `pattern`. An existing path is not treated as a pattern."""
    fs, path = get_filesystem(pattern)
    if fs.exists(path):
        return [pattern]
    suffix = resolve_url(pattern).path  # what precedes it differs between a URL and the file system's path
    return [pattern.removesuffix(suffix) + match.removeprefix(path.removesuffix(suffix)) for match in fs.glob(path)]


def list_names(directory: str) -> list[str]:
    """Return the sorted names of the entries in `directory`, or `[]` if it does not exist. A file lists itself."""
    fs, path = get_filesystem(directory)
    try:
        entries = fs.ls(path, detail=False)
    except (FileNotFoundError, NotADirectoryError):
        return []
    if entries == [path] and fs.isfile(path):
        return [os.path.basename(path)]
    children = {entry.rstrip("/") for entry in entries if not entry.endswith("_$folder$")} - {path}  # without markers
    return sorted(map(os.path.basename, children))


def describe_files(url: str) -> dict[str, dict[str, Any]]:
    """Return fsspec's info of the files at any depth of `url`, keyed by their URLs without the prefix `url`."""
    fs, path = get_filesystem(url)
    infos = fs.find(path, detail=True).items()
    files = ((name, info) for name, info in infos if info["type"] != "directory")
    return {name.removeprefix(path): info for name, info in files if not name.endswith(_MARKER_SUFFIXES)}


def find_files(directory: str, suffixes: tuple[str, ...]) -> list[str]:
    """Return the relative paths of the files at any depth of `directory` that end with one of `suffixes`."""
    return [name.removeprefix("/") for name in describe_files(directory) if name.endswith(suffixes)]


def get_modification_times(directory: str, relative_paths: Iterable[str]) -> dict[str, int]:
    """Return each file's time in microseconds since the epoch. A file that no longer exists is left out."""
    infos = describe_files(directory)
    return {path: _get_modification_time(info) for path in relative_paths if (info := infos.get(f"/{path}"))}


def _get_modification_time(info: dict[str, Any]) -> int:
    time = next(info[key] for key in ("mtime", "LastModified", "last_modified") if key in info)
    return round(1e6 * (time.timestamp() if isinstance(time, datetime) else time))


def read_bytes(url: str) -> bytes:
    fs, path = get_filesystem(url)
    return fs.cat_file(path)


def write_bytes(url: str, content: bytes) -> None:
    """Write atomically: a reader never sees a partial file."""
    fs, path = get_filesystem(url)
    if not is_local(url) and "hdfs" not in fs.protocol:  # an upload to object storage is already atomic
        return fs.pipe_file(path, content)
    fs.makedirs(os.path.dirname(path), exist_ok=True)
    temp_path = f"{path}.{uuid.uuid4().hex}"
    fs.pipe_file(temp_path, content)
    (os.replace if is_local(url) else fs.mv)(temp_path, path)


def copy_directory(source: str, destination: str) -> None:
    for suffix in describe_files(source):
        write_bytes(destination + suffix, read_bytes(source + suffix))


def remove_path(url: str) -> None:
    fs, path = get_filesystem(url)
    with suppress(FileNotFoundError):  # another job may remove it concurrently
        if fs.exists(path):
            fs.rm(path, recursive=True)
