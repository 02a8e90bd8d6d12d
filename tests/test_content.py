"""Text and embeddings as sparse vectors, and the regression on them."""

import numpy as np
import pyarrow as pa
import pytest

from recjobs.data.content import ItemContent, to_sketch_array
from recjobs.kernels.content_tokens import sketch_embeddings, tokenize_texts
from recjobs.kernels.ragged import Ragged
from recjobs.retrieve.content_regression import L2_PENALTY, ContentRegression


def tokenize(*texts, max_tokens=128):
    tokens = tokenize_texts(pa.array(texts, pa.string()), max_tokens)
    return [tokens[row].tolist() for row in range(len(texts))]


def compute_cosines(**content):
    vectors = ItemContent(Ragged.empty(len(*content.values())), **content).vectors
    return (vectors @ vectors.T).toarray()


@pytest.mark.parametrize("variant", ["CRÈME  BRÛLÉE set", "creme-brulee, SET!", "<b>Creme</b> brulee\nset"])
def test_tokens_ignore_case_accents_punctuation_and_markup(variant):
    expected, actual = tokenize("creme brulee set", variant)
    assert actual == expected != []


@pytest.mark.parametrize("text", [None, "", " ", "!?"])
def test_text_without_words_has_no_tokens_and_leaves_its_neighbors_unchanged(text):
    assert tokenize("red mug", text, "red mug") == [*tokenize("red mug"), [], *tokenize("red mug")]


def test_a_long_text_keeps_its_first_tokens():
    (tokens,), (all_tokens,) = (tokenize("mug " + "x" * 500 + " red teapot", max_tokens=n) for n in (8, 128))
    assert tokens == all_tokens[:8]


@pytest.mark.parametrize(
    "titles",
    [
        ("Wärmflasche rot", "Kinderwärmflaschen blau", "Teekanne grün"),
        ("красный чайник", "чайники для дома", "детская книга"),
        ("赤い湯たんぽ", "子供用湯たんぽカバー", "緑の急須"),
        ("红色热水袋", "儿童热水袋套", "绿茶壶"),
        ("กระเป๋าน้ำร้อนสีแดง", "กระเป๋าน้ำร้อนเด็ก", "หนังสือนิทาน"),
        ("إبريق شاي أحمر", "إبريق شاي كبير", "كتاب أطفال"),
    ],
)
def test_related_titles_are_similar_in_any_script(titles):
    cosines = compute_cosines(texts=pa.array([*titles, titles[2]]))
    assert cosines[0, 1] > 0.3 > cosines[0, 2]


def test_hashed_embeddings_preserve_clusters_despite_a_common_offset():
    rng, clusters = np.random.default_rng(0), np.arange(200) % 20
    embeddings = 5 + rng.normal(size=(20, 48))[clusters] + 0.4 * rng.normal(size=(200, 48))
    cosines = compute_cosines(sketches=to_sketch_array(sketch_embeddings(embeddings)))
    np.fill_diagonal(cosines, 0)
    assert (clusters[cosines.argmax(1)] == clusters).all()


def test_zero_and_non_finite_embeddings_are_missing():
    embeddings = np.array([[0, 0], [np.nan, 1], [np.inf, 1], [1, 2]])
    assert to_sketch_array(sketch_embeddings(embeddings)).is_valid().to_pylist() == [False, False, False, True]


def test_regression_matches_the_closed_form():
    content = ItemContent(Ragged.from_padded(np.stack([np.arange(60) % 4, 4 + np.arange(60) % 5], 1)))
    targets, inputs = np.random.default_rng(0).normal(size=(50, 3)).astype(np.float32), content.vectors.toarray()
    gram = inputs[:50].T @ inputs[:50] + L2_PENALTY * np.eye(9)
    expected = targets.mean(0) + inputs[50:] @ np.linalg.solve(gram, inputs[:50].T @ (targets - targets.mean(0)))
    actual = ContentRegression.fit(content, targets, np.arange(50)).predict(np.arange(50, 60))
    np.testing.assert_allclose(actual, expected, atol=1e-3)
