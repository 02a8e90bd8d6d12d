"""Chooses the client for HDFS, and finds the HTTP addresses of its NameNodes."""

import os
import re
from pathlib import Path

from fsspec import AbstractFileSystem
from fsspec.implementations.arrow import HadoopFileSystem

from recjobs.errors import InputError
from recjobs.runtime.connectors.configuration import HadoopConfiguration
from recjobs.runtime.connectors.webhdfs import WebHdfsFileSystem
from recjobs.runtime.urls import Url

_DEFAULT_PORTS = {"http": "9870", "https": "9871"}


def create_filesystem(url: Url, configuration: HadoopConfiguration) -> tuple[AbstractFileSystem, str]:
    """Prefer WebHDFS: libhdfs starts a JVM in every Python worker, and replaces a file by deleting it first."""
    if configuration.get("hadoop.security.authentication").lower() != "kerberos":
        webhdfs = WebHdfsFileSystem(get_http_addresses(url, configuration), configuration.user)
        if not _has_libhdfs() or webhdfs.is_reachable:
            return webhdfs, url.path or "/"
    elif not _has_libhdfs():
        raise InputError(
            f"{url.root} uses Kerberos, for which Python needs libhdfs. On the driver and the executors, set "
            "HADOOP_HOME to a Hadoop installation with lib/native/libhdfs.so, or ARROW_LIBHDFS_DIR to its directory."
        )
    host, port = _split_address(url.authority)
    return HadoopFileSystem(host, int(port or 0)), url.path or "/"


def get_http_addresses(url: Url, configuration: HadoopConfiguration) -> tuple[str, ...]:
    """Return the address of each NameNode of `url`, whose authority is a host or a name service."""
    scheme = "https" if configuration.get("dfs.http.policy").upper() == "HTTPS_ONLY" else "http"
    name = _split_address(url.authority)[0]
    namenodes = re.findall(r"[^,\s]+", configuration.get(f"dfs.ha.namenodes.{name}"))
    addresses = []
    for suffix in [f".{name}.{namenode}" for namenode in namenodes] or [f".{name}"]:
        rpc_host = _split_address(configuration.get(f"dfs.namenode.rpc-address{suffix}"))[0] or name
        host, port = _split_address(configuration.get(key := f"dfs.namenode.{scheme}-address{suffix}"))
        if not host:
            host, port = _split_address(configuration.get(key.removesuffix(suffix)))
            if host not in (rpc_host, "0.0.0.0") and url.root != configuration.default_filesystem.rstrip("/"):
                host, port = "", ""  # the address of another cluster
        host = rpc_host if host in ("", "0.0.0.0") else host
        addresses.append(f"{scheme}://{host}:{port or _DEFAULT_PORTS[scheme]}")
    return tuple(addresses)


def _split_address(address: str) -> tuple[str, str]:
    host, _, port = address.rpartition(":")
    return (host, port) if port.isdigit() else (address, "")


def _has_libhdfs() -> bool:
    """Whether it is in one of the directories that pyarrow searches."""
    home = os.environ.get("HADOOP_HOME")
    directories = filter(None, (os.environ.get("ARROW_LIBHDFS_DIR"), home, home and f"{home}/lib/native"))
    return any(any(Path(directory).glob("libhdfs.*")) for directory in directories)
