"""Hashes text and embeddings to tokens below `TOKEN_COUNT`, so that one sparse representation serves all content."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import njit

from recjobs.kernels.ragged import Ragged

TOKEN_COUNT = 2**22
TITLE_WORDS = 12  # the first words of a text, which also give word bigrams and character 4-grams
SKETCH_WIDTH = 256
SKETCH_TOKENS, _SKETCH_AXES = 64, 8  # each token is the nearest of this many random axes, and its sign
_BLOCK_ROWS = 2**14
_SPACE, _MULTIPLIER = ord(" "), np.uint64(0x9E3779B97F4A7C15)
_REPLACEMENTS = {
    r"[\x{300}-\x{36f}]": "",  # accents
    r"<[a-z/][^<>]*>|[^\pL\pN\pM]": " ",  # HTML tags and punctuation
    r"([\p{Han}\p{Hiragana}\p{Katakana}])": r" \1 ",  # these scripts have no spaces, so each character is a word
}


def tokenize_texts(texts: pa.Array, max_tokens: int) -> Ragged:
    """Return the first `max_tokens` distinct tokens of each text, ignoring letter case, accents and punctuation."""
    lengths, blocks = np.zeros(len(texts), np.int64), [np.zeros(0, np.int32)]
    for start in range(0, len(texts), _BLOCK_ROWS):
        block = pc.utf8_lower(pc.utf8_normalize(texts.slice(start, _BLOCK_ROWS).fill_null(""), "NFKD"))
        for pattern, replacement in _REPLACEMENTS.items():
            block = pc.replace_substring_regex(block, pattern, replacement)
        characters = np.frombuffer(" ".join(["", *block.to_pylist(), ""]).encode("utf-32-le"), np.uint32)
        offsets = np.append(0, np.cumsum(pc.utf8_length(block).to_numpy() + 1))
        tokens = np.full((len(block), max_tokens), -1, np.int32)
        _fill_text_tokens(characters, offsets, tokens)
        lengths[start : start + len(block)] = (tokens >= 0).sum(1)
        blocks.append(tokens[tokens >= 0])
    return Ragged.from_lengths(lengths, np.concatenate(blocks))


def sketch_embeddings(embeddings: np.ndarray, seed: int = 0) -> np.ndarray:
    """Project [rows, d] to int8 [rows, `SKETCH_WIDTH`], preserving cosines. A zero or non-finite row gives zeros.

    The sum of sketches with different seeds represents the concatenation of their embeddings.
    """
    projection = np.random.RandomState(seed).standard_normal((embeddings.shape[1], SKETCH_WIDTH))
    embeddings = np.where(np.isfinite(embeddings).all(1, keepdims=True), embeddings, 0).astype(np.float64)
    norms = np.linalg.norm(embeddings, axis=1, keepdims=True)
    return (32 * (embeddings / np.where(norms > 0, norms, 1)) @ projection).round().clip(-127, 127).astype(np.int8)


def tokenize_sketches(sketches: np.ndarray) -> Ragged:
    """Cross-polytope hashing: the higher the cosine of two centered rows, the more tokens they share.

    A row of zeros gets none. All arithmetic is on integers that float32 holds, so the result is exact.
    """
    is_present = sketches.any(1)
    rows = np.flatnonzero(is_present)
    center = (sketches.sum(0, dtype=np.int64) / max(1, len(rows))).round().astype(np.float32)
    axes = (8 * np.random.RandomState(0).standard_normal((sketches.shape[1], SKETCH_TOKENS * _SKETCH_AXES))).round()
    tokens = np.empty((len(rows), SKETCH_TOKENS), np.int32)
    for start in range(0, len(rows), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        dots = ((sketches[rows[block]] - center) @ axes.astype(np.float32)).reshape(-1, SKETCH_TOKENS, _SKETCH_AXES)
        tokens[block] = np.dstack([dots, -dots]).argmax(2) + 2 * _SKETCH_AXES * np.arange(SKETCH_TOKENS)
    return Ragged.from_lengths(SKETCH_TOKENS * is_present, tokens.ravel())


@njit(cache=True, nogil=True)
def _fill_text_tokens(characters: np.ndarray, offsets: np.ndarray, output: np.ndarray) -> None:
    """Row `r` of `characters` runs from the space at `offsets[r]` to the one at `offsets[r + 1]`."""
    last_rows = np.full(TOKEN_COUNT, -1, np.int32)
    hashes = np.empty(output.shape[1] + 2, np.uint64)
    for row in range(len(output)):
        start, word_count, token_count, previous_word = offsets[row], 0, 0, np.uint64(0)
        for stop in range(offsets[row] + 1, offsets[row + 1] + 1):
            if characters[stop] != _SPACE:
                continue
            if stop > start + 1:
                hashes[0], hash_count = _hash_characters(characters[start + 1 : stop], 1), 1
                if word_count < TITLE_WORDS:
                    hashes[1], hash_count = (previous_word ^ hashes[0] >> np.uint64(7)) * _MULTIPLIER, 2
                    for first in range(start, min(stop - 2, start + output.shape[1])):
                        hashes[hash_count] = _hash_characters(characters[first : first + 4], 2)
                        hash_count += 1
                previous_word, word_count = hashes[0], word_count + 1
                for value in hashes[:hash_count]:
                    token = np.int64(value >> np.uint64(42))
                    if last_rows[token] != row and token_count < output.shape[1]:
                        last_rows[token], output[row, token_count] = row, token
                        token_count += 1
            start = stop


@njit(cache=True, nogil=True)
def _hash_characters(characters: np.ndarray, seed: int) -> np.uint64:
    value = np.uint64(seed)
    for character in characters:
        value = (value ^ value >> np.uint64(29) ^ np.uint64(character) << np.uint64(8)) * _MULTIPLIER
    return value
