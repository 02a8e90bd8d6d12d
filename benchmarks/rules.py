"""Times scoring under each business rule, relative to the same scoring without rules. One thread, no Spark.

docs/benchmarks.md describes the data.
"""

import argparse
import re
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import torch
from scipy.sparse import csr_array

from recjobs.data.catalog import HALF_LIVES, ITEM_STATISTICS, MAX_FIELDS, Catalog, ItemRules
from recjobs.data.content import ItemContent
from recjobs.data.histories import Histories
from recjobs.kernels.ragged import Ragged
from recjobs.models import MODELS
from recjobs.rank.features import list_feature_names
from recjobs.rank.ranker import Ranker, Tree, TreeEnsemble
from recjobs.rank.scoring_pipeline import build_pipeline
from recjobs.runtime import resources

TOPICS, DIMENSIONS, EVENTS, NEIGHBORS, DAY_US = 100, 64, 20, 50, 86_400 * 10**6
BLENDED_MODELS = ["als", "item_knn", "trending"]


def to_ragged(matrix):
    return Ragged(np.arange(len(matrix) + 1) * matrix.shape[1], matrix.ravel())


def generate_data(item_count, user_count, rng):
    """Item `i` has topic `i % TOPICS`, and its popularity falls with `i`. Each user has two topics."""

    def sample_items(topics):
        return ((item_count // TOPICS) ** rng.random(topics.shape) - 1).astype(np.int32) * TOPICS + topics

    items = np.arange(item_count, dtype=np.int32)
    counts = np.ceil(10**5 / (items + 100) ** 0.8 * rng.uniform(0.7, 1.3, item_count))
    offsets = np.cumsum(rng.integers(1, 8, (item_count, NEIGHBORS), dtype=np.int32), 1, dtype=np.int32) * TOPICS
    neighbors = to_ragged((items[:, None] + offsets) % item_count)
    similarities = rng.random(len(neighbors.values), np.float32)
    catalog = Catalog(
        ids=pa.array(items),
        eligible=np.ones(item_count, bool),
        counts=counts,
        trends=np.outer(HALF_LIVES, counts),
        window_seconds=86_400,
        now_us=100 * DAY_US,
        is_time_split=True,
        statistics={name: rng.uniform(0, 100 * DAY_US, item_count) for name in ITEM_STATISTICS},
        content=ItemContent(Ragged.empty(item_count)),
        user_count=user_count,
        profile_tokens=np.zeros(0, np.int64),
        rating_levels=np.zeros(0),
        item_neighbors=csr_array((similarities, neighbors.values, neighbors.offsets), (item_count, item_count)),
    )
    factors = rng.standard_normal((item_count, DIMENSIONS), np.float32)
    factors += rng.standard_normal((TOPICS, DIMENSIONS), np.float32)[items % TOPICS]
    factors *= (0.1 * (counts / counts.max()) ** 0.25).astype(np.float32)[:, None]
    history = sample_items(np.repeat(rng.integers(TOPICS, size=(user_count, 2)), EVENTS // 2, 1))
    columns = {
        "user_index": np.arange(user_count),
        "item_indices": history.tolist(),
        "seen_indices": [np.unique(row) for row in history],
        "times": np.sort(rng.integers(100 * DAY_US, size=history.shape)).tolist(),
    }
    users = Histories.from_arrow(pa.RecordBatch.from_pydict(columns))
    blocked = to_ragged(sample_items(rng.integers(TOPICS, size=(user_count, EVENTS))))
    return SimpleNamespace(catalog=catalog, factors=torch.from_numpy(factors), users=users, blocked=blocked)


def create_cases(data, rng):
    """Return, by name, the fields of `ItemRules`, `Catalog` and `Histories` to replace."""
    item_count, user_count = len(data.catalog), len(data.users)
    items, draws = np.arange(item_count), rng.random(item_count)
    brands, pins = rng.integers(1, 1000, item_count), np.zeros(item_count, int)
    pins[[5, 5000]] = 1, 2

    def create_caps(*columns):
        tokens = to_ragged(np.stack(columns, 1) * MAX_FIELDS + np.arange(len(columns)))
        return {"capped": tokens, "caps": Ragged(tokens.offsets, np.full(len(tokens.values), 2))}

    def create_match(segment_count):
        item_tokens, user_tokens = (rng.integers(segment_count, size=(n, 1)) for n in (item_count, user_count))
        return {"matched": to_ragged(item_tokens * MAX_FIELDS), "segment": to_ragged(user_tokens * MAX_FIELDS)}

    cases = {
        "no rules": {},
        "pinned": {"pins": pins},
        "eligible": {"eligible": rng.random(item_count) < 0.5},
        "blocked": {"blocked": data.blocked},
        "repeats": {"spans": np.full(item_count, 30 * 86_400.0)},
        "boost 2": {"boosts": np.where(draws < 0.2, 2.0, 1.0)},
        "cap": create_caps(brands),
        "match 5": create_match(5),
    }
    cases["all"] = {key: value for case in cases.values() for key, value in case.items()}
    return cases | {
        "boost 10": {"boosts": np.where(draws < 0.001, 10.0, 1.0)},
        "boost 0.1": {"boosts": np.where(draws < 0.1, 0.1, 1.0)},
        "dominant value": create_caps(np.where((items < item_count // 10) & (draws < 0.99), 0, brands)),
        "3 values": create_caps(brands % 3),
        "cap by topic": create_caps(items % TOPICS),
        "2 caps": create_caps(brands, items % TOPICS),
        "match 1000": create_match(1000),
    }


def create_scoring(data, scorer, case, n):
    """Return a function that scores all users, with reasons, as one batch of a job does."""
    rules = ItemRules(**{key: value for key, value in case.items() if key in vars(ItemRules())})
    catalog = replace(data.catalog, rules=rules, eligible=case.get("eligible", data.catalog.eligible))
    users = replace(data.users, **{key: case[key] for key in ("blocked", "segment") if key in case})
    names, ranker = BLENDED_MODELS if scorer == "blend" else [scorer], None
    models = {name: MODELS[name](MODELS[name].Options(), catalog) for name in {*names, "trending"}}
    if "als" in models:
        models["als"].factors, models["als"].gram_diagonal = data.factors, data.factors.square().sum(0)
    if scorer == "blend":
        tree = Tree(splits=[(split, 0, 2**32 - 1 - 2**split) for split in range(30)], leaves=[0.0] * 31)
        rng = np.random.default_rng(0)
        weights = {name: rng.uniform(0, 0.1) for name in sorted(list_feature_names(names))}
        ranker = Ranker(retrievers=names, depth=50, weights=weights, tree_ensemble=TreeEnsemble(trees=80 * [tree]))
    pipeline = build_pipeline({name: models[name] for name in names}, catalog, ranker, models["trending"])
    return lambda: pipeline.recommend(users, n, with_reasons=True)


def measure_seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def measure_peak_bytes(function):
    """Return the growth of the peak resident memory, on Linux. `tracemalloc` does not see torch's allocations."""

    def read_peak_bytes():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    resources.release_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    initial_bytes = read_peak_bytes()
    function()
    return read_peak_bytes() - initial_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("item_counts", nargs="*", type=int, default=[80_000, 1_000_000])
    parser.add_argument("--scorers", nargs="+", default=["als", "item_knn", "blend"])
    parser.add_argument("--top-n", type=int, default=20)
    parser.add_argument("--cases", nargs="+")
    parser.add_argument("--users", type=int, default=2048)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for item_count in arguments.item_counts:
        data = generate_data(item_count, arguments.users, rng := np.random.default_rng(0))
        cases = create_cases(data, rng)
        for scorer in arguments.scorers:
            (score_baseline := create_scoring(data, scorer, {}, arguments.top_n))()
            for name in arguments.cases or cases:
                start = time.process_time()
                (score := create_scoring(data, scorer, cases[name], arguments.top_n))()
                first_seconds, peak_bytes = time.process_time() - start, measure_peak_bytes(score)
                timings = [[measure_seconds(function) for function in (score_baseline, score)] for _ in range(3)]
                baseline_seconds, seconds = np.min(timings, 0)
                print(
                    f"{item_count:,} items, {scorer}, {name}: {1e6 * seconds / arguments.users:.0f} us per user, "
                    f"{seconds / baseline_seconds:.2f}x; set-up and first batch {first_seconds:.2f} s; "
                    f"peak {peak_bytes / 2**20:.0f} MB",
                    flush=True,
                )


if __name__ == "__main__":
    main()
