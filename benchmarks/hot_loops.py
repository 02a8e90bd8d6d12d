"""Times each hot loop on one thread, against a lower bound from its arithmetic or memory traffic, or a library."""

from functools import partial

import lightgbm
import numpy as np
import torch
from scipy.sparse import csr_array

from benchmarks.timing import time_call
from recjobs.kernels.conjugate_gradients import solve_rows
from recjobs.kernels.ragged import Ragged
from recjobs.kernels.ragged_tensor import RaggedTensor
from recjobs.kernels.sparse_matrix import SparseMatrix
from recjobs.kernels.sparse_top_k import Scaling, search_sparse_product
from recjobs.kernels.top_k import TopKIndex
from recjobs.kernels.tree_ensemble import EnsembleKernel
from recjobs.models import als
from recjobs.rank.ranker import Tree
from recjobs.rank.ranker_trainer import LIGHTGBM_PARAMETERS
from recjobs.runtime.worker import CPU
from recjobs.train.optimizer import Gradient, RowAdam

ITEMS, USERS, DIMENSIONS, EVENTS, NEIGHBORS = 100_000, 20_000, 64, 20, 200


def compare_with_bounds(rng):
    floats, buffer = torch.randn(2048, 2048), torch.ones(2**27)
    float_rate = 2048**3 / time_call(torch.mm, floats, floats, repeats=4)[0]
    int_rate = 2048**3 / time_call(torch._int_mm, *2 * [floats.to(torch.int8)], repeats=4)[0]
    bandwidth = buffer.nbytes / time_call(buffer.sum, repeats=4)[0]
    print(f"Multiply-adds/s: {float_rate:.3g} in float32, {int_rate:.3g} in int8; reads {bandwidth / 1e9:.0f} GB/s")

    def print_timing(name, bound, *call):
        seconds = time_call(*call, repeats=4)[0]
        print(f"{name}: {1000 * seconds:.1f} ms, lower bound {1000 * bound:.1f} ms, {seconds / bound:.1f}x", flush=True)

    def create_matrix(rows, row_length, width):
        columns = np.sort(rng.integers(width, size=(rows, row_length), dtype=np.int32)).ravel()
        values, offsets = np.full(len(columns), 2, np.float32), np.arange(rows + 1) * row_length
        return SparseMatrix.from_scipy(csr_array((values, columns, offsets), (rows, width)), CPU)

    items, users = (torch.randn(rows, DIMENSIONS) for rows in (ITEMS, USERS))
    index, excluded = TopKIndex(items, np.ones(ITEMS, bool)), RaggedTensor.from_ragged(Ragged.empty(USERS), CPU)
    bound = USERS * ITEMS * DIMENSIONS / max(float_rate, int_rate)  # without VNNI, torch has no fast int8 product
    for k in (10, 100):
        print_timing(f"top {k}", bound, index.search, users[:, None], torch.ones(USERS, 1, dtype=bool), excluded, k)

    operands = create_matrix(USERS, EVENTS, ITEMS), create_matrix(ITEMS, NEIGHBORS, ITEMS)
    scalings = [Scaling.from_norms(torch.ones(size)) for size in (USERS, ITEMS)]
    bound = USERS * EVENTS * NEIGHBORS * 8 / bandwidth
    print_timing("sparse top 100", bound, search_sparse_product, *operands, *scalings, excluded, 100)

    fixed, gram = torch.randn(5 * ITEMS, DIMENSIONS), torch.full((DIMENSIONS,), 5.0 * ITEMS)
    system = create_matrix(USERS, 5 * EVENTS, len(fixed)), fixed, gram, als.CG_STEPS
    bound = USERS * 5 * EVENTS * DIMENSIONS * 4 / bandwidth
    print_timing("ALS half-step", bound, lambda: solve_rows(users.clone(), *system))

    tree = Tree(splits=[(split, 0, 2**32 - 1 - 2**split) for split in range(30)], leaves=list(range(31)))
    print_timing("80 trees", 80 * 30 * 10**6 / float_rate, bind_trees(80 * [tree], torch.randn(50, 10**6)))


