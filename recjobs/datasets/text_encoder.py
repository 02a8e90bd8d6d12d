"""Embeds text with a sentence-transformers model on the executors, and stores the result so that it is done once."""

import hashlib
import time
import unicodedata
from functools import partial
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from recjobs.data.committed_files import FILE_LIST
from recjobs.data.content import SKETCH_COLUMN, TEXT_COLUMN, to_sketch_array
from recjobs.errors import InputError, extract_root_cause
from recjobs.kernels.content_tokens import sketch_embeddings
from recjobs.runtime import filesystem
from recjobs.runtime.arrow_batches import map_batches
from recjobs.runtime.logs import logger
from recjobs.runtime.worker import CPU, get_cached, get_device
from recjobs.storage.materialization import materialize
from recjobs.storage.parquet_files import read_parquet, write_parquet

EMBEDDING_DIRECTORY = "text_embeddings"
TEXTS_PER_TASK = 5000
_RETAINED_VERSIONS = 2  # a concurrent job may still read the previous one


def embed_texts(texts: DataFrame, encoder: str, directory: str, previous_directory: str | None) -> DataFrame:
    """Return the distinct `texts` with their sketches. Only those that neither run directory holds are embedded."""
    prefix = hashlib.sha256(encoder.encode()).hexdigest()[:16]
    versions, texts = _list_versions(directory, prefix), texts.dropna().distinct()
    stored_paths = versions or (_list_versions(previous_directory, prefix) if previous_directory else [])
    stored = read_parquet(texts.sparkSession, stored_paths[-1]) if stored_paths else None
    missing = materialize(texts.join(stored, TEXT_COLUMN, "left_anti") if stored else texts)
    if not (count := missing.count()) and stored and versions:
        return stored
    logger.info(f"Embedding {count:,} new or changed texts with {encoder}")
    types = {TEXT_COLUMN: T.StringType(), SKETCH_COLUMN: T.BinaryType()}
    rows = map_batches(missing.repartition(1 + count // TEXTS_PER_TASK), partial(_embed_batch, encoder), **types)
    if stored:
        rows = rows.unionByName(stored.join(texts, TEXT_COLUMN, "left_semi"))
    try:
        rows = write_parquet(rows, f"{directory}/{EMBEDDING_DIRECTORY}/{prefix}-{time.time_ns():020d}")
    except Exception as error:
        cause = extract_root_cause(error).rstrip(".")
        raise InputError(
            f'attributes.encoder = "{encoder}" failed: {cause}. Every executor needs the package '
            "recjobs[text], and access to the model's hub or directory."
        ) from error
    for path in versions[: 1 - _RETAINED_VERSIONS]:
        filesystem.remove_path(path)
    return rows


def _list_versions(run_directory: str, prefix: str) -> list[str]:
    """Return the completely written versions, oldest first."""
    directory = f"{run_directory}/{EMBEDDING_DIRECTORY}"
    paths = (f"{directory}/{name}" for name in sorted(filesystem.list_names(directory)) if name.startswith(prefix))
    return [path for path in paths if filesystem.exists(f"{path}/{FILE_LIST}")]


def _embed_batch(encoder: str, batch: pa.RecordBatch) -> list[pa.Array]:
    model, batch_size = get_cached(encoder, partial(_load_encoder, encoder)), 32 if get_device() == CPU else 256
    texts = [unicodedata.normalize("NFKC", text) for text in batch[TEXT_COLUMN].to_pylist()]
    embeddings = model.encode(texts, batch_size=batch_size, show_progress_bar=False)
    return [batch[TEXT_COLUMN], to_sketch_array(sketch_embeddings(embeddings))]


def _load_encoder(encoder: str) -> Any:
    from sentence_transformers import SentenceTransformer  # an extra

    return SentenceTransformer(encoder, device=str(get_device()))
