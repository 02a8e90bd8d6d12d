"""The blend's ranker: a linear model plus boosted trees, stored as JSON."""

import json
from collections.abc import Callable
from typing import Any, Self

import torch
from pydantic import BaseModel
from torch import Tensor

from recjobs.data.dataset import Dataset, Fold
from recjobs.errors import InputError
from recjobs.kernels.tree_ensemble import EnsembleKernel, Split
from recjobs.migrations.keys import FORMAT
from recjobs.migrations.ranker import upgrade_ranker
from recjobs.rank.features import OPTIONAL_FEATURES, Features, list_feature_names
from recjobs.retrieve import new_items
from recjobs.runtime import filesystem

MAX_LEAVES = 31

type ScoreFunction = Callable[[Features, Tensor], Tensor]


class Tree(BaseModel):
    splits: list[Split]
    leaves: list[float]

    @classmethod
    def from_lightgbm(cls, tree_structure: dict[str, Any]) -> Self:
        tree = cls(splits=[], leaves=[])

        def visit_node(node: dict[str, Any]) -> None:
            if "leaf_value" in node:
                return tree.leaves.append(node["leaf_value"])
            first_leaf = len(tree.leaves)
            visit_node(node["left_child"])
            leaf_mask = 2**32 - 1 - (2 ** len(tree.leaves) - 2**first_leaf)
            tree.splits.append((node["split_feature"], node["threshold"], leaf_mask))
            visit_node(node["right_child"])

        visit_node(tree_structure)
        return tree


class TreeEnsemble(BaseModel):
    trees: list[Tree] = []


class Ranker(BaseModel):
    format: int = FORMAT
    retrievers: list[str]
    depth: int  # candidates per user from each retriever
    weights: dict[str, float]
    tree_ensemble: TreeEnsemble = TreeEnsemble()  # its inputs are the features of `weights`, in that order
    ranks_new_items: bool = False  # whether it was trained on items with no events
    new_item_weights: dict[str, float] = {}  # of `NewItemRetriever`; empty for its defaults

    def build_score_function(self, device: torch.device) -> ScoreFunction:
        """Return a function of the features and of a mask of the candidates, like `EnsembleKernel.compute_scores`."""
        trees = [(tree.splits, tree.leaves) for tree in self.tree_ensemble.trees]
        kernel = EnsembleKernel(list(self.weights.values()), trees, device)
        defaults = dict.fromkeys(OPTIONAL_FEATURES, torch.zeros((), device=device))

        def compute_scores(features: Features, mask: Tensor) -> Tensor:
            features = defaults | features
            return kernel.compute_scores([features[name] for name in self.weights], mask)

        return compute_scores

    def save(self, dataset: Dataset, last_fold: Fold) -> None:
        filesystem.write_bytes(dataset.get_model_path("blend", last_fold, "json"), self.model_dump_json().encode())

    @classmethod
    def load(cls, dataset: Dataset, last_fold: Fold) -> Self:
        path = dataset.get_model_path("blend", last_fold, "json")
        document = upgrade_ranker(json.loads(filesystem.read_bytes(path)))
        remedy = "Upgrade recjobs to the release that wrote it, or train a new ranker with `recjobs run`."
        if document["format"] > FORMAT:
            raise InputError(f"The ranker {path} has format {document['format']}, newer than {FORMAT}. {remedy}")
        ranker = cls.model_validate(document)
        unknown = ranker.weights.keys() - list_feature_names(ranker.retrievers)
        if unknown := unknown | (ranker.new_item_weights.keys() - new_items.FEATURE_NAMES):
            raise InputError(f"The ranker {path} uses unknown features: {', '.join(sorted(unknown))}. {remedy}")
        return ranker
