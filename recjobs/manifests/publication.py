"""A publication's manifest: the state of the output after one commit to `recommendations`."""

from datetime import UTC, datetime
from typing import Literal, Self

from pydantic import BaseModel, Field

from recjobs.datasets.source_counts import SourceCounts
from recjobs.runtime import filesystem
from recjobs.sources.versions import SourceVersions
from recjobs.storage.delta_table import TableVersion

RETAINED_MANIFEST_COUNT = 1000  # of one run, besides its first


class PublicationManifest(BaseModel, frozen=True):
    """It is written before the commit, in the directory of its run."""

    run_id: str
    published_by: Literal["run", "refresh", "rollback"]
    sources: SourceVersions
    """The lists reflect at least these versions, so the next refresh starts from them."""
    source_counts: SourceCounts
    uncounted_row_count: int = 0
    """The rows that were appended to the events after `source_counts` was taken."""
    newest_event_us: int | None
    generated_at_us: int = 0
    """The largest `generated_at` in the table. With `run_id`, it identifies the manifest without Delta's log."""
    restore_points: list["RestorePoint"] = []
    """The last publication of each other run that a rollback can restore."""
    created_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    publication_id: str = Field(
        default_factory=lambda values: "{generated_at_us:020d}-{created_at:%Y%m%d%H%M%S%f}".format(**values)
    )

    def derive(self, **changes: object) -> Self:
        """Return the manifest of a new publication, which differs from this one by `changes`."""
        inherited = {name: value for name, value in self if name not in ("created_at", "publication_id")}
        return self.model_validate(inherited | changes)


class RestorePoint(BaseModel, frozen=True):
    manifest: PublicationManifest
    table_version: TableVersion


class PublicationLog:
    """The manifests of one run. Their ids sort by `generated_at_us`, and then by creation time."""

    def __init__(self, run_directory: str) -> None:
        self._directory = f"{run_directory}/publications"

    def list_ids(self) -> list[str]:
        return [name.removesuffix(".json") for name in filesystem.list_names(self._directory) if name.endswith(".json")]

    def load(self, publication_id: str) -> PublicationManifest | None:
        path = f"{self._directory}/{publication_id}.json"
        return PublicationManifest.model_validate_json(filesystem.read_bytes(path)) if filesystem.exists(path) else None

    def load_last(self) -> PublicationManifest | None:
        return self.load(ids[-1]) if (ids := self.list_ids()) else None

    def find(self, generated_at_us: int) -> PublicationManifest | None:
        """Return the newest manifest that describes rows with that largest `generated_at`, or else the run's first.

        Falling back is safe: a refresh from earlier source versions rescores a superset of the changed users.
        """
        ids = self.list_ids()
        if matches := [name for name in ids if name.startswith(f"{generated_at_us:020d}")]:
            return self.load(matches[-1])
        first = self.load(ids[0]) if ids else None
        return first if first and first.published_by == "run" else None

    def save(self, manifest: PublicationManifest) -> None:
        filesystem.write_bytes(f"{self._directory}/{manifest.publication_id}.json", manifest.model_dump_json().encode())

    def mark_complete(self, manifest: PublicationManifest) -> None:
        """Record that the publication's derived tables are written, and delete the oldest manifests."""
        filesystem.write_bytes(f"{self._directory}/{manifest.publication_id}.complete", b"")
        for name in set(self.list_ids()[1:-RETAINED_MANIFEST_COUNT]) - {manifest.publication_id}:
            filesystem.remove_path(f"{self._directory}/{name}.complete")
            filesystem.remove_path(f"{self._directory}/{name}.json")

    def is_complete(self, manifest: PublicationManifest) -> bool:
        return filesystem.exists(f"{self._directory}/{manifest.publication_id}.complete")
