"""A shard reader that uses petastorm, whose batches do not support variable-length lists.

A transform therefore packs each row group into a single row that holds each column's flattened values and list lengths.
"""

from functools import partial
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset

from recjobs.errors import InputError
from recjobs.runtime import filesystem


def check_petastorm(work_dir: str) -> None:
    """Raise `InputError` if petastorm is unavailable or cannot read `work_dir`."""
    if int(pa.__version__.split(".")[0]) > 14 or not find_spec("petastorm"):
        raise InputError(
            f"training.reader = petastorm needs petastorm and pyarrow 14, but found pyarrow {pa.__version__}"
            f"{'' if find_spec('petastorm') else ' without petastorm'}. Install recjobs[petastorm] with Spark 4.0, "
            "or unset training.reader: the default reader supports every environment."
        )
    if not filesystem.is_local(work_dir):
        raise InputError(f"petastorm cannot read {work_dir}. Set work_dir to a mounted path, or unset training.reader.")


def read_shard_table(urls: list[str], columns: list[str]) -> pa.Table:
    from petastorm import TransformSpec, make_batch_reader

    paths = [filesystem.get_filesystem(url)[1] for url in urls]
    file_schema = pyarrow.dataset.dataset(paths).schema
    schema = pa.schema([file_schema.field(name) for name in columns])
    edit_fields = [(field.name, _get_value_dtype(field), (None,), False) for field in schema]
    edit_fields += [(f"{name}_lengths", np.int32, (None,), False) for name in columns]
    transform = TransformSpec(partial(_pack_rows, schema), edit_fields)
    files = [f"file://{path}" for path in paths]
    with make_batch_reader(files, columns, "dummy", shuffle_row_groups=False, transform_spec=transform) as reader:
        return pa.Table.from_batches([_unpack_rows(schema, packed._asdict()) for packed in reader])


def _get_value_dtype(field: pa.Field) -> type:
    return getattr(field.type, "value_type", field.type).to_pandas_dtype()


def _pack_rows(schema: pa.Schema, rows: pd.DataFrame) -> pd.DataFrame:
    packed: dict[str, list[np.ndarray]] = {}
    for field in schema:
        dtype, column = _get_value_dtype(field), rows[field.name]
        lists: list[np.ndarray] = [np.zeros(0, dtype) if row is None else np.atleast_1d(row) for row in column]
        packed[field.name] = [np.concatenate(lists).astype(dtype)]
        packed[f"{field.name}_lengths"] = [np.array([len(row) for row in lists], np.int32)]
    return pd.DataFrame(packed)


def _unpack_rows(schema: pa.Schema, packed: dict[str, np.ndarray]) -> pa.RecordBatch:
    def unpack_column(field: pa.Field) -> pa.Array:
        values = pa.array(packed[field.name][0].astype(_get_value_dtype(field)))
        offsets = np.append(0, np.cumsum(packed[f"{field.name}_lengths"][0])).astype(np.int32)
        return pa.ListArray.from_arrays(offsets, values) if pa.types.is_list(field.type) else values

    return pa.RecordBatch.from_arrays([unpack_column(field) for field in schema], schema.names)
