"""The local disk, and the mounts through which Python reaches Databricks' `dbfs:` paths."""

import os

from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from recjobs.errors import InputError
from recjobs.runtime.connectors.configuration import HadoopConfiguration
from recjobs.runtime.urls import Url

DBFS_MOUNT = "/dbfs"


def create_filesystem(url: Url, _: HadoopConfiguration) -> tuple[AbstractFileSystem, str]:
    if url.scheme == "file":
        return LocalFileSystem(), url.path or "/"
    mount = "/".join(url.path.split("/")[:5]) if url.is_volume else DBFS_MOUNT  # /Volumes/catalog/schema/volume
    if not os.path.isdir(mount):
        raise InputError(
            f"Python cannot access dbfs:{url.path}, because {mount} is not mounted on this machine. Run the command on "
            "Databricks, with a path in an existing volume: /Volumes/catalog/schema/volume/..."
        )
    return LocalFileSystem(), url.path if url.is_volume else DBFS_MOUNT + url.path
