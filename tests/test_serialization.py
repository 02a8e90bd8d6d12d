"""Storing and loading models, including those stored in format 1."""

from pathlib import Path

import pytest
import safetensors.torch
import torch

from recjobs.data.catalog import MAX_FIELDS
from recjobs.data.dataset import Fold
from recjobs.migrations.weights import upgrade_state_dict
from recjobs.models import MODELS, serialization
from tests import synthetic_data

ITEM_KEYS = "items.ids.weight items.attributes.table.weight"
MIND_KEYS = f"{ITEM_KEYS} profile.table.weight bilinear.weight hidden.weight hidden.bias output.weight output.bias"
CMN_KEYS = (
    "gmf choice attending keys.weight keys.met values.weight items.weight hops.0.weight hops.0.bias "
    "hidden.weight hidden.bias output.weight"
)
SASREC_BLOCK_KEYS = (
    "blocks.0.projections.weight blocks.0.projections.bias blocks.0.attended.weight blocks.0.attended.bias "
    "blocks.0.hidden.weight blocks.0.hidden.bias blocks.0.output.weight blocks.0.output.bias"
)
RATINGS_RBM_KEYS = (
    "factor choice weights.weight biases.weight presence.weight context.bias context.attributes.table.weight"
)
RATINGS_RBM_OPTIONS = {"form": "ratings", "conditional": True, "rank": 2}

# Variant: (model name, options, the `state_dict` keys of format 1 in their order). Never edit the keys.
VARIANTS = {
    "mind": ("mind", {}, f"recency shared choice {MIND_KEYS}"),
    "mind-paper": ("mind", {"form": "paper"}, f"choice noise {MIND_KEYS}"),
    "attrec": ("attrec", {}, f"choice time_signal {ITEM_KEYS} projection.weight"),
    "attrec-paper": (
        "attrec",
        {"form": "paper"},
        f"choice time_signal {ITEM_KEYS} projection.weight users.weight users.met",
    ),
    "cmn": ("cmn", {}, CMN_KEYS),
    "cmn-paper": ("cmn", {"form": "paper"}, CMN_KEYS),
    "rbm": ("rbm", {}, f"recency choice {ITEM_KEYS} context.bias context.attributes.table.weight"),
    "rbm-user-ratings": ("rbm", RATINGS_RBM_OPTIONS, RATINGS_RBM_KEYS),
    "rbm-item-ratings": ("rbm", RATINGS_RBM_OPTIONS | {"based": "item"}, RATINGS_RBM_KEYS),
    "sasrec": ("sasrec", {}, f"gaps choice {ITEM_KEYS} {SASREC_BLOCK_KEYS}"),
    "als": ("als", {}, "choice factors gram"),
    "item_knn": ("item_knn", {}, "choice"),
    "user_knn": ("user_knn", {}, "choice"),
    "trending": ("trending", {}, "choice"),
}


def get_tokens(index):
    return [index % 3 * MAX_FIELDS]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Has ratings and item and user attributes, so that every optional layer exists."""
    log = synthetic_data.add_ratings(synthetic_data.generate_log(user_count=20))
    return synthetic_data.write_dataset(tmp_path_factory.mktemp("dataset"), log, 1, get_tokens, get_tokens, 1000)


def create_model(dataset, variant):
    """Every tensor is random, so that it differs from its initial value and from the other tensors."""
    name, values, _ = VARIANTS[variant]
    options = MODELS[name].Options(**values)
    model = MODELS[name].get_variant(options)(options, dataset.read_catalog(Fold.TEST, neighbors=True))
    for tensor in model.state_dict().values():
        tensor.copy_(torch.randint(100, tensor.shape))
    return model


def save_in_format_1(model, dataset, variant):
    """Pairs keys and tensors by position, which also checks the registration order that optimizer checkpoints use."""
    name, _, keys = VARIANTS[variant]
    serialization.save_model(model, name, dataset, Fold.TEST)
    tensors = dict(zip(keys.split(), model.state_dict().values(), strict=True))
    Path(dataset.get_model_path(name, Fold.TEST, "safetensors")).write_bytes(safetensors.torch.save(tensors))


def assert_same_model(actual, expected):
    assert type(actual) is type(expected)
    assert actual.options == expected.options
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_load_model_returns_the_saved_model(dataset, variant):
    name, model = VARIANTS[variant][0], create_model(dataset, variant)
    serialization.save_model(model, name, dataset, Fold.TEST)
    assert_same_model(serialization.load_model(name, dataset, Fold.TEST), model)


@pytest.mark.parametrize("variant", VARIANTS)
def test_load_model_reads_format_1(dataset, variant):
    model = create_model(dataset, variant)
    save_in_format_1(model, dataset, variant)
    assert_same_model(serialization.load_model(VARIANTS[variant][0], dataset, Fold.TEST), model)


@pytest.mark.parametrize("variant", VARIANTS)
def test_warm_start_reads_format_1(dataset, variant):
    previous, model = create_model(dataset, variant), create_model(dataset, variant)
    save_in_format_1(previous, dataset, variant)
    serialization.load_warm_start_weights(model, VARIANTS[variant][0], dataset)
    assert_same_model(model, previous)


@pytest.mark.parametrize("variant", VARIANTS)
def test_upgrade_state_dict_leaves_current_keys_unchanged(dataset, variant):
    state = create_model(dataset, variant).state_dict()
    assert list(upgrade_state_dict(state)) == list(state)


def test_load_model_rejects_an_unknown_key(dataset):
    model = create_model(dataset, "trending")
    model.register_buffer("unknown_buffer", torch.zeros(1))
    serialization.save_model(model, "trending", dataset, Fold.TEST)
    with pytest.raises(RuntimeError, match="unknown_buffer"):
        serialization.load_model("trending", dataset, Fold.TEST)
