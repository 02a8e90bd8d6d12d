"""A training step of every gradient model as it runs on a GPU: static shapes, no read-back, captured and compiled."""

import gc
from contextlib import nullcontext
from functools import partial
from itertools import islice
from unittest.mock import MagicMock, Mock

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from recjobs.data.catalog import MAX_FIELDS
from recjobs.data.dataset import Fold
from recjobs.kernels import fallback, shapes
from recjobs.models import MODELS, layers
from recjobs.models.bags import Bags
from recjobs.models.softmax import NegativeSampler, SampledSoftmax
from recjobs.train import cuda_graph, step
from recjobs.train.batch_sampler import BatchSampler
from recjobs.train.chunks import ChunkLoader
from recjobs.train.distributed import SINGLE_WORKER, DistributedContext
from recjobs.train.optimizer import Gradient, RowAdam
from tests import synthetic_data
from tests.triton_helpers import requires_cuda

SMALL = {"batch_size": 24, "negatives": 16, "dropout": 0}
RATINGS = {"form": "ratings", "cases": 4, "chain_growth": 100, "max_chain": 1}
VARIANTS = {
    "mind": {"window": 8},
    "mind next event": {"window": 8, "loss": "next_event"},
    "mind soft": {"power": 2},
    "mind paper": {"form": "paper", "interests": 1},
    "sasrec": {"window": 8, "layers": 2},
    "attrec": {},
    "attrec paper": {"form": "paper"},
    "cmn": {},
    "cmn paper": {"form": "paper"},
    "rbm": {},
    "rbm user-based": RATINGS | {"conditional": True},
    "rbm item-based": RATINGS | {"based": "item", "rank": 2},
}


def list_tokens(index):
    return [index % 3 * MAX_FIELDS, *(value * MAX_FIELDS + 1 for value in range(index % 4))]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    log = synthetic_data.add_ratings(synthetic_data.generate_log(group_count=16)).sample(frac=0.6, random_state=0)
    log = log.assign(weight=(log.item_id + log.user_id) % 7 - 0.5)
    return synthetic_data.write_dataset(tmp_path_factory.mktemp("step"), log, 1, list_tokens, list_tokens, 10)


@pytest.fixture(autouse=True)
def fallbacks(monkeypatch):
    monkeypatch.setattr(fallback, "FALLBACKS", {})
    return fallback.FALLBACKS


@pytest.fixture(scope="module", autouse=True)
def meta_adam():
    """torch has a meta kernel for fused Adam only with a learning rate that is not a tensor."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_fused_adam_.tensor_lr", lambda *args, **options: None, "Meta")
        yield


@pytest.fixture
def constant_rand(monkeypatch):
    """Makes samples independent of the shapes and the number of the earlier ones."""
    monkeypatch.setattr(torch, "rand", lambda *shape, dtype=None, **_: torch.full(shape, 0.5, dtype=dtype))


def create_model(dataset, variant):
    """The model is in its last training stage."""
    torch.manual_seed(0)
    model_class = MODELS[variant.split()[0]]
    options = model_class.Options(**SMALL | VARIANTS[variant])
    model = model_class.get_variant(options)(options, dataset.read_catalog(Fold.TEST, neighbors=True))
    list(model.iterate_stages())
    return model


def move_tensors(value, device):
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if hasattr(value, "__dataclass_fields__"):
        return type(value)(*(move_tensors(getattr(value, name), device) for name in value.__dataclass_fields__))
    return value


def prepare_training(dataset, variant, device, step_count, mixed_precision=False):
    """Return the model, its `TrainingStep`, and batches that are the same on every device."""
    model = create_model(dataset, variant)
    batches = list(islice(BatchSampler(ChunkLoader(dataset, Fold.TEST, model), [0]), step_count))
    chunk = move_tensors(batches[0].chunk, device)
    optimizer = RowAdam(model.to(device).parameters(), model.get_learning_rate_scales())
    training_step = step.TrainingStep(model, optimizer, SINGLE_WORKER, mixed_precision)
    return model, training_step, [batch._replace(chunk=chunk, events=batch.events.to(device)) for batch in batches]


def train(model, training_step, batches):
    """Return the mean loss and the weights."""
    for index, batch in enumerate(batches):
        torch.manual_seed(index)
        training_step.run(batch, index, 0.01)
    total, count = training_step.pop_loss_totals()
    return total / count, model.state_dict()


def assert_same_training(actual, expected):
    """Adam turns rounding noise in a gradient that should be zero into a full step, so a few weights may differ."""
    assert actual[0] == pytest.approx(expected[0], rel=1e-3, abs=1e-4)
    differences = torch.cat(
        [(actual[1][key].float() - weight.float()).flatten() for key, weight in expected[1].items()]
    )
    assert (differences.abs() > 1e-3).float().mean() < 0.01


class OperationRecorder(TorchDispatchMode):
    """Records each operation, with the shapes and devices of its tensors and the values of its other arguments."""

    def __init__(self):
        super().__init__()
        self.operations, self.devices = [], set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.operations.append((operation, tree_map_only(torch.Tensor, self.describe_tensor, (args, kwargs))))
        return operation(*args, **kwargs or {})

    def describe_tensor(self, tensor):
        self.devices |= {tensor.device.type} if tensor.dim() else set()
        return tensor.shape, tensor.dtype


@pytest.mark.parametrize("variant", VARIANTS)
def test_different_batches_run_the_same_operations_on_the_meta_device(dataset, variant):
    _, training_step, batches = prepare_training(dataset, variant, "meta", 3)
    recorders = [OperationRecorder() for _ in batches]
    for recorder, batch in zip(recorders, batches, strict=True):
        with recorder:
            training_step.run(batch, 0, 0.01)
    assert recorders[1].operations == recorders[2].operations
    assert recorders[1].devices == {"meta"}


@pytest.mark.parametrize("variant", ["mind", "sasrec", "cmn", "rbm user-based"])
def test_step_creates_no_tensor_of_the_size_of_the_chunk(dataset, variant):
    _, training_step, batches = prepare_training(dataset, variant, "meta", 2)
    training_step.run(batches[0], 0, 0.01)
    with OperationRecorder() as recorder:
        training_step.run(batches[1], 1, 0.01)
    chunk_shape = str(batches[0].chunk.histories.seen.values.shape)
    readers = {str(operation) for operation, arguments in recorder.operations if chunk_shape in str(arguments)}
    assert readers <= {"aten.index.Tensor", "aten.index_select.default", "aten.searchsorted.Tensor"}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.usefixtures("constant_rand")
def test_padding_does_not_change_the_training(dataset, variant, monkeypatch):
    expected = train(*prepare_training(dataset, variant, "cpu", 3))
    monkeypatch.setattr(shapes, "TRIMMED_DEVICE_TYPES", set())
    assert_same_training(train(*prepare_training(dataset, variant, "cpu", 3)), expected)


def test_workers_average_gradients_of_which_none_is_dense(monkeypatch):
    """With `attention = "none"`, only AttRec's tables have gradients. Both workers have the same one here."""
    monkeypatch.setattr(DistributedContext, "_all_gather_padded", lambda _, local, length: torch.stack([local, local]))
    table, unused = torch.zeros(5, 2), torch.zeros(3)
    gradient = Gradient(torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.tensor([1, 3]))
    means = DistributedContext(0, 2).average_gradients([table, unused], {table: gradient})
    assert len(means) == 1
    torch.testing.assert_close(means[table], gradient)


