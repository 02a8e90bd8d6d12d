"""Plans and trains the models of the tables that have their own."""

import time
from dataclasses import replace
from functools import reduce
from operator import or_

from recjobs.datasets.builder import DatasetSpec, OptionalData
from recjobs.datasets.manifest import DatasetManifest
from recjobs.datasets.profile import SourceProfile
from recjobs.errors import InputError
from recjobs.manifests.run import RunManifest
from recjobs.settings import Settings
from recjobs.sources.snapshot import SourceSnapshot
from recjobs.train.spec import TrainingResult, TrainingSpec
from recjobs.use_cases import get_trained_use_cases
from recjobs.use_cases.trained import PlanningInputs


def plan_use_cases(spec: DatasetSpec, sources: SourceSnapshot, live: DatasetManifest | None) -> DatasetSpec:
    """Add the tables that the settings request or the log supports, and what their models read."""
    names = [name for name in get_trained_use_cases() if _is_planned(name, sources, spec.profile, live)]
    return _with_use_cases(spec, names)


def plan_warm_use_cases(spec: DatasetSpec, settings: Settings, live: DatasetManifest) -> DatasetSpec:
    """A new table needs a cold run. One that no setting requests waits for the next, and does not cause it."""
    use_cases = get_trained_use_cases()
    names = [name for name in spec.use_cases if name in live.use_cases or use_cases[name].is_requested(settings)]
    return _with_use_cases(spec, names)


def plan_promoted_use_cases(sources: SourceSnapshot, trained: RunManifest, live: DatasetManifest | None) -> list[str]:
    """Return the tables of the `trained` run that the settings keep. Refuse one that would need training."""
    data, requests = (
        trained.require_data(),
        {name: case.is_requested(sources.settings) for name, case in get_trained_use_cases().items()},
    )
    if missing := [name for name, is_requested in requests.items() if is_requested and name not in data.use_cases]:
        raise InputError(f"Run {trained.run_id} has no model for {missing[0]}. Give its settings to recjobs run first.")
    return [name for name in data.use_cases if requests[name] is None or _is_planned(name, sources, data.profile, live)]


def train_use_case(spec: TrainingSpec) -> TrainingResult:
    """These models train on an executor's CPU."""
    start_time, result = time.monotonic(), get_trained_use_cases()[spec.name].train(spec)
    return result.model_copy(update={"seconds": round(time.monotonic() - start_time, 2)})


def _is_planned(name: str, sources: SourceSnapshot, profile: SourceProfile, live: DatasetManifest | None) -> bool:
    use_case, was_enabled = get_trained_use_cases()[name], live is not None and name in live.use_cases
    return use_case.is_requested(sources.settings) is not False and use_case.plan(
        PlanningInputs(sources, profile, was_enabled)
    )


def _with_use_cases(spec: DatasetSpec, names: list[str]) -> DatasetSpec:
    optional_data = reduce(or_, (get_trained_use_cases()[name].required_data for name in names), OptionalData.NONE)
    return replace(spec, use_cases=tuple(names), optional_data=optional_data)
