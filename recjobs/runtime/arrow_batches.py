"""Applies array code to a DataFrame in Arrow record batches, and converts padded score matrices to list columns."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from recjobs.kernels.ragged import Ragged
from recjobs.runtime import filesystem, scheduling
from recjobs.runtime.device_server import call_on_device
from recjobs.runtime.preflight import get_local_core_count
from recjobs.runtime.worker import CPU

ROWS_PER_TASK = 25_000
_CPU_BATCH_ROWS, _CPU_BATCH_LIST_ENTRIES = 2048, 2**20
_GPU_BATCH_ROWS, _GPU_BATCH_LIST_ENTRIES = 32_768, 2**23
_GPU_BATCH_BYTES = 2**28  # of input, which keeps a column well within Arrow's 32-bit offsets

type BatchTransform = Callable[[pa.RecordBatch], Iterable[pa.Array]]


@dataclass(frozen=True)
class TaskOptions:
    uses_device: bool = True
    """False keeps host code out of the device server, where it would block the other tasks."""
    combine: Callable[[Iterator[pa.RecordBatch]], Iterator[pa.RecordBatch]] = iter
    """Reduces a task's output before it is sent to Spark."""


ON_CPU = TaskOptions(uses_device=False)


def map_batches(
    rows: DataFrame,
    transform: BatchTransform,
    list_length: int = 1,
    options: TaskOptions = TaskOptions(),
    /,
    **schema: T.DataType,
) -> DataFrame:
    """`transform` maps a batch of `rows` to the columns of `schema`, with about `list_length` entries per input row.

    The stage requests a GPU if the executors have them, and `transform` then runs in that GPU's device server. If it
    returns a lazy iterator, which must not use the device, the columns are built while the device runs the next batch.
    """
    is_local_mode = get_local_core_count(rows.sparkSession) is not None
    transform = filesystem.bind_configuration(transform)

    def map_partition(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        device = scheduling.select_device(is_local_mode) if options.uses_device else CPU
        outputs = transform_on_device(batches, transform, list_length, device)
        yield from options.combine(pa.RecordBatch.from_arrays(columns, list(schema)) for columns in outputs)

    # Spark's Arrow writer rescans a run of null lists for each row that it appends, so nulls are sent as empty lists.
    arrays = [field.name for field in rows.schema if isinstance(field.dataType, T.ArrayType)]
    rows = rows.select(*(F.coalesce(name, F.array()).alias(name) if name in arrays else name for name in rows.columns))
    output_type = T.StructType([T.StructField(*field) for field in schema.items()])
    profile = scheduling.get_gpu_profiles(rows.sparkSession).scoring if options.uses_device else None
    return rows.mapInArrow(map_partition, output_type, profile=profile)


def transform_on_device(
    batches: Iterable[pa.RecordBatch], transform: BatchTransform, list_length: int, device: torch.device
) -> Iterator[list[pa.Array]]:
    """Yield the columns for each batch of a size that suits `device`. For a GPU, two batches are in flight."""
    if device == CPU:
        batch_size = max(1, min(_CPU_BATCH_ROWS, _CPU_BATCH_LIST_ENTRIES // list_length))
        yield from map(list, iterate_batches(batches, transform, batch_size))
        return
    batch_size = max(1, min(_GPU_BATCH_ROWS, _GPU_BATCH_LIST_ENTRIES // list_length))
    with ThreadPoolExecutor(2) as pool:
        pending = deque[Future[list[list[pa.Array]]]]()
        for batch in _merge_batches(batches, batch_size):
            pending.append(pool.submit(call_on_device, device, partial(_transform_batch, batch, transform, batch_size)))
            if len(pending) == 2:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def _merge_batches(batches: Iterable[pa.RecordBatch], max_row_count: int) -> Iterator[pa.RecordBatch]:
    """Concatenate consecutive `batches` up to `max_row_count` rows or `_GPU_BATCH_BYTES`. A larger one is not split."""
    group, row_count, byte_count = list[pa.RecordBatch](), 0, 0
    for batch in batches:
        if group and (row_count + len(batch) > max_row_count or byte_count + batch.nbytes > _GPU_BATCH_BYTES):
            yield from pa.Table.from_batches(group).combine_chunks().to_batches()
            group, row_count, byte_count = [], 0, 0
        group.append(batch)
        row_count, byte_count = row_count + len(batch), byte_count + batch.nbytes
    if group:
        yield from pa.Table.from_batches(group).combine_chunks().to_batches()


def _transform_batch(batch: pa.RecordBatch, transform: BatchTransform, batch_size: int) -> Iterator[list[pa.Array]]:
    """Do the device work now, and leave the iteration over each result to the caller."""
    return map(list, list(iterate_batches([batch], transform, batch_size)))


def iterate_batches(
    batches: Iterable[pa.RecordBatch], transform: BatchTransform, batch_size: int
) -> Iterator[Iterable[pa.Array]]:
    """Apply `transform` to slices of `batch_size` rows. The size is halved each time the GPU runs out of memory."""
    for batch in batches:
        while len(batch):
            try:
                columns, batch = transform(batch.slice(0, batch_size)), batch.slice(min(batch_size, len(batch)))
            except torch.OutOfMemoryError:
                if not (batch_size := min(batch_size, len(batch)) // 2):
                    raise
            else:
                yield columns


def get_task_count(row_count: int) -> int:
    """Return 1 for a small job, so that it starts only one Python worker, and otherwise an even number."""
    return 1 if row_count < ROWS_PER_TASK / 5 else 2 * -(-row_count // (2 * ROWS_PER_TASK))


def create_index_range(spark: SparkSession, row_count: int) -> DataFrame:
    return spark.range(0, row_count, numPartitions=get_task_count(row_count))


def to_list_array(valid_mask: np.ndarray, values: pa.Array) -> pa.Array:
    """Return one list per row of `valid_mask`. `values` holds the valid entries in row-major order."""
    return pa.ListArray.from_arrays(Ragged.from_lengths(valid_mask.sum(1), valid_mask).offsets.astype(np.int32), values)


def to_rank_array(lists: Ragged) -> pa.Array:
    return pa.array(lists.positions + 1, pa.int32())


def to_scored_lists(indices: np.ndarray, scores: np.ndarray, ids: pa.Array | None = None) -> list[pa.Array]:
    """Convert [rows, k] `indices`, padded with -1, to the columns of `get_scored_types`. `ids` maps indices to ids."""
    valid_mask = indices >= 0
    members = pa.array(indices[valid_mask]) if ids is None else ids.take(indices[valid_mask])
    return [to_list_array(valid_mask, members), to_list_array(valid_mask, pa.array(scores[valid_mask]))]


def get_scored_types(member_type: T.DataType) -> dict[str, T.DataType]:
    return {"members": T.ArrayType(member_type), "scores": T.ArrayType(T.FloatType())}


def explode_ranked(rows: DataFrame, member_column: str, *kept_columns: str) -> DataFrame:
    """Return one row per list entry, with its `rank` and `score`. Lists are sent whole and exploded in the JVM."""
    exploded = rows.select(*kept_columns, "scores", F.posexplode("members").alias("position", member_column))
    rank, score = (F.col("position") + 1).alias("rank"), F.get("scores", "position").alias("score")
    return exploded.select(*kept_columns, rank, member_column, score)
