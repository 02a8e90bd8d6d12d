"""The interface of an output table, and the inputs from which its rows are built."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar

import pandas as pd
from pydantic import BaseModel
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import DataType

from recjobs import options
from recjobs.config.schema import JobSettings
from recjobs.data.dataset import CatalogSnapshot, Fold
from recjobs.datasets.id_maps import IdMaps
from recjobs.datasets.manifest import DatasetManifest
from recjobs.datasets.rule_columns import apply_user_rules
from recjobs.errors import GateError
from recjobs.rank.model_bundle import ModelReference
from recjobs.runtime.arrow_batches import create_index_range, get_task_count
from recjobs.sources.change_set import ALL_USERS, ChangeSet
from recjobs.sources.snapshot import SourceSnapshot
from recjobs.storage.output_store import TableSpec, sort_by_user
from recjobs.train.spec import ModelsManifest


@dataclass(frozen=True)
class ScoringInputs:
    """A trained run, and the users to score with it. A batch run is the change set of all users."""

    sources: SourceSnapshot
    id_maps: IdMaps
    data: DatasetManifest
    models: ModelsManifest
    histories: DataFrame
    """The `histories` rows of the users of `changes`."""
    snapshot: CatalogSnapshot | None
    changes: ChangeSet = ALL_USERS
    max_items: int | None = None
    """Limits `select_items` to a sample, for the quality gate."""

    @property
    def settings(self) -> JobSettings:
        return self.sources.settings

    @property
    def item_type(self) -> DataType:
        return self.histories.select(F.get("item_ids", 0)).schema[0].dataType

    @property
    def file_count(self) -> int:
        """Of a table of all users. Each file is one task's work."""
        return get_task_count(self.data.profile.counts.users)

    @property
    def now_us(self) -> int:
        return self.snapshot.now_us if self.snapshot else self.data.dataset.split.ends_us[Fold.TEST]

    def get_model(self, name: str) -> ModelReference:
        return ModelReference(name, self.data.dataset, Fold.TEST, self.snapshot)

    def list_usable_models(self) -> list[str]:
        return [name for name in self.data.model_names if self.models.results[name].usable]

    def list_embedding_models(self) -> tuple[str, ...]:
        return list_embedding_models(self.settings, self.list_usable_models())

    def find_similarity_model(self) -> ModelReference | None:
        """Return the model that did best on validation, among those that define item similarity."""
        names = [name for name in self.list_usable_models() if self.settings.get_model_class(name).has_item_similarity]
        name = max(names, key=lambda name: self.models.results[name].validation_ndcg or 0, default=None)
        return self.get_model(name) if name else None

    def select_items(self) -> DataFrame:
        """Return the index of each item of the catalog."""
        item_count = max(self.data.dataset.item_count, self.snapshot.item_count if self.snapshot else 0)
        return create_index_range(self.sources.spark, min(item_count, self.max_items or item_count))

    def select_users(self) -> DataFrame:
        """Return the `histories` of the users who get a list, with the columns that the rules add."""
        rules = self.settings.rules
        users = apply_source_rules(self.histories, self.sources, self.id_maps, self.now_us)
        has_joins = rules.users or rules.blocked or rules.match or "popular_segment" in users.columns
        return sort_by_user(users, self.file_count) if has_joins else users

    def join_ids(self, rows: DataFrame, kind: str, index_column: str, id_column: str) -> DataFrame:
        """Add the ids of the `kind` indices in `index_column`. The rows of erased users are dropped."""
        ids = self.id_maps.read(kind).dropna()
        if self.data.id_map_output and kind == "user":  # that output may not have erased a user that this one has
            ids = ids.join(self.histories, "user_id", "left_semi")
        ids = ids.select(F.col(f"{kind}_index").alias(index_column), F.col(f"{kind}_id").alias(id_column))
        return rows.join(ids, index_column, "inner")


def list_embedding_models(settings: JobSettings, names: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name in names if settings.get_model_class(name).scores_by_vectors())


def apply_source_rules(users: DataFrame, sources: SourceSnapshot, id_maps: IdMaps, now_us: int) -> DataFrame:
    """Apply the rules on users to rows of `histories` or of shards, reading only the tables that those rules need."""
    rules = sources.settings.rules
    tables = {key: sources.read_table(key) for key in sources.list_rule_keys()}
    item_ids = id_maps.read("item") if rules.blocked else users
    return apply_user_rules(users, tables, item_ids, sources.settings, now_us)


class CheckResult(BaseModel, frozen=True):
    passed: bool
    text: str


@dataclass(frozen=True)
class GateSample:
    """What the quality gate shows a use case before the commit."""

    inputs: ScoringInputs
    """Restricted to the sampled users."""
    read_published: Callable[[TableSpec], DataFrame | None]
    """Returns the live rows of a table, of the sampled users if it has a `user_id`; None if nothing is published."""
    may_lose_coverage: bool
    """Whether measured quality or changed rules justify less varied rows."""


def require_valid_lists(name: str, rows: pd.DataFrame, keys: list[str], member: str) -> None:
    """Raise `GateError` unless each list of `rows`, identified by `keys`, has distinct members and no rank gaps."""
    rows = rows.sort_values([*keys, "rank"])
    gap_count = (rows["rank"] != rows.groupby(keys).cumcount() + 1).sum()
    duplicate_count, null_count = rows.duplicated([*keys, member]).sum(), rows.isna().sum().sum()
    if gap_count or duplicate_count or null_count:
        raise GateError(
            f"Quality gate failed: {gap_count} rank gaps, {duplicate_count} duplicate pairs and {null_count} null ids "
            f"in {len(rows):,} sampled rows of {name}. The recommendations table is unchanged."
        )


class RefreshMode(Enum):
    """What a refresh does to a table. A run or a rollback rewrites every table."""

    CHANGED_USERS = auto()
    """Replaces the rows of the changed users."""
    MERGED = auto()
    """Rewrites the table with `merge_rows`, for lists in which the changed users compete with the others."""
    ALWAYS = auto()
    """Rewrites the table."""
    WITH_ALL_USERS = auto()
    """Rewrites the table if it rescores all users, as after a change to the items table."""
    NEVER = auto()


class UseCase(ABC):
    table: ClassVar[TableSpec]
    refresh_mode: ClassVar[RefreshMode]
    Options: ClassVar[type[options.Options] | None] = None
    """If set, becomes the settings section that is named like the table."""

    def get_table(self, settings: JobSettings) -> TableSpec:
        """Return `table` with the key columns that `settings` choose, if it `has_custom_keys`."""
        return self.table

    def is_enabled(self, inputs: ScoringInputs) -> bool:
        """Return whether this run writes the table. If not, the rows of an earlier run are deleted."""
        return True

    @abstractmethod
    def build_rows(self, inputs: ScoringInputs) -> DataFrame:
        """Return the table's columns, except `run_id` and `generated_at`, which the publisher adds."""

    def merge_rows(self, inputs: ScoringInputs, live_rows: DataFrame) -> DataFrame | None:
        """For `RefreshMode.MERGED`: update `live_rows` by the changed users' `inputs`. None rescores all users."""
        raise NotImplementedError

    def check_rows(self, sample: GateSample) -> list[CheckResult]:
        """Return the table's quality checks. Raise `GateError` for a defect that `--force` must not override."""
        return []
