"""List the input files, and read their bytes."""

import hashlib
import io
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any, NamedTuple

from recjobs.errors import InputError
from recjobs.runtime import filesystem
from recjobs.runtime.logs import logger

_FORMATS = dict.fromkeys(("csv", "tsv", "psv", "tab", "txt", "dat", "data"), "csv") | {"parquet": "parquet"}
_FORMATS |= dict.fromkeys(("json", "jsonl", "ndjson"), "json")
_UNSUPPORTED_EXTENSIONS = ("xls", "xlsx", "ods", "zip", "tar", "tgz", "7z", "xz", "zst", "avro", "orc")

_CHUNK_BYTES = 1 << 20
COMPRESSION_SUFFIX = re.compile(r"\.(gz|bz2)$", re.IGNORECASE)
ENCODING_ERROR = "is not {} text. Pass its encoding, such as --encoding cp1252, latin-1 or utf-16"


class Content(NamedTuple):
    """The length and the hash of decompressed bytes."""

    length: int
    sha256: str


@dataclass(frozen=True)
class SourceFile:
    url: str
    format: str
    size: int
    modified: str
    partition_root: str | None
    """The directory below which `key=value` directories are partition columns."""

    @property
    def is_compressed(self) -> bool:
        return self.format != "parquet" and bool(COMPRESSION_SUFFIX.search(self.url))

    def open(self, compression: str | None = None) -> IO[bytes]:
        file_system, path = filesystem.get_filesystem(self.url)
        return file_system.open(path, compression=compression)

    @contextmanager
    def open_content(self, length: int | None = None) -> Iterator[io.BufferedReader]:
        """Open the first `length` decompressed bytes. By default, only bytes appended since the listing are omitted."""
        length = self.size if length is None and not self.is_compressed else length
        try:
            with self.open("infer" if self.is_compressed else None) as stream:
                yield io.BufferedReader(_PrefixReader(stream, length), _CHUNK_BYTES)
        except (OSError, EOFError, zlib.error) as error:
            remedy = " It is truncated or corrupt: copy it again, or remove it." if self.is_compressed else ""
            raise InputError(f"Cannot read {self.url}: {error}.{remedy}") from None

    def hash_content(self, length: int | None = None) -> Content:
        digest, byte_count = hashlib.sha256(), 0
        with self.open_content(length) as stream:
            while chunk := stream.read(_CHUNK_BYTES):
                digest.update(chunk)
                byte_count += len(chunk)
        return Content(byte_count, digest.hexdigest())

    @cached_property
    def content(self) -> Content:
        return self.hash_content()

    @cached_property
    def sha256(self) -> str:
        """The hash of the stored bytes, which differs from that of `content` if they are compressed."""
        if not self.is_compressed:
            return self.content.sha256
        with self.open() as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]

    @property
    def identity(self) -> dict[str, Any]:
        return {"path": self.url, "size": self.size, "modified": self.modified, "sha256": self.sha256}


class _PrefixReader(io.RawIOBase):
    """The first `length` bytes of `stream`, or all of them if `length` is None."""

    def __init__(self, stream: IO[bytes], length: int | None) -> None:
        self._stream, self._remaining = stream, sys.maxsize if length is None else length

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._stream.read(min(len(buffer), self._remaining))
        buffer[: len(chunk)] = chunk
        self._remaining -= len(chunk)
        return len(chunk)


def list_files(patterns: Iterable[str]) -> list[SourceFile]:
    """Expand files, directories and globs, sorted by URL. An explicit file with an unknown extension is CSV."""
    files: dict[str, SourceFile] = {}
    for pattern in map(filesystem.to_absolute, patterns):
        file_count = 0
        for match in filesystem.expand_glob(pattern):
            for relative_path, info in filesystem.describe_files(match).items():
                url = match + relative_path
                if "/_delta_log/" in relative_path:
                    raise InputError(f"{match} contains a Delta table. Pass it directly to recjobs run.")
                if re.search(r"/[._]", relative_path):  # hidden
                    continue
                extension = COMPRESSION_SUFFIX.sub("", url.lower()).rpartition(".")[2]
                if extension not in _FORMATS and (url != pattern or extension in _UNSUPPORTED_EXTENSIONS):
                    logger.warning(f"Skipped {url}: its extension is not one of {', '.join(_FORMATS)}")
                    continue
                file_system, path = filesystem.get_filesystem(url)
                modified = str(file_system.modified(path))  # the listing's time may have another precision
                partition_root = match if re.search(r"=.*/", relative_path) else None
                files[url] = SourceFile(url, _FORMATS.get(extension, "csv"), info["size"], modified, partition_root)
                file_count += 1
        if not file_count:
            raise InputError(f"Found no CSV, Parquet or JSON Lines file at {pattern}. Check the path, or save as CSV.")
    return [files[url] for url in sorted(files)]


def get_current_size(file: SourceFile) -> int:
    file_system, path = filesystem.get_filesystem(file.url)
    return file_system.size(path)