@pytest.mark.parametrize("variant", VARIANTS)
def test_bfloat16_changes_the_loss_little(dataset, variant, monkeypatch):
    monkeypatch.setattr(shapes, "TRIMMED_DEVICE_TYPES", set())
    monkeypatch.setattr(step, "has_bfloat16", lambda device: True)
    actual, expected = (train(*prepare_training(dataset, variant, "cpu", 2, enabled))[0] for enabled in (True, False))
    assert actual == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("variant", VARIANTS)
def test_loss_is_traced_as_one_graph_for_all_batches(dataset, variant, monkeypatch, fallbacks):
    backend = Mock(wraps=lambda graph, inputs: graph, spec=["__call__"])
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    _, training_step, batches = prepare_training(dataset, variant, "meta", 2)
    training_step.compile_if_worthwhile(step.COMPILE_AFTER_STEPS, 3600)
    for batch in batches:
        training_step.run(batch, 0, 0.01)
    assert (backend.call_count, fallbacks) == (1, {})


@pytest.mark.parametrize(
    ("device", "step_count", "remaining_seconds"),
    [("cpu", 10**9, 3600), ("meta", step.COMPILE_AFTER_STEPS - 1, 3600), ("meta", 10**9, step.COMPILE_SECONDS)],
)
def test_loss_is_not_compiled_unless_that_is_repaid(dataset, device, step_count, remaining_seconds, monkeypatch):
    monkeypatch.setattr(torch, "compile", Mock())
    prepare_training(dataset, "rbm", device, 1)[1].compile_if_worthwhile(step_count, remaining_seconds)
    torch.compile.assert_not_called()


@pytest.mark.usefixtures("constant_rand")
def test_loss_that_fails_to_compile_falls_back(dataset, monkeypatch, fallbacks):
    expected = train(*prepare_training(dataset, "mind", "cpu", 3))
    monkeypatch.setattr(shapes, "TRIMMED_DEVICE_TYPES", set())
    monkeypatch.setattr(torch, "compile", lambda *args, **options: Mock(side_effect=RuntimeError("no C compiler")))
    model, training_step, batches = prepare_training(dataset, "mind", "cpu", 3)
    training_step.compile_if_worthwhile(step.COMPILE_AFTER_STEPS, 3600)
    assert_same_training(train(model, training_step, batches), expected)
    assert fallbacks == {"The compiled loss of Mind": "no C compiler"}


