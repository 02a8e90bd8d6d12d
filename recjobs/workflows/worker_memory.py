"""Upper estimates of a Python worker's peak memory on a CPU, in bytes, from the settings and the size of the log.

The coefficients are fitted to `benchmarks/worker_memory.py`, which prints each estimate beside its measurement.
"""

from collections.abc import Collection

from recjobs.config.schema import JobSettings
from recjobs.datasets.builder import EVENTS_PER_SHARD
from recjobs.datasets.item_users import MAX_EDGES
from recjobs.datasets.source_counts import SourceCounts
from recjobs.models import covisitation
from recjobs.models.base import GradientModel
from recjobs.models.item_matrix import ItemMatrixModel
from recjobs.rank.ranker_dataset import MAX_RETAINED_USERS

_BASE_BYTES = 760 * 2**20  # the interpreter, torch, Arrow and numba's compiler, and a margin
_CATALOG_ITEM_BYTES = 600
_EDGE_BYTES = 60  # of `item_users`
_NEIGHBOR_BYTES = 50
_SHARD_EVENT_BYTES = 200
_STORED_EVENT_BYTES = 30  # for a model that `stores_all_users`
_GRADIENT_WEIGHT_BYTES, _FACTOR_BYTES = 60, 24  # a weight with its copies: optimizer state, checkpoint, search index
_ACTIVATION_BYTES = 16
_RANKER_CANDIDATE_BYTES = 450
_MATRIX_ENTRY_BYTES, _GRAM_ENTRY_BYTES = 16, 20  # of `ease` and `covisitation`; calculated, not fitted
_RATING_LEVELS = 5  # a rating model has weights for each


def estimate_neighbor_search(settings: JobSettings, counts: SourceCounts) -> int:
    edge_count = min(counts.events, counts.items * settings.history.users_per_item, MAX_EDGES)
    return _estimate_base(counts) + _EDGE_BYTES * edge_count


def estimate_models(settings: JobSettings, names: Collection[str], counts: SourceCounts, trains: bool) -> int:
    """Return the peak in scoring with one model or the blend of several, and with `trains` also in training them."""
    total = _estimate_base(counts)
    if uses_neighbors(settings, names):
        neighbor_count = counts.items * min(settings.get_options("item_knn").neighbors, counts.items)
        total = estimate_neighbor_search(settings, counts) + _NEIGHBOR_BYTES * neighbor_count
    total += sum(_estimate_weights(settings, name, counts) for name in names)
    if not trains:
        return total
    candidate_count = min(counts.users, MAX_RETAINED_USERS) * settings.blend.candidates * len(names) * (len(names) > 1)
    stages = [_RANKER_CANDIDATE_BYTES * candidate_count, *(_estimate_fit(settings, name, counts) for name in names)]
    return total + _SHARD_EVENT_BYTES * min(counts.events, EVENTS_PER_SHARD) + max(stages)


def uses_neighbors(settings: JobSettings, names: Collection[str]) -> bool:
    return len(names) > 1 or any(settings.get_model_class(name).needs_neighbors for name in names)


def _count_catalog_items(counts: SourceCounts) -> int:
    """The catalog also has the rows of the `items` table that have no events."""
    return max(counts.items, counts.table_rows.get("items", 0))


def _estimate_base(counts: SourceCounts) -> int:
    return _BASE_BYTES + _CATALOG_ITEM_BYTES * _count_catalog_items(counts)


def _estimate_weights(settings: JobSettings, name: str, counts: SourceCounts) -> int:
    model_class, width = settings.get_model_class(name), _get_width(settings, name)
    if issubclass(model_class, ItemMatrixModel):
        options = settings.get_options(name).model_dump()
        row_count = min(counts.items, options.get("items", counts.items))
        return _MATRIX_ENTRY_BYTES * min(row_count * min(row_count, options["neighbors"]), covisitation.MAX_ENTRIES)
    if not issubclass(model_class, GradientModel):
        return _FACTOR_BYTES * width * _count_catalog_items(counts)
    row_count = _count_catalog_items(counts) + counts.users * model_class.stores_all_users
    return _GRADIENT_WEIGHT_BYTES * width * row_count * (_RATING_LEVELS if model_class.predicts_ratings else 1)


def _estimate_fit(settings: JobSettings, name: str, counts: SourceCounts) -> int:
    """Return what only training needs: the activations of a step, and the users' factors and events."""
    options, width = settings.get_options(name).model_dump(), _get_width(settings, name)
    example_size = options.get("window", options.get("neighborhood", 0)) * width + options.get("negatives", 0)
    total = _ACTIVATION_BYTES * options.get("batch_size", 0) * (settings.training.batch_scale or 1) * example_size
    total += _GRAM_ENTRY_BYTES * min(counts.items, options.get("items", 0)) ** 2
    if settings.get_model_class(name).stores_all_users:
        total += _STORED_EVENT_BYTES * counts.events + 4 * width * counts.users
    return total


def _get_width(settings: JobSettings, name: str) -> int:
    """Return the length of the model's vector for an item, or 0 if it has none."""
    options = settings.get_options(name).model_dump()
    return options.get("dimensions", options.get("hidden", 0))
