"""The catalog's columns for the items' text and embeddings."""

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from recjobs.data.content import SKETCH_COLUMN, TEXT_COLUMN, to_sketch_array, to_sketch_matrix
from recjobs.datasets.text_encoder import embed_texts
from recjobs.kernels.content_tokens import sketch_embeddings
from recjobs.kernels.ragged import Ragged
from recjobs.runtime.arrow_batches import ON_CPU, map_batches
from recjobs.runtime.logs import logger
from recjobs.sources.content import ContentColumns, detect_content, select_content
from recjobs.sources.snapshot import SourceSnapshot


def build_content(
    sources: SourceSnapshot, content: ContentColumns, directory: str, previous_directory: str | None = None
) -> DataFrame | None:
    """Return `item_id` and the columns of `ItemContent`, or None without text and embeddings.

    The encoder's results are kept in the run's `directory`. Those in `previous_directory` are reused too.
    """
    if content != ContentColumns() and not content.is_in(sources.tables["items"]):
        content = detect_content(sources.tables["items"], sources.settings)
        names = ", ".join([*content.texts, *content.embeddings]) or "no column"
        logger.warning(f"The items table lost a text or embedding column of the run. Reading {names} instead")
    if not content.texts and not content.embeddings:
        return None
    rows = select_content(sources.tables["items"], content, sources.events, sources.settings)
    if encoder := sources.settings.attributes.encoder:
        sketches = embed_texts(rows.select(TEXT_COLUMN), encoder, directory, previous_directory)
        rows = rows.join(sketches, TEXT_COLUMN, "left")
    if content.embeddings:
        rows = _sketch_columns(rows, list(content.embeddings.values()))
    return rows if content.texts else rows.drop(TEXT_COLUMN)


def _sketch_columns(rows: DataFrame, widths: list[int]) -> DataFrame:
    """Average the sketches of the embedding columns and the encoder. An array of another width counts as missing."""

    def sketch_batch(batch: pa.RecordBatch) -> list[pa.Array]:
        sketches = [to_sketch_matrix(batch[SKETCH_COLUMN])] if SKETCH_COLUMN in batch.schema.names else []
        for index, width in enumerate(widths):
            arrays, matrix = Ragged.from_arrow(batch[f"embedding_{index}"]), np.zeros((len(batch), width), np.float32)
            valid_rows = np.flatnonzero(arrays.lengths == width)
            matrix[valid_rows] = arrays.take(valid_rows).values.reshape(-1, width)
            sketches.append(sketch_embeddings(matrix, seed=1 + index))
        return [batch["item_id"], batch[TEXT_COLUMN], to_sketch_array(np.mean(sketches, 0).round().astype(np.int8))]

    types = {"item_id": rows.schema["item_id"].dataType, TEXT_COLUMN: T.StringType(), SKETCH_COLUMN: T.BinaryType()}
    return map_batches(rows, sketch_batch, 1, ON_CPU, **types)
