"""Stores a model as its weights in safetensors and its options in JSON. Nothing is pickled."""

import json

import numpy as np
import safetensors.torch

from recjobs.data.catalog import Catalog
from recjobs.data.dataset import Dataset, Fold
from recjobs.migrations.weights import upgrade_options, upgrade_state_dict
from recjobs.models import MODELS, Model
from recjobs.models.item_matrix import ItemMatrixModel
from recjobs.models.layers import AttributeEmbedding
from recjobs.runtime.filesystem import read_bytes, write_bytes


def save_model(model: Model, name: str, dataset: Dataset, last_fold: Fold) -> None:
    """`last_fold` is the last fold that `model` was trained on."""
    tensors = {key: tensor.cpu().contiguous() for key, tensor in model.state_dict().items()}
    write_bytes(dataset.get_model_path(name, last_fold, "safetensors"), safetensors.torch.save(tensors))
    write_bytes(dataset.get_model_path(name, last_fold, "json"), model.options.model_dump_json().encode())


def load_model(name: str, dataset: Dataset, last_fold: Fold, catalog: Catalog | None = None) -> Model:
    """Load a model of any storage format, in evaluation mode. Pass `catalog` to share one between several models."""
    document = json.loads(read_bytes(dataset.get_model_path(name, last_fold, "json")))
    options = MODELS[name].Options.model_validate(upgrade_options(name, document))
    model_class = MODELS[name].get_variant(options)
    model = model_class(options, catalog or dataset.read_catalog(last_fold, model_class.needs_neighbors))
    tensors = safetensors.torch.load(read_bytes(dataset.get_model_path(name, last_fold, "safetensors")))
    model.load_state_dict(upgrade_state_dict(tensors), assign=True)
    return model.eval()


def load_warm_start_weights(model: Model, name: str, previous_dataset: Dataset) -> None:
    """Copy a previous run's weights into `model`. Indices are stable, so new ids are the last rows, left unchanged."""
    previous = load_model(name, previous_dataset, Fold.TEST)
    if isinstance(model, ItemMatrixModel):
        return model.load_state_dict(previous.state_dict())
    state, old_state, old_layers = model.state_dict(), previous.state_dict(), dict(previous.named_modules())
    for path, layer in model.named_modules():
        if isinstance(layer, AttributeEmbedding) and path in old_layers:  # rows are matched by token, not by index
            vocabularies = layer.vocabulary.numpy(), old_layers[path].vocabulary.numpy()
            _, rows, old_rows = np.intersect1d(*vocabularies, return_indices=True)
            state[f"{path}.table.weight"][rows] = old_state.pop(f"{path}.table.weight")[old_rows]
    for key in state.keys() & old_state.keys():
        overlap = tuple(slice(min(sizes)) for sizes in zip(state[key].shape, old_state[key].shape, strict=True))
        state[key][overlap] = old_state[key][overlap]
