"""Format 1 training results and checkpoints. Documents in the current format are returned unchanged."""

from typing import Any

from recjobs.migrations.keys import rename_keys
from recjobs.migrations.weights import upgrade_state_dict

_PHASE_FIELDS = {
    "began": "start_seconds",
    "checked": "last_validation_step",
    "best": "best_score",
    "stale": "validations_since_best",
}


def upgrade_training_result(result: dict[str, Any]) -> dict[str, Any]:
    """Convert the JSON of a `TrainingResult`."""
    return rename_keys(result, {"members": "retrievers"})


def upgrade_checkpoint(progress: dict[str, Any], state_dicts: dict[str, dict]) -> tuple[dict, dict[str, dict]]:
    """Convert a checkpoint's progress JSON and its weights. The optimizer's state is keyed by parameter index."""
    progress = rename_keys(progress, {"fit": "result"})
    progress["phase"] = rename_keys(progress["phase"], _PHASE_FIELDS)
    progress["result"] = upgrade_training_result(progress["result"])
    weights = {group: upgrade_state_dict(state_dicts.get(group, {})) for group in ("model", "best")}
    return progress, state_dicts | weights
