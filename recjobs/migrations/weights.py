"""Format 1 options and `state_dict` keys of a model."""

import re
from collections.abc import Mapping
from typing import Any

_FORMAT_1_OPTIONS: dict[str, dict[str, Any]] = {"mind": {"loss": "next_event"}, "trending": {"hedge": False}}
# Applied to the keys of every model, so no current parameter, buffer or submodule may use one of the old names.
_NEW_NAMES = {
    "attended": "attention_output",  # sasrec
    "attending": "attention_enabled",  # cmn
    "biases": "visible_biases",  # rbm
    "context": "hidden_bias",  # rbm
    "gaps": "interval_embeddings",  # sasrec
    "gram": "gram_diagonal",  # als
    "met": "interacted",  # attrec, cmn
    "noise": "initial_logits",  # mind
    "presence": "conditional_weights",  # rbm
    "projections": "qkv_projection",  # sasrec
    "recency": "log_position_weights",  # mind, rbm
    "shared": "routing_offset",  # mind
    "time_signal": "position_encoding",  # attrec
}


def upgrade_state_dict[T](tensors: Mapping[str, T]) -> dict[str, T]:
    """Rename the components of each dotted key. Current keys are returned unchanged."""
    return {re.sub(r"\w+", lambda part: _NEW_NAMES.get(part[0], part[0]), key): value for key, value in tensors.items()}


def upgrade_options(model_name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Add the options that format 1 lacked, with the values that describe its models. Current ones are unchanged."""
    return _FORMAT_1_OPTIONS.get(model_name, {}) | options
