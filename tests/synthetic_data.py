"""Event logs with known structure, and a vectorized version of dataset preparation, to test models without Spark."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from recjobs import metrics
from recjobs.data.catalog import HALF_LIVES
from recjobs.data.dataset import TREND_SCALE, Dataset, Fold, Split, hash_index
from recjobs.evaluation.validation import train_with_validation
from recjobs.models.serialization import load_model
from recjobs.models.similarity import InteractionGraph, SimilarityOptions
from recjobs.rank.ranker import Ranker
from recjobs.rank.ranker_trainer import train_ranker
from recjobs.rank.scoring_pipeline import build_pipeline
from recjobs.runtime.worker import CPU
from recjobs.train.spec import TrainingSpec

DAY = 86_400_000_000  # in microseconds
START = 1_700_000_000_000_000


def generate_log(user_count=400, group_count=8, group_size=25, groups_per_user=1, events_per_user=12, seed=0):
    """Each user draws items from their item groups, over 100 days. Item `i` is in group `i // group_size`."""
    rng = np.random.default_rng(seed)
    rows = []
    for user in range(user_count):
        groups = rng.choice(group_count, groups_per_user, replace=False)
        items = rng.choice(
            (groups[:, None] * group_size + np.arange(group_size)).ravel(), events_per_user, replace=False
        )
        rows += [(user, item, START + rng.integers(100 * DAY)) for item in items]
    return pd.DataFrame(rows, columns=["user_id", "item_id", "time"])


def add_ratings(log, low=1.0, high=5.0):
    """Users rate items of their own parity `high` and the others `low`, so an item's mean rating is uninformative."""
    return log.assign(rating=np.where((log.user_id + log.item_id) % 2, low, high))


def to_events(log):
    times = pd.to_datetime(log.time, unit="us", utc=True).astype("datetime64[us, UTC]")
    return log.drop(columns="time").assign(timestamp=times)


def write_dataset(
    directory,
    log,
    shards=2,
    item_tokens=None,
    user_tokens=None,
    users_per_item=None,
    new_items=0,
    item_text=None,
    neighbor_folds=tuple(Fold),
    device=CPU,
):
    """Ids are used as indices. Days 80 to 90 are the validation fold, and days 90 to 100 the test fold.

    With `users_per_item`, the item neighbors up to each of `neighbor_folds` are computed on `device`.
    """
    split = Split(kind="time", ends_us=tuple(START + days * DAY for days in (80, 90, 100)), window_us=10 * DAY)
    log = log.sort_values("time").assign(fold=lambda rows: np.searchsorted(split.ends_us[:2], rows.time, side="right"))
    log = log if "weight" in log else log.assign(weight=1.0)
    item_count = int(log.item_id.max()) + 1 + new_items
    pair_keys = log.user_id.to_numpy(np.int64) * item_count + log.item_id.to_numpy()
    pairs = log.iloc[np.unique(pair_keys, return_index=True)[1]]  # each pair's first event, by user and item
    _write_shards(directory, log, pairs, shards, user_tokens)
    _write_items(directory, log, split, item_count, item_tokens, item_text)
    dataset = Dataset(
        directory=str(directory),
        shards=list(range(shards)),
        user_count=int(log.user_id.max()) + 1,
        item_count=item_count,
        split=split,
        rating_levels=sorted(log.rating.dropna().unique()) if "rating" in log else [],
        users_per_item=users_per_item,
    )
    if users_per_item:
        _write_item_users(directory, pairs)
        for fold in neighbor_folds:
            _write_item_neighbors(directory, dataset, fold, device)
    return dataset


def create_spec(dataset, name, **overrides):
    from recjobs.settings import load_settings  # imports pyspark, which benchmarks.gpu must not need

    config = load_settings(None, {"events": "-", "output": "-", "training.max_steps": 300} | overrides)
    return TrainingSpec(name, config.get_options(name), dataset, config.training, config.seed, 10)


def train_model(dataset, name, **overrides):
    """Store the model in the dataset's directory, and return its `TrainingResult`."""
    spec = create_spec(dataset, name, **overrides)
    if name == "blend":
        return train_ranker(replace(spec, retrievers=tuple(overrides["models"])), CPU)
    return train_with_validation(spec, CPU)


def load_recommender(dataset, name, last_fold=Fold.TEST):
    """Return a `ScoringPipeline`. Only the blend has a backfill."""
    if name != "blend":
        model = load_model(name, dataset, last_fold)
        return build_pipeline({name: model}, model.catalog)
    ranker, catalog = Ranker.load(dataset, last_fold), dataset.read_catalog(last_fold, neighbors=True)
    models = {retriever: load_model(retriever, dataset, last_fold, catalog) for retriever in ranker.retrievers}
    return build_pipeline(models, catalog, ranker, load_model("trending", dataset, last_fold, catalog))