@pytest.fixture
def mock_cuda(monkeypatch):
    monkeypatch.setattr(torch, "cuda", MagicMock(stream=nullcontext, **{"graph.return_value": nullcontext()}))
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", Mock(), raising=False)
    monkeypatch.delattr(torch._C, "_cuda_endAllocateCurrentStreamToPool", raising=False)
    return torch.cuda


def test_function_is_replayed_after_its_warm_up_and_capture(mock_cuda):
    runner, function = cuda_graph.GraphRunner("step"), Mock()
    for _ in range(cuda_graph.WARM_UP_CALLS + 5):
        runner.run(function)
    assert (function.call_count, mock_cuda.CUDAGraph().replay.call_count) == (cuda_graph.WARM_UP_CALLS + 1, 5)


def test_function_that_cannot_be_captured_is_called_directly(mock_cuda, fallbacks):
    mock_cuda.graph.side_effect = RuntimeError("operation not permitted")
    runner, function = cuda_graph.GraphRunner("step"), Mock(side_effect=range(9))
    assert [runner.run(function) for _ in range(9)] == list(range(9))
    assert "operation not permitted" in fallbacks["step"]


def test_failed_capture_resets_the_allocator_and_is_not_repeated(mock_cuda):
    mock_cuda.graph.side_effect = RuntimeError("operation not permitted")
    for runner in (cuda_graph.GraphRunner("step"), cuda_graph.GraphRunner("step")):
        for _ in range(cuda_graph.WARM_UP_CALLS + 1):
            runner.run(Mock())
    mock_cuda.graph.assert_called_once()
    torch._C._cuda_endAllocateToPool.assert_called_once_with(mock_cuda.current_device(), mock_cuda.graph_pool_handle())


@pytest.mark.usefixtures("mock_cuda")
def test_garbage_collection_is_disabled_only_during_the_capture():
    runner = cuda_graph.GraphRunner("step")
    states = [runner.run(gc.isenabled) for _ in range(cuda_graph.WARM_UP_CALLS + 1)]
    assert [*states[-2:], gc.isenabled()] == [True, False, True]


@requires_cuda
@pytest.mark.parametrize("variant", VARIANTS)
def test_cuda_graph_trains_like_direct_calls(dataset, variant, monkeypatch, fallbacks):
    actual = train(*prepare_training(dataset, variant, "cuda", 7))
    monkeypatch.setattr(cuda_graph, "WARM_UP_CALLS", 7)
    assert_same_training(actual, train(*prepare_training(dataset, variant, "cuda", 7)))
    assert not fallbacks


@requires_cuda
def test_cuda_is_usable_after_a_failed_capture(fallbacks):
    runner = cuda_graph.GraphRunner("step")
    samples = {runner.run(lambda: torch.rand((), device="cuda").item()) for _ in range(6)}
    torch.cuda.empty_cache()
    assert (len(samples), list(fallbacks)) == (6, ["step"])


def test_sampled_softmax_has_the_value_and_gradients_of_cross_entropy():
    torch.manual_seed(0)
    queries, labels, negatives = vectors = [torch.randn(count, 4, requires_grad=True) for count in (3, 3, 5)]
    log_weights, columns, mask = (
        torch.randn(5),
        torch.tensor([[0, 0], [1, 4], [2, 3]]),
        torch.eye(3, 2, dtype=torch.bool),
    )
    actual = SampledSoftmax(log_weights, columns, mask).compute_losses(*vectors)
    logits = queries @ negatives.T + log_weights.exp2().log()
    logits[[0, 1], [0, 4]] = -torch.inf
    logits = torch.column_stack([(queries * labels).sum(1), logits])
    expected = F.cross_entropy(logits, torch.zeros(3, dtype=torch.long), reduction="none")
    torch.testing.assert_close(*([losses, torch.autograd.grad(losses.sum(), vectors)] for losses in (actual, expected)))


def test_weights_of_sampled_negatives_estimate_the_catalog_size(dataset):
    torch.manual_seed(0)
    catalog = dataset.read_catalog(Fold.TEST)
    negatives = NegativeSampler(catalog, torch.device("cpu")).sample_negatives(390)
    assert negatives.items.unique().numel() < 390
    assert negatives.log_weights.exp2().sum() == pytest.approx(catalog.known_mask.sum(), rel=0.05)


BAGS = Bags(torch.tensor([[2, 0, 2], [1, 1, 1], [3, 2, 0]]), torch.tensor([[1, 1, 1], [0, 0, 0], [1, 0, 1]]).bool())


@pytest.mark.parametrize(
    ("function", "input_shapes"),
    [(BAGS.sum_rows, [(4, 5), (3, 3)]), (BAGS.dot_rows, [(3, 1, 5), (4, 5)]), (layers.normalize, [(2, 3, 4)])],
    ids=["sum_rows", "dot_rows", "normalize"],
)
def test_gradient_matches_finite_differences(function, input_shapes):
    inputs = [torch.randn(shape, dtype=torch.double, requires_grad=True) for shape in input_shapes]
    assert torch.autograd.gradcheck(function, inputs)
