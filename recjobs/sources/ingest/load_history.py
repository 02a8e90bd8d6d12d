"""The table's record of the files that it has loaded, and the selection of the files that have new rows.

Each load writes its records to the metadata of the commit that appends its rows, and then copies them to a table
property, which outlives the rows and Delta's log. If it crashes in between, the next load makes the copy.
"""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from operator import attrgetter
from typing import NamedTuple

from pyspark.sql import DataFrame, Row

from recjobs.errors import InputError
from recjobs.sources.ingest.source_files import COMPRESSION_SUFFIX, Content, SourceFile
from recjobs.storage.delta_table import Commit, DeltaTable

SOURCE_COLUMN = "_source"  # the `SourceFile.identity` of each row's file
METADATA_KEY = "ingest"  # in a commit's metadata: the table property that records the commit's files
_PROPERTY_PREFIX = "recjobs.ingest."
_PATH_DIGITS, _CONTENT_DIGITS = 16, 32
_HASH_THREAD_COUNT = 8


class FileRecord(NamedTuple):
    """One version of a file. Paths are hashed too, since they may contain a user's id."""

    path_hash: str  # of the URL without its compression suffix; "" for a copy, whose path is free for other content
    stat_hash: str  # of the URL, size and modification time
    content_hash: str
    length: int

    @classmethod
    def create(cls, url: str, size: int, modified: str, content: Content) -> "FileRecord":
        return cls(_hash_path(url), _hash_stat(url, size, modified), content.sha256[:_CONTENT_DIGITS], content.length)

    @classmethod
    def from_file(cls, file: SourceFile) -> "FileRecord":
        return cls.create(file.url, file.size, file.modified, file.content)


class NewFile(NamedTuple):
    file: SourceFile
    loaded: FileRecord | None = None  # the version that this file extends
    identity: Row | None = None  # the `SOURCE_COLUMN` of that version's rows, unless all were deleted


@dataclass
class LoadHistory:
    properties: dict[str, str] = field(default_factory=dict)
    """The records of each load, by a property name that sorts in load order."""
    identities: list[Row] = field(default_factory=list)
    """The distinct values of `SOURCE_COLUMN` in the table."""
    copies: list[FileRecord] = field(default_factory=list)
    """Skipped files that had to be hashed. The next load records them, so that they are not hashed again."""

    def get_records(self) -> list[FileRecord]:
        entries = (entry.split(":") for _, value in sorted(self.properties.items()) for entry in value.split())
        return [FileRecord(path, stat, content, int(length)) for path, stat, content, length in entries]

    def add_records(self, records: list[FileRecord]) -> dict[str, str]:
        """Return the new property. It is hexadecimal, so Spark's redaction of secrets never matches it."""
        number = int(max(self.properties, default="0").removeprefix(_PROPERTY_PREFIX)) + 1
        value = " ".join(":".join(map(str, record)) for record in records)
        self.properties |= (new_property := {f"{_PROPERTY_PREFIX}{number:08d}": value})
        return new_property

    def add_files(self, files: Iterable[SourceFile]) -> dict[str, str]:
        """Like `add_records`, for the files of a load and the copies of loaded content."""
        records = sorted(map(FileRecord.from_file, files), key=attrgetter("length"))
        content_hashes = {record.content_hash for record in (*self.get_records(), *records)}
        return self.add_records(records + [copy for copy in self.copies if copy.content_hash in content_hashes])

    def select_new_files(self, files: list[SourceFile]) -> list[NewFile]:
        """Files are identified by content, so one that was touched, moved, copied or compressed is not new."""
        records = self.get_records()
        stat_hashes = {record.stat_hash for record in records}
        content_hashes = {record.content_hash for record in records}
        content_hashes |= {identity.sha256[:_CONTENT_DIGITS] for identity in self.identities}
        latest_records = {record.path_hash: record for record in records}
        identities = {_hash_stat(row.path, row.size, row.modified): row for row in self.identities}
        paths_with_rows = {identity.path for identity in self.identities}
        files = [file for file in files if _hash_stat(file.url, file.size, file.modified) not in stat_hashes]
        with ThreadPoolExecutor(_HASH_THREAD_COUNT) as pool:
            list(pool.map(attrgetter("content", "sha256"), files))

        new_files, changed_urls = [], []
        for file in sorted(files, key=lambda file: file.content.length):  # a file precedes its extensions
            record = FileRecord.from_file(file)
            loaded = latest_records.get(record.path_hash)
            if {record.content_hash, file.sha256[:_CONTENT_DIGITS]} & content_hashes:
                self.copies.append(record._replace(path_hash=""))
                continue
            if loaded and _extends(file, loaded):
                new_files.append(NewFile(file, loaded, identities.get(loaded.stat_hash)))
            elif file.url in paths_with_rows:
                changed_urls.append(file.url)
            elif record.length:
                new_files.append(NewFile(file))
            content_hashes.add(record.content_hash)
            latest_records[record.path_hash] = record
        if changed_urls:
            raise InputError(
                f"Changed since it was loaded: {', '.join(changed_urls[:5])}{', ...' * (len(changed_urls) > 5)}. "
                "Nothing was loaded. A loaded file may only grow at its end. Restore the file, or to load all of it "
                "again, first delete its rows from the table (WHERE _source.path = '...')."
            )
        return sorted(new_files, key=lambda new_file: new_file.file.url)