def measure_ndcg(dataset, name, k=10):
    """Return the mean NDCG@k on the test fold."""
    pipeline, values = load_recommender(dataset, name, Fold.VALIDATION), []
    for index in dataset.shards:
        users, truth = dataset.read_shard(index).build_eval_queries(Fold.TEST)
        values.append(metrics.compute_user_metrics(pipeline.recommend(users, k).items, truth)["ndcg"])
    return np.concatenate(values).mean()


def get_first_item_groups(users, size=25):
    """Return [users, 1]: the group of each user's oldest item."""
    return users.items.values[users.items.offsets[:-1], None] // size


def _write_shards(directory, log, pairs, shard_count, user_tokens):
    log = log.sort_values("user_id", kind="stable")
    users = log.user_id.unique()
    columns = {
        "user_index": users,
        "item_indices": _group_values(users, log.user_id, log.item_id, np.int32),
        "times": _group_values(users, log.user_id, log.time, np.int64),
        "ratings": _group_values(users, log.user_id if "rating" in log else [], log.get("rating", []), np.float32),
        "weights": _group_values(users, log.user_id, log.weight, np.float32),
        "folds": _group_values(users, log.user_id, log.fold, np.int8),
        "profile": pa.array(
            [user_tokens(user) if user_tokens else [] for user in users.tolist()], pa.list_(pa.int64())
        ),
    }
    subsets = {"seen_indices": pairs, "validation_items": pairs[pairs.fold == 1], "test_items": pairs[pairs.fold == 2]}
    columns |= {name: _group_values(users, rows.user_id, rows.item_id, np.int32) for name, rows in subsets.items()}
    table = pa.table(columns)
    for index in range(shard_count):
        _write_table(directory / f"shards/shard={index}", table.take(np.arange(index, len(users), shard_count)))
    if user_tokens:
        _write_table(directory / "profile_tokens", pa.table({"token": np.unique(columns["profile"].flatten())}))


def _write_items(directory, log, split, item_count, item_tokens, item_text):
    indices = np.arange(item_count)
    columns = {"item_index": indices, "item_id": indices, "eligible": np.ones(item_count, bool)}
    columns["tokens"] = [np.array(item_tokens(item) if item_tokens else [], np.int64) for item in indices]
    if item_text:
        columns["text"] = pa.array(map(item_text, indices), pa.string())
    for fold in Fold:
        events = log[log.fold <= fold]
        columns[f"count_{fold:d}"] = np.bincount(events.item_id, minlength=item_count)
        by_item = events.assign(rating=events.get("rating", np.nan)).groupby("item_id")
        statistics = {
            "first": by_item.time.min(),
            "last": by_item.time.max(),
            "weight": by_item.weight.mean(),
            "rating": by_item.rating.mean(),
        }
        columns |= {f"{name}_{fold:d}": values.reindex(indices).to_numpy() for name, values in statistics.items()}
        ages = (split.ends_us[fold] - events.time) / split.window_us
        for i, half_life in enumerate(HALF_LIVES):
            decayed_weights = TREND_SCALE * events.weight.clip(lower=0) * 0.5 ** (ages / half_life)
            columns[f"trend_{fold:d}_{i}"] = np.bincount(events.item_id, decayed_weights, item_count)
    _write_table(directory / "items", pa.table(columns))


def _write_item_users(directory, pairs):
    pairs = pairs.iloc[
        np.argsort(pairs.item_id.to_numpy(np.int64) << 32 | hash_index(pairs.user_id.to_numpy(np.int64)))
    ]
    items = pairs.item_id.unique()
    columns = {
        "item_index": items,
        "users": _group_values(items, pairs.item_id, pairs.user_id, np.int32),
        "folds": _group_values(items, pairs.item_id, pairs.fold, np.int8),
        "ratings": _group_values(items, pairs.item_id, pairs.get("rating", np.full(len(pairs), np.nan)), np.float32),
        "likes": _group_values(items, pairs.item_id, pairs.weight > 0, bool),
    }
    for fold in Fold:
        columns[f"degree_{fold:d}"] = np.bincount(pairs.item_id[pairs.fold <= fold], minlength=items[-1] + 1)[items]
    _write_table(directory / "item_users", pa.table(columns))


def _write_item_neighbors(directory, dataset, fold, device):
    items, graph = np.arange(dataset.item_count), InteractionGraph(dataset.read_item_users(fold), device)
    neighbors, scores = (padded.numpy(force=True) for padded in graph.find_item_neighbors(items, SimilarityOptions()))
    rows, mask = np.nonzero(neighbors >= 0)[0], neighbors >= 0
    lists = [_group_values(items, rows, padded[mask], padded.dtype) for padded in (neighbors, scores)]
    _write_table(
        directory / f"item_neighbors/upto={fold:d}", pa.table([items, *lists], ["item_index", "members", "scores"])
    )


def _group_values(unique_keys, sorted_keys, values, dtype):
    """Return one list for each of `unique_keys`, with the `values` at which `sorted_keys` has that key."""
    offsets = np.append(np.searchsorted(np.asarray(sorted_keys), unique_keys), len(values)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, np.asarray(values, dtype))


def _write_table(directory, table):
    directory.mkdir(parents=True)
    pq.write_table(table, directory / "part.parquet")
