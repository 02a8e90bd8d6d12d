"""The scoring path with static shapes: on `meta`, on CPU tensors and on CUDA. The models have their initial weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from recjobs.data.catalog import MAX_FIELDS, ItemRules
from recjobs.data.dataset import Fold
from recjobs.data.history_tensors import HistoryTensors
from recjobs.kernels import shapes
from recjobs.kernels.fallback import FALLBACKS
from recjobs.kernels.ragged import Ragged
from recjobs.models import MODELS
from recjobs.rank import blend
from recjobs.rank.features import list_feature_names
from recjobs.rank.ranker import Ranker, Tree, TreeEnsemble
from recjobs.rank.scoring_pipeline import build_pipeline
from recjobs.retrieve.retrievers import EmbeddingRetriever
from tests import synthetic_data
from tests.triton_helpers import requires_cuda

DEFAULT_MODELS = ["mind", "sasrec", "als", "item_knn", "ease", "covisitation", "trending"]
SCORERS = ["blend", *MODELS]
ITEM_COUNT, USER_COUNT, LIST_LENGTH = 208, 24, 30
ITEMS = np.arange(ITEM_COUNT)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Has negative events, text, and eight new items."""
    log = synthetic_data.generate_log(user_count=120)
    log = log.assign(weight=np.random.default_rng(0).choice([-1, 0.5, 1, 1, 4], len(log)))
    options = {"item_tokens": lambda item: [MAX_FIELDS * (item % 7), MAX_FIELDS * (item // 25) + 1][: 1 + item % 2]}
    options["item_text"] = lambda item: f"kind{item % 5} group{item // 25}"
    directory = tmp_path_factory.mktemp("device_scoring")
    return synthetic_data.write_dataset(directory, log, shards=1, users_per_item=100, new_items=8, **options)


@pytest.fixture(scope="module")
def users(dataset):
    """Histories of every length from 0, with repeated and blocked items."""
    users = dataset.read_shard(0).get_histories(Fold.TEST).take(np.arange(USER_COUNT))
    users = users.where(users.items.positions < users.items.row_indices)
    items = np.where(users.items.positions == 5, np.roll(users.items.values, 3), users.items.values)
    blocked = Ragged.from_padded(np.random.default_rng(0).integers(-50, ITEM_COUNT, (USER_COUNT, 4), np.int32))
    return replace(users, items=Ragged(users.items.offsets, items), blocked=blocked)


def create_ranker():
    rng, names = np.random.default_rng(0), sorted(list_feature_names(DEFAULT_MODELS))
    splits = [[(rng.integers(len(names)), rng.normal(), 2**32 - 1 - 2**leaf) for leaf in range(3)] for _ in range(20)]
    trees = TreeEnsemble(trees=[Tree(splits=rows, leaves=rng.normal(0, 0.1, 4)) for rows in splits])
    weights = dict(zip(names, rng.uniform(0, 0.1, len(names)), strict=True))
    return Ranker(retrievers=DEFAULT_MODELS, depth=20, weights=weights, tree_ensemble=trees)


@pytest.fixture(scope="module")
def create_pipeline(dataset):
    histories = HistoryTensors.from_histories(dataset.read_shard(0).get_histories(Fold.TEST), torch.device("cpu"))
    catalog, states = dataset.read_catalog(Fold.TEST, neighbors=True), {}

    def create_model(name, device):
        options = MODELS[name].Options(**{"regularization": 1} if name == "als" else {})  # or item vectors coincide
        model = MODELS[name].get_variant(options)(options, catalog)
        if name not in states:
            model.fit_shards([model.filter_histories(histories)])
        model.load_state_dict(states.setdefault(name, model.state_dict()))
        return model.to(device)

    def create_pipeline(scorer, device="cpu", **rules):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            models = {name: create_model(name, device) for name in (DEFAULT_MODELS if scorer == "blend" else [scorer])}
        serving_catalog = replace(catalog, rules=ItemRules(spans=np.full(ITEM_COUNT, 50 * 86_400.0), **rules))
        ranker = create_ranker() if scorer == "blend" else None
        return build_pipeline(models, serving_catalog, ranker, create_model("trending", device))

    return create_pipeline


def create_degenerate_batches(users):
    """Return batches that a small partition or a refresh can consist of, by name."""
    pair = users.take(np.array([3, 9]))

    def replace_items(index):
        return replace(pair, items=Ragged(pair.items.offsets, np.full_like(pair.items.values, index)))

    return {
        "no users": users.take(np.zeros(0, int)),
        "no events": users.take(np.zeros(2, int)),
        "one event": users.take(np.array([1])),
        "only negative events": replace(pair, weights=-np.ones_like(pair.weights)),
        "only a new item": replace_items(ITEM_COUNT - 1),
        "only an unknown item": replace_items(5000),
        "all items blocked": replace(pair, blocked=Ragged.from_padded(np.tile(ITEMS.astype(np.int32), (2, 1)))),
    }


class OperationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.operations.append((function, [value.shape for value in args if isinstance(value, torch.Tensor)]))
        return function(*args, **kwargs or {})


def assert_same_lists(actual, expected):
    """Rounding may swap two near ties."""
    is_equal = actual.items == expected.items
    mask = is_equal & (expected.items >= 0)
    assert is_equal.mean() > 0.99
    np.testing.assert_allclose(actual.scores[mask], expected.scores[mask], rtol=1e-3, atol=1e-4)
    assert (actual.sources == expected.sources)[mask].mean() > 0.99
    assert (actual.reasons == expected.reasons)[mask].mean() > 0.99


@pytest.mark.parametrize("scorer", SCORERS)
def test_different_batches_run_the_same_operations_on_meta(create_pipeline, users, scorer, monkeypatch):
    """The regression for new items reads the item vectors once, so they are replaced."""
    monkeypatch.setattr(EmbeddingRetriever, "item_vectors", np.ones((ITEM_COUNT, 65), np.float32))
    pipeline, operations = create_pipeline(scorer, "meta"), []
    other_users = replace(users.take(np.arange(USER_COUNT)[::-1]), weights=np.ones_like(users.weights))
    next(pipeline.compute_batches(users, LIST_LENGTH, with_reasons=True))  # builds the indexes
    for batch in (users, other_users):
        with OperationRecorder() as recorder:
            (tensors,) = pipeline.compute_batches(batch, LIST_LENGTH, with_reasons=True)
        operations.append(recorder.operations)
    assert [(tensor.is_meta, tensor.shape) for tensor in tensors] == [(True, (USER_COUNT, LIST_LENGTH))] * 4
    assert operations[0] == operations[1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
class TestStaticShapes:
    def assert_same_lists_on_device(self, create_pipeline, users, scorer, device, n=LIST_LENGTH, **rules):
        expected, fallbacks = create_pipeline(scorer, **rules).recommend(users, n, with_reasons=True), dict(FALLBACKS)
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(shapes, "TRIMMED_DEVICE_TYPES", set() if device == "cpu" else {"cpu"})
            actual = create_pipeline(scorer, device, **rules).recommend(users, n, with_reasons=True)
        assert_same_lists(actual, expected)
        assert fallbacks == FALLBACKS

    @pytest.mark.parametrize("scorer", SCORERS)
    def test_lists_equal_the_trimmed_lists(self, create_pipeline, users, scorer, device):
        self.assert_same_lists_on_device(create_pipeline, users, scorer, device)

    def test_lists_longer_than_the_catalog_are_equal(self, create_pipeline, users, device):
        self.assert_same_lists_on_device(create_pipeline, users, "blend", device, ITEM_COUNT + 5)

    @pytest.mark.parametrize("scorer", ["blend", "cmn"])
    def test_lists_under_all_rules_are_equal(self, create_pipeline, users, scorer, device):
        def create_tokens(values):
            return Ragged.from_padded(values[:, None] * MAX_FIELDS)

        rules = {"matched": create_tokens(ITEMS % 2), "capped": create_tokens(ITEMS % 9), "pins": ITEMS == 3}
        rules |= {"caps": Ragged.from_padded(np.full((ITEM_COUNT, 1), 2)), "boosts": 1.0 + 4 * (ITEMS % 5 == 0)}
        users = replace(users, segment=create_tokens(np.arange(USER_COUNT) % 2))
        self.assert_same_lists_on_device(create_pipeline, users, scorer, device, 10, **rules)

    @pytest.mark.parametrize("scorer", SCORERS)
    def test_degenerate_batches_get_the_trimmed_lists(self, create_pipeline, users, scorer, device, monkeypatch):
        def recommend_batches(pipeline):
            batches = create_degenerate_batches(users).items()
            return {name: pipeline.recommend(batch, 3, with_reasons=True).items.tolist() for name, batch in batches}

        expected = recommend_batches(create_pipeline(scorer))
        monkeypatch.setattr(shapes, "TRIMMED_DEVICE_TYPES", set() if device == "cpu" else {"cpu"})
        assert recommend_batches(create_pipeline(scorer, device)) == expected
        assert expected["no users"] == []
        assert expected["all items blocked"] == [[-1] * 3] * 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
@pytest.mark.parametrize("batch_size", [1, 7])
def test_blend_is_bit_identical_in_any_batches(create_pipeline, users, device, batch_size, monkeypatch):
    pipeline = create_pipeline("blend", device)
    expected = pipeline.recommend(users, LIST_LENGTH, with_reasons=True)
    monkeypatch.setattr(blend, "MAX_BATCH_USERS", batch_size)
    np.testing.assert_equal(vars(pipeline.recommend(users, LIST_LENGTH, with_reasons=True)), vars(expected))


@pytest.mark.parametrize("device", ["cpu", "padded", pytest.param("cuda", marks=requires_cuda)])
@pytest.mark.parametrize("scorer", ["blend", "als"])
@pytest.mark.parametrize("rule", ["blocked", "match", "max_per"])
def test_items_without_events_fill_a_short_list(create_pipeline, users, scorer, rule, device, monkeypatch):
    """Each rule leaves the eight new items and at most one other."""
    monkeypatch.setattr(shapes, "TRIMMED_DEVICE_TYPES", set() if device == "padded" else {"cpu"})
    is_new, users = ITEMS >= ITEM_COUNT - 8, replace(users, blocked=Ragged.empty(USER_COUNT))
    tokens, rules = Ragged.from_padded(is_new[:, None] * MAX_FIELDS), {}
    if rule == "blocked":
        users = replace(users, blocked=Ragged.from_padded(np.tile(ITEMS[~is_new].astype(np.int32), (USER_COUNT, 1))))
    elif rule == "match":
        users, rules = replace(users, segment=tokens.take(np.full(USER_COUNT, ITEM_COUNT - 1))), {"matched": tokens}
    else:
        rules = {"capped": tokens, "caps": Ragged.from_padded(np.where(is_new, 10, 1)[:, None])}
    batch = create_pipeline(scorer, device.replace("padded", "cpu"), **rules).recommend(users, 10)
    length = 9 if rule == "max_per" else 8
    assert ((batch.items >= 0).sum(1) == length).all()
    assert (np.sort(batch.items)[:, -8:] == ITEMS[is_new]).all()
    assert (np.diff(batch.scores[:, :length]) <= 0).all()


def test_reasons_are_the_same_with_and_after_the_lists(create_pipeline, users, monkeypatch):
    monkeypatch.setattr(blend, "MAX_BATCH_USERS", 10)
    pipeline = create_pipeline("blend")
    batch = pipeline.recommend(users, LIST_LENGTH, with_reasons=True)
    assert (batch.reasons >= 0).any()
    assert pipeline.find_reasons(users, batch).tolist() == batch.reasons.tolist()


def test_members_share_one_deduplication_of_the_histories(create_pipeline, users, monkeypatch):
    """The content retriever has the other: its histories include new items."""
    pipeline, calls, deduplicate = create_pipeline("blend"), [], HistoryTensors.deduplicate
    monkeypatch.setattr(HistoryTensors, "deduplicate", lambda users: calls.append(1) or deduplicate(users))
    pipeline.recommend(users, LIST_LENGTH)
    assert len(calls) == 2