def recover_history(table: DeltaTable, head: Commit, snapshot: DataFrame, files: list[SourceFile]) -> LoadHistory:
    """Read the history, and store the records that a crashed load or a release without the properties omitted."""
    stored = {key: value for key, value in table.get_properties().items() if key.startswith(_PROPERTY_PREFIX)}
    history = LoadHistory(stored | head.metadata.get(METADATA_KEY, {}), _list_identities(snapshot))
    identities = history.identities
    if not history.properties and SOURCE_COLUMN in snapshot.columns:
        identities = [*_list_deleted_identities(table), *identities]
    stat_hashes = {record.stat_hash for record in history.get_records()}
    compressed_files = {(file.url, file.size, file.modified): file for file in files if file.is_compressed}
    missing = {}
    for url, size, modified, sha256 in map(attrgetter("path", "size", "modified", "sha256"), identities):
        if (stat_hash := _hash_stat(url, size, modified)) not in stat_hashes:
            file = compressed_files.get((url, size, modified))
            missing[stat_hash] = FileRecord.create(url, size, modified, file.content if file else Content(size, sha256))
    if missing:
        current_hashes = {_hash_stat(row.path, row.size, row.modified) for row in history.identities}
        history.add_records(sorted(missing.values(), key=lambda row: (row.stat_hash in current_hashes, row.length)))
    if history.properties != stored:
        table.set_properties(history.properties)
    return history


def _list_identities(rows: DataFrame) -> list[Row]:
    if SOURCE_COLUMN not in rows.columns:
        return []
    return rows.select(f"{SOURCE_COLUMN}.*").distinct().dropna().collect()  # null in rows that others inserted


def _list_deleted_identities(table: DeltaTable) -> list[Row]:
    """Return the files of the versions that precede a deletion, as far as VACUUM has kept those versions."""
    identities = []
    commits = takewhile(lambda commit: commit.operation != "RESTORE", table.get_history(1000))
    for commit, previous in pairwise(commits):
        if commit.operation in ("DELETE", "MERGE") and previous.operation != commit.operation:
            with suppress(Exception):  # the error of a vacuumed version differs between Spark's clients
                identities += _list_identities(table.read(previous.version))
    return identities


def _extends(file: SourceFile, loaded: FileRecord) -> bool:
    is_longer = file.format != "parquet" and file.content.length > loaded.length > 0
    return is_longer and file.hash_content(loaded.length).sha256.startswith(loaded.content_hash)


def _hash_path(url: str) -> str:
    return hashlib.sha256(COMPRESSION_SUFFIX.sub("", url).encode()).hexdigest()[:_PATH_DIGITS]


def _hash_stat(url: str, size: int, modified: str) -> str:
    return hashlib.sha256(f"{url} {size} {modified}".encode()).hexdigest()[:_PATH_DIGITS]
