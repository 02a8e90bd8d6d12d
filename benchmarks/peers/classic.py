"""Popularity, implicit's kNN and ALS, Spark's ALS and a TF-IDF profile, each with the grid that it is tuned on."""

import numpy as np
import pandas as pd
import scipy.sparse
from implicit.als import AlternatingLeastSquares
from implicit.nearest_neighbours import BM25Recommender, CosineRecommender, TFIDFRecommender
from pyspark.ml.recommendation import ALS
from pyspark.sql import SparkSession
from sklearn.feature_extraction.text import TfidfVectorizer
from threadpoolctl import threadpool_limits

from benchmarks.peers import to_list_rows

DAY = 86_400
KNN_MODELS = {"cosine": CosineRecommender, "tfidf": TFIDFRecommender, "bm25": BM25Recommender}


class InteractionMatrix:
    """The log's distinct pairs. All count as seen; with `days`, only those of the last `days` are trained on."""

    def __init__(self, past, users, days):
        (rows, user_ids), (columns, self.items) = pd.factorize(past.user_id), pd.factorize(past.item_id)
        is_recent = (past.timestamp > past.timestamp.max() - (days or np.inf) * DAY).to_numpy()
        shape, self.users, self.rows = (len(user_ids), len(self.items)), users, user_ids.get_indexer(users)
        self.seen, self.training = (
            scipy.sparse.csr_matrix((np.ones(mask.sum()), (rows[mask], columns[mask])), shape).sign()
            for mask in (np.ones_like(is_recent), is_recent)
        )

        self._pairs = pd.DataFrame(
            {"row": rows, "column": columns, "age": past.timestamp.max() - past.timestamp.to_numpy()}
        )

    def decay(self, half_life_days):
        """Return the pairs, each weighted by the age of its newest event."""
        pairs = self._pairs.groupby(["row", "column"], as_index=False).age.min()
        weights = np.maximum(0.5 ** (pairs.age / DAY / half_life_days), 1e-12)
        return scipy.sparse.csr_matrix((weights, (pairs.row, pairs.column)), self.seen.shape, np.float32)

    def select_top_k(self, scores):
        """Popularity breaks ties, and so also fills short lists."""
        scores = scores + 1e-12 * np.asarray(self.training.sum(0))
        scores[self.seen[self.rows].nonzero()] = -np.inf
        top_items = np.argpartition(-scores, 10)[:, :10]
        top_items = np.take_along_axis(top_items, np.argsort(-np.take_along_axis(scores, top_items, 1)), 1)
        return to_list_rows(self.users, self.items.to_numpy()[top_items])


def recommend_popular(past, users, days=None):
    matrix = InteractionMatrix(past, users, days)
    return matrix.select_top_k(np.zeros((len(users), len(matrix.items))))


def recommend_knn(past, users, days, kind, neighbors):
    matrix = InteractionMatrix(past, users, days)
    model = KNN_MODELS[kind](neighbors)
    model.fit(matrix.training, show_progress=False)
    return matrix.select_top_k((matrix.seen[matrix.rows] @ model.similarity).toarray())


def recommend_implicit_als(past, users, days, alpha, penalty):
    matrix = InteractionMatrix(past, users, days)
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(64, penalty, alpha, random_state=0)
        model.fit(matrix.training, show_progress=False)
        vectors = model.recalculate_user(matrix.rows, matrix.seen[matrix.rows])
    return matrix.select_top_k(vectors @ model.item_factors.T)


def recommend_decayed_popular(past, users, half_life_days):
    matrix = InteractionMatrix(past, users, None)
    return matrix.select_top_k(np.asarray(matrix.decay(half_life_days).sum(0)).repeat(len(users), 0))


def recommend_decayed_als(past, users, half_life_days, penalty):
    matrix = InteractionMatrix(past, users, None)
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(64, penalty, 10, random_state=0)
        model.fit(matrix.decay(half_life_days), show_progress=False)
    return matrix.select_top_k(model.user_factors[matrix.rows] @ model.item_factors.T)


def recommend_by_tfidf(past, users, items, half_life_days, analyzer):
    """Rank the `items` with `is_new` by the cosine of their title with the user's titles."""
    matrix, ngram_range = InteractionMatrix(past, users, None), (1, 2) if analyzer == "word" else (3, 4)
    vectors = TfidfVectorizer(analyzer=analyzer, ngram_range=ngram_range, sublinear_tf=True).fit_transform(
        items.title.fillna("")
    )
    profiles = matrix.decay(half_life_days)[matrix.rows] @ vectors[pd.Index(items.item_id).get_indexer(matrix.items)]
    scores = (profiles @ vectors[items.is_new.to_numpy()].T).toarray()
    return to_list_rows(users, items.item_id[items.is_new].to_numpy()[np.argsort(-scores)[:, :10]])


def recommend_spark_als(past, users, days, alpha, penalty):
    matrix = InteractionMatrix(past, users, days)
    rows = pd.DataFrame(dict(zip(("user", "item"), matrix.training.nonzero(), strict=True))).assign(rating=1.0)
    als = ALS(rank=64, implicitPrefs=True, alpha=alpha, regParam=penalty, numUserBlocks=2, numItemBlocks=2, seed=0)
    model, factors = als.fit(SparkSession.getActiveSession().createDataFrame(rows)), []
    for factor_rows, size in zip((model.userFactors, model.itemFactors), matrix.seen.shape, strict=True):
        factors.append(np.zeros((size, 64)))
        table = factor_rows.toPandas()
        factors[-1][table.id] = np.stack(table.features)
    return matrix.select_top_k(factors[0][matrix.rows] @ factors[1].T)


GRIDS = {
    "recent popularity": (recommend_popular, {"days": [1, 3, 7, 14, 30, 90]}),
    "implicit kNN": (recommend_knn, {"days": [None, 120, 30], "kind": list(KNN_MODELS), "neighbors": [50, 500]}),
    "implicit ALS": (recommend_implicit_als, {"days": [None, 120, 30], "alpha": [5, 20], "penalty": [10, 100]}),
    "decayed popularity": (recommend_decayed_popular, {"half_life_days": [1, 2, 4, 14, 56]}),
    "decayed implicit ALS": (recommend_decayed_als, {"half_life_days": [14, 30, 56, 120], "penalty": [10, 100]}),
    "Spark ALS": (recommend_spark_als, {"days": [None, 60], "alpha": [10], "penalty": [0.1, 1]}),
}
TFIDF_GRID = {"half_life_days": [14, 56, np.inf], "analyzer": ["word", "char_wb"]}
