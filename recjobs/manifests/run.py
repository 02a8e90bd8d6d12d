"""A run's manifest: one frozen record for each completed stage, each in a file of the run's directory."""

import json
import re
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import chain
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from recjobs.data.dataset import Dataset
from recjobs.datasets.manifest import DatasetManifest
from recjobs.datasets.profile import SourceProfile
from recjobs.metrics import Metric
from recjobs.migrations.keys import FORMAT
from recjobs.runtime import filesystem
from recjobs.settings import Settings, require_unchanged
from recjobs.sources.versions import SourceVersions
from recjobs.train.spec import ModelsManifest
from recjobs.use_cases.base import CheckResult

RUN_ID_PATTERN = re.compile(r"\d{8}-\d{6}-\d{3}-[0-9a-f]{6}")
RECORD_FILES = {"spec": "run.json"} | {
    name: f"{name}.json" for name in ("data", "models", "evaluation", "gate", "result")
}


class RunSpec(BaseModel, frozen=True):
    format: int = FORMAT
    recjobs_version: str = version("recjobs")
    started_at: datetime = Field(default_factory=lambda: datetime.now(UTC))
    run_id: str = Field(
        default_factory=lambda spec: f"{spec['started_at']:%Y%m%d-%H%M%S-%f}"[:-3] + f"-{uuid.uuid4().hex[:6]}"
    )
    output: str
    settings: Settings
    sources: SourceVersions
    mode: Literal["publish", "dry run", "evaluate"] = "publish"
    """Only a run of the first mode writes the output's tables, and can be resumed."""
    erasure_count: int = 0
    """The rows of the `erasures` table when the run started."""
    purge_count: int = 0
    """Those with `purged` when its models were trained. A model with a lower count may have learned a purged user."""
    origin: tuple[str, str] | None = None
    """For a promoted run, the id of the run that trained its models, and that run's output."""

    @property
    def fingerprint(self) -> str:
        """Equal for two runs that would publish the same lists."""
        sources = {name: source.model_dump() for name, source in self.sources.items()}
        values = [self.recjobs_version, self.origin, self.erasure_count, self.settings.flatten() | sources]
        return json.dumps(values, sort_keys=True)


class EvaluationManifest(BaseModel, frozen=True):
    metrics: list[Metric]
    use_cases: dict[str, list[Metric]] = {}
    """By table, for those with a model of their own: its metrics, and then its baseline's."""
    in_sample_ndcg: Metric | None = None
    """A warm run's NDCG on the events that it has just learned. Only the gate reads it, and it is never reported."""
    seconds: float = 0


class GateResult(BaseModel, frozen=True):
    checks: list[CheckResult]
    previous_run_id: str | None = None
    """The run that was live."""
    seconds: float = 0

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


class PublishResult(BaseModel, frozen=True):
    counts: dict[str, int]
    """Of lists and rows, under their names in the `runs` table."""
    seconds: float = 0


class RunManifest(BaseModel, frozen=True):
    """A stage is complete when its record exists."""

    directory: str
    spec: RunSpec
    unfinished_profile: SourceProfile | None = None
    """Until `data` exists, for the report of a failed preparation. It is not stored."""
    data: DatasetManifest | None = None
    models: ModelsManifest | None = None
    evaluation: EvaluationManifest | None = None
    gate: GateResult | None = None
    result: PublishResult | None = None

    def add(self, **records: BaseModel) -> Self:
        """Return a copy that has these records, without storing them."""
        return self.model_copy(update=records)

    def save(self, **records: BaseModel) -> Self:
        """Store these records in order, and return a copy that has them."""
        for name, record in records.items():
            filesystem.write_bytes(f"{self.directory}/{RECORD_FILES[name]}", record.model_dump_json(indent=1).encode())
        return self.add(**records)

    def require_data(self) -> DatasetManifest:
        assert self.data, f"run {self.run_id} is not prepared"
        return self.data

    def require_models(self) -> ModelsManifest:
        assert self.models, f"run {self.run_id} is not trained"
        return self.models

    def get_ndcg(self, model: str | None = None) -> Metric | None:
        """Return the first NDCG of `model`, by default of the published one."""
        return next((one for one in self.metrics if (one.model, one.metric) == (model or self.model, "ndcg")), None)

    def list_all_metrics(self) -> list[Metric]:
        """Return `metrics`, and those of the other tables."""
        return [*self.metrics, *chain.from_iterable(self.evaluation.use_cases.values() if self.evaluation else ())]

    def get_resolved_settings(self) -> dict[str, Any]:
        """Return the settings by dotted key, with each location as it was resolved when the run started."""
        locations = {key: version.table for key, version in self.spec.sources.items()}
        return self.settings.flatten() | locations | {"work_dir": self.settings.work_dir and self.work_dir}

    def require_settings(self, overrides: Mapping[str, Any]) -> None:
        require_unchanged(self.get_resolved_settings(), overrides, self.run_id)

    def __repr_args__(self) -> Any:
        return [("run_id", self.run_id), ("stage", self.stage)]

    @property
    def run_id(self) -> str:
        return self.spec.run_id

    @property
    def output(self) -> str:
        return self.spec.output

    @property
    def settings(self) -> Settings:
        return self.spec.settings

    @property
    def work_dir(self) -> str:
        return self.directory.rsplit("/", 1)[0]

    @property
    def stage(self) -> str:
        if self.evaluation:
            return "published" if self.result else "evaluated" if self.spec.mode == "evaluate" else "trained"
        return "prepared" if self.data else "started"

    @property
    def profile(self) -> SourceProfile | None:
        return self.data.profile if self.data else self.unfinished_profile

    @property
    def dataset(self) -> Dataset:
        return self.require_data().dataset

    @property
    def model(self) -> str | None:
        return self.models.published_model if self.models else None

    @property
    def metrics(self) -> list[Metric]:
        return self.evaluation.metrics if self.evaluation else []

    @property
    def warm_start_run_id(self) -> str | None:
        return self.data.warm_start_run_id if self.data else None

    @property
    def previous_run_id(self) -> str | None:
        return self.gate.previous_run_id if self.gate else None

    @property
    def counts(self) -> dict[str, int]:
        """The `counts` column of the `runs` table."""
        if not (profile := self.profile):
            return {}
        counts = {"rows": profile.row_count} | {f"set aside: {key}": n for key, n in profile.rejected_counts.items()}
        counts |= profile.counts.model_dump(include={"events", "users", "items"})
        counts["anonymous events"] = profile.anonymous_event_count
        return counts | (self.result.counts if self.result else {})

    @property
    def seconds(self) -> dict[str, float]:
        """The `seconds` column of the `runs` table."""
        stages = {"prepare": self.data, "train": self.models, "evaluate": self.evaluation}
        records = stages | {"publish": self.result or self.gate}
        return {name: round(record.seconds, 2) for name, record in records.items() if record and record.seconds}
