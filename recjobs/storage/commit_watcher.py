"""Detects new commits by reading two known files of a Delta log. Listing is slow on object storage, and is billed."""

from recjobs.runtime import filesystem
from recjobs.storage.delta_table import DeltaTable, is_path

_PREFIX_BYTES = 256  # a commit starts with its timestamp, which tells it from that of a recreated table


class CommitWatcher:
    """A hint for polling, which may miss a commit that a catalog has not yet written to the log."""

    def __init__(self, table: DeltaTable) -> None:
        self._table = table
        self._directory: str | None = None
        self._version, self._commit = -1, b""
        self.is_supported = True
        """False if only Spark can read the log, as for a managed table in Unity Catalog."""
        self._find_latest_commit()

    def poll(self) -> bool:
        """Return whether the table has changed since the last call, or since this watcher was created."""
        if self._directory is None or not self.is_supported:
            return False
        if self._version >= 0 and self._read_commit(self._version) != self._commit:
            self._find_latest_commit()
            return True
        previous_version = self._version
        while commit := self._read_commit(self._version + 1):
            self._version, self._commit = self._version + 1, commit
        return self._version > previous_version

    def _find_latest_commit(self) -> None:
        try:
            if is_path(self._table.location) or self._table.exists():
                self._directory = f"{self._table.get_directory()}/_delta_log"
                names = [name.removesuffix(".json") for name in filesystem.list_names(self._directory)]
                self._version = max(map(int, filter(str.isdigit, names)), default=-1)
                self._commit = self._read_commit(self._version)
                self.is_supported = is_path(self._table.location) or bool(self._commit)
        except Exception:  # each storage client has its own errors for missing credentials
            self.is_supported = False

    def _read_commit(self, version: int) -> bytes:
        fs, path = filesystem.get_filesystem(f"{self._directory}/{version:020d}.json")
        try:
            return fs.cat_file(path, start=0, end=_PREFIX_BYTES)
        except FileNotFoundError:
            return b""