def bind_trees(trees, features):
    """Return a function that scores `features` [features, candidates] with `trees`. The linear weights are 0."""
    kernel = EnsembleKernel([0] * len(features), [(tree.splits, tree.leaves) for tree in trees], CPU)
    return partial(kernel.compute_scores, features, torch.ones(features.shape[1], dtype=bool))


def compare_tree_inference(rng):
    """Score one batch of candidates with the same trees. Each implementation gets its preferred memory layout."""
    rows = rng.standard_normal((50_000, 50), np.float32)
    parameters = LIGHTGBM_PARAMETERS | {"objective": "regression", "num_threads": 1}
    booster = lightgbm.train(parameters, lightgbm.Dataset(rows, rows @ rng.exponential(size=50) ** 2), 80)
    trees = [Tree.from_lightgbm(tree["tree_structure"]) for tree in booster.dump_model()["tree_info"]]
    lightgbm_seconds, expected = time_call(partial(booster.predict, raw_score=True, num_threads=1), rows, repeats=10)
    seconds, scores = time_call(bind_trees(trees, torch.from_numpy(rows.T.copy())), repeats=10)
    np.testing.assert_allclose(scores, expected, atol=1e-9)
    print(f"80 trees, 50,000 candidates: {1000 * seconds:.1f} ms, LightGBM {1000 * lightgbm_seconds:.1f} ms")


def time_optimizer(name, row_count, batches):
    """Return the seconds per step and the final table. A step includes the lookup that creates the gradient."""
    torch.manual_seed(0)
    table, *dense = (torch.randn(rows, DIMENSIONS, requires_grad=True) for rows in (row_count, *12 * [DIMENSIONS]))
    gradient, options = torch.randn(512 * 50, DIMENSIONS), {"lr": 0.005, "betas": (0.9, 0.99), "eps": 1e-9}
    gradient += 0.01 * gradient.sign()  # Adam and SparseAdam apply `eps` differently, which shows near zero
    if name == "RowAdam":
        optimizer, learning_rate = RowAdam([table, *dense]), torch.tensor(options["lr"])

        def step_row_adam():
            gradients = {table: Gradient(table.grad._values(), table.grad._indices()[0])}
            optimizer.step(gradients | {parameter: Gradient(parameter.grad) for parameter in dense}, learning_rate)

        updates = [step_row_adam]
    elif name == "SparseAdam + Adam":
        updates = [torch.optim.SparseAdam([table], **options).step, torch.optim.Adam(dense, fused=True, **options).step]
    else:
        updates = [torch.optim.Adam([table, *dense], fused=True, **options).step]

    def run_steps():
        for rows in batches:
            table.grad = None
            torch.nn.functional.embedding(rows, table, sparse=name != "dense Adam").backward(gradient[: len(rows)])
            if table.grad.is_sparse:
                table.grad._coalesced_(True)  # the rows are sorted and distinct, so SparseAdam need not sort them
            for parameter in dense:
                parameter.grad = gradient[:DIMENSIONS]
            for update in updates:
                update()

    return time_call(run_steps, repeats=4)[0] / len(batches), table.detach()


def compare_optimizers(rng, row_count, zipf_exponent):
    """A batch is the distinct rows among 512 x 50 draws, because the models embed each distinct index once."""
    weights = rng.permutation(np.arange(1.0, row_count + 1) ** -zipf_exponent)
    batches = [torch.as_tensor(np.unique(rng.choice(row_count, 512 * 50, p=weights / weights.sum()))) for _ in range(5)]
    results = {
        name: time_optimizer(name, row_count, batches) for name in ("RowAdam", "SparseAdam + Adam", "dense Adam")
    }
    torch.testing.assert_close(results["RowAdam"][1], results["SparseAdam + Adam"][1], rtol=0, atol=1e-4)
    timings = ", ".join(f"{name} {1000 * seconds:.1f} ms" for name, (seconds, _) in results.items())
    print(f"{len(batches[0]):,} of {row_count:,} rows, Zipf exponent {zipf_exponent}: {timings}", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    compare_with_bounds(generator := np.random.default_rng(0))
    compare_tree_inference(generator)
    for table_rows, exponent in ((ITEMS, 0), (ITEMS, 1), (10 * ITEMS, 1)):
        compare_optimizers(generator, table_rows, exponent)
