"""The Parquet files that Spark committed to a directory.

Under Databricks' commit protocol, the files of a failed task stay visible to every reader but Spark. So the writer
stores Spark's own listing, and readers open only those files.
"""

import json

import pyarrow as pa
import pyarrow.parquet as pq

from recjobs.errors import RecjobsError
from recjobs.runtime import filesystem

FILE_LIST = "_files.json"


def save_file_list(directory: str, relative_paths: list[str]) -> None:
    filesystem.write_bytes(f"{directory}/{FILE_LIST}", json.dumps(sorted(relative_paths)).encode())


def list_files(directory: str) -> list[str]:
    """Return paths relative to `directory`. Format 1 stored no list, so its directories are listed."""
    try:
        return json.loads(filesystem.read_bytes(f"{directory}/{FILE_LIST}"))
    except FileNotFoundError:
        paths = filesystem.find_files(directory, (".parquet",))
        return [path for path in paths if not any(part.startswith(("_", ".")) for part in path.split("/"))]


def list_urls(directory: str, partition: str = "") -> list[str]:
    """`partition` is a subdirectory, such as `shard=3`."""
    urls = [
        f"{directory}/{path}" for path in list_files(directory) if not partition or path.startswith(f"{partition}/")
    ]
    if not urls:
        raise RecjobsError(f"The files of {directory}/{partition} were deleted. Rebuild them with recjobs run --cold.")
    return urls


def read_table(urls: list[str], columns: list[str] | None = None) -> pa.Table:
    file_systems, paths = zip(*map(filesystem.get_filesystem, urls), strict=True)
    return pq.read_table(list(paths), filesystem=file_systems[0], columns=columns, partitioning=None)
