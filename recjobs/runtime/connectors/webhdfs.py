"""A client of HDFS's REST API. Unlike fsspec's, it fails over between NameNodes and replaces a file atomically."""

import json
import time
from collections import deque
from datetime import UTC, datetime
from functools import cached_property
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import quote, urlencode
from urllib.request import ProxyHandler, Request, build_opener

from fsspec import AbstractFileSystem
from fsspec.spec import AbstractBufferedFile

from recjobs.errors import InputError

RETRY_DELAYS_SECONDS = (0, 0.5, 1, 2, 4, 8, 16)  # a failover leaves no NameNode active for several seconds
_TIMEOUT_SECONDS = 60
_RETRIABLE_EXCEPTIONS = ("StandbyException", "RetriableException", "ObserverRetryOnActiveException")
_ERROR_TYPES = {
    "FileNotFoundException": FileNotFoundError,
    "AccessControlException": PermissionError,
    "SecurityException": PermissionError,
} | dict.fromkeys(_RETRIABLE_EXCEPTIONS, ConnectionError)
_OPENER = build_opener(ProxyHandler({}))  # Hadoop ignores http_proxy too


class WebHdfsFileSystem(AbstractFileSystem):
    protocol = "hdfs"
    root_marker = "/"

    def __init__(self, addresses: tuple[str, ...], user: str) -> None:
        super().__init__(use_listings_cache=False)
        self._addresses, self._user = deque(addresses), user  # the NameNode that answered last comes first

    @cached_property
    def is_reachable(self) -> bool:
        try:
            self._call_namenode("GET", "GETFILESTATUS", "/", {})
        except OSError:
            return False
        return True

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return _to_info(path, json.loads(self._call("GET", "GETFILESTATUS", path))["FileStatus"])

    def exists(self, path: str, **_: Any) -> bool:
        """Unlike the inherited method, this does not mistake a failed request for a missing file."""
        try:
            self.info(path)
        except FileNotFoundError:
            return False
        return True

    def modified(self, path: str) -> datetime:
        return self.info(path)["mtime"]

    def ls(self, path: str, detail: bool = True, **_: Any) -> list:
        statuses = json.loads(self._call("GET", "LISTSTATUS", path))["FileStatuses"]["FileStatus"]
        infos = [_to_info(f"{path.rstrip('/')}/{status['pathSuffix']}".rstrip("/"), status) for status in statuses]
        return infos if detail else [info["name"] for info in infos]

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        extent = {"offset": start or 0} | ({} if end is None else {"length": end - (start or 0)})
        return self._call("GET", "OPEN", path, **extent)

    def pipe_file(self, path: str, value: bytes, **_: Any) -> None:
        location = json.loads(self._call("PUT", "CREATE", path, overwrite="true", noredirect="true"))["Location"]
        _send_request(Request(location, value, {"Content-Type": "application/octet-stream"}, method="PUT"))

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        self._call("PUT", "MKDIRS", path)

    def mv(self, path1: str, path2: str, **_: Any) -> None:
        self._call("PUT", "RENAME", path1, destination=path2, renameoptions="OVERWRITE")

    def rm(self, path: str, recursive: bool = False, **_: Any) -> None:
        self._call("DELETE", "DELETE", path, recursive=str(recursive).lower())

    def _open(self, path: str, mode: str = "rb", **options: Any) -> AbstractBufferedFile:
        return _WebHdfsFile(self, path, mode, **options)

    def _call(self, method: str, operation: str, path: str, **parameters: Any) -> bytes:
        for delay_seconds in RETRY_DELAYS_SECONDS:
            time.sleep(delay_seconds)
            try:
                return self._call_namenode(method, operation, path, parameters)
            except ConnectionError as error:
                cause = error
        raise InputError(
            f"Python cannot reach HDFS through WebHDFS at {', '.join(self._addresses)}: {cause}. Set "
            "spark.hadoop.dfs.namenode.http-address, or set HADOOP_HOME to a Hadoop installation that has libhdfs."
        )

    def _call_namenode(self, method: str, operation: str, path: str, parameters: dict[str, Any]) -> bytes:
        """Try each NameNode once. Raise `ConnectionError` if none is active."""
        query = urlencode({"op": operation} | ({"user.name": self._user} if self._user else {}) | parameters)
        for _ in range(len(self._addresses)):
            try:
                return _send_request(Request(f"{self._addresses[0]}/webhdfs/v1{quote(path)}?{query}", method=method))
            except ConnectionError as error:
                cause = error
                self._addresses.rotate(-1)
        raise cause


class _WebHdfsFile(AbstractBufferedFile):
    def _fetch_range(self, start: int, end: int) -> bytes:
        return self.fs.cat_file(self.path, start, end) if start < (end := min(end, self.size)) else b""


def _send_request(request: Request) -> bytes:
    try:
        with _OPENER.open(request, timeout=_TIMEOUT_SECONDS) as response:
            return response.read()
    except HTTPError as error:
        with error:
            raise _translate_error(error) from None
    except (URLError, TimeoutError) as error:
        raise ConnectionError(getattr(error, "reason", error)) from None


def _translate_error(error: HTTPError) -> OSError:
    try:
        remote = json.load(error)["RemoteException"]
    except (ValueError, KeyError):  # not a response of WebHDFS
        return ConnectionError(str(error))
    return _ERROR_TYPES.get(remote["exception"], OSError)(str(remote.get("message")).partition("\n")[0])


def _to_info(path: str, status: dict[str, Any]) -> dict[str, Any]:
    modified = datetime.fromtimestamp(status["modificationTime"] / 1000, UTC)
    return {"name": path, "type": status["type"].lower(), "size": status["length"], "mtime": modified}
