"""The `histories` table, which holds the input of scoring. A run and a refresh can both update it."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from recjobs.config.schema import JobSettings
from recjobs.data.dataset import Fold
from recjobs.datasets import histories
from recjobs.datasets.profile import SourceProfile
from recjobs.runtime.concurrency import retry_on_conflict
from recjobs.sources import signals
from recjobs.sources.change_set import ALL_USERS, ChangeSet, detect_changes
from recjobs.sources.signals import SignalProfile
from recjobs.sources.snapshot import SourceSnapshot
from recjobs.sources.versions import SourceVersions
from recjobs.storage.delta_table import Commit
from recjobs.storage.lease import hold_lease
from recjobs.storage.output_store import USER_ID, OutputStore, TableSpec

HISTORIES = TableSpec(
    "histories",
    {
        **USER_ID,
        "user_index": "The user's index in user_ids",
        "item_ids": "The items of the user's newest events, oldest first",
        "item_indices": "Their indices in item_ids",
        "times": "Their times",
        "ratings": "Their ratings, or null if the log has none",
        "types": "Their event types, or null if the log has none",
        "weights": "Their weights, negative for a dislike; null if the log has no types, ratings or quantities",
        "seen_indices": "The index of every item that the user interacted with, sorted",
        "profile": "Hashes of the user's attributes",
        "values": "The revenue of the newest events, negative for a return; with columns.value",
        "purchases": "All purchases, full returns and dislikes, by item index and time; for buy_again and audiences",
    },
    keys=("user_id",),
    user_id_columns=("user_id",),
    optional_columns=("values", "purchases"),
)


@dataclass(frozen=True)
class HistoryWriter:
    """Writes the table while a run is prepared, and pauses the followers of the run in `live_directory` to do so."""

    output: OutputStore
    run_id: str
    live_directory: str | None
    find_versions: Callable[[str, Commit | None], SourceVersions | None]
    """Returns the source versions that the table reflects under a fingerprint, or None if it must be rebuilt."""

    def write(
        self,
        build_rows: Callable[[ChangeSet], DataFrame],
        sources: SourceSnapshot,
        file_count: int,
        fingerprint: str = "",
    ) -> int:
        """Write all users, or with a `fingerprint` only those who changed. Return the table's new version."""

        def attempt_commit() -> int:
            self.output.record_properties(HISTORIES)
            head = self.output[HISTORIES].get_head()
            start = self.find_versions(fingerprint, head) if fingerprint else None
            changes = (
                detect_changes([start], sources, self.live_directory) if start and self.live_directory else ALL_USERS
            )
            rows, metadata = changes.partition(build_rows(changes), file_count), {"run_id": self.run_id}
            return changes.commit(self.output, HISTORIES, rows, head, metadata, file_count).version

        with hold_lease(self.live_directory):
            return retry_on_conflict(attempt_commit)


def add_weights(events: DataFrame, settings: JobSettings, profile: SignalProfile) -> DataFrame:
    """Add `weight` and `is_purchase` to clean events, and a `fold` that holds none of them out."""
    events = signals.weigh_events(events, settings, profile)
    events = signals.net_returns(events) if settings.columns.quantity else events
    return events.withColumn("fold", F.lit(int(Fold.TEST)).cast("byte"))


@dataclass(frozen=True)
class HistoryBuilder:
    sources: SourceSnapshot
    user_ids: DataFrame
    item_ids: DataFrame
    with_purchases: bool

    def build_shard_rows(self, events: DataFrame, changes: ChangeSet = ALL_USERS) -> DataFrame:
        """Return the rows of the changed users. `events` must be weighted, and include all events of those users."""
        events, profiles = changes.filter(events).join(self.item_ids, "item_id", "inner"), self.sources.tokens["user"]
        rows = histories.aggregate_histories(events, self.sources.settings, self.with_purchases)
        return histories.add_profiles(rows, profiles and changes.filter(profiles), changes.filter(self.user_ids))

    def build_table_rows(self, events: DataFrame, changes: ChangeSet) -> DataFrame:
        return histories.to_table_rows(self.build_shard_rows(events, changes), self.sources.settings)


def get_history_fingerprint(
    settings: JobSettings,
    profile: SourceProfile,
    min_positive_rating: float | None,
    id_map_output: str | None,
    with_purchases: bool,
) -> str:
    """Return a value that is equal for two runs that build the same histories from the same source versions."""
    values = settings.model_dump(mode="json", include={"where", "as_of", "columns", "signals", "attributes", "history"})
    lookback_start = settings.lookback and profile.time_range_us[0]
    reads_purchases = with_purchases or settings.columns.quantity or settings.columns.value
    purchases = [with_purchases, profile.signals.min_purchase_weight if reads_purchases else None]
    parts = [values, lookback_start, not settings.users, min_positive_rating, id_map_output, purchases]
    return json.dumps(parts, sort_keys=True)
