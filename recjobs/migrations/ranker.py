"""Format 1 rankers, which have no `format` field."""

from typing import Any

from recjobs.migrations.keys import FORMAT, rename_keys

_FIELDS = {"members": "retrievers", "forest": "tree_ensemble", "ranks_new": "ranks_new_items"}
_MODEL_FEATURES = {"place": "rank", "lead": "min_max_score", "share": "score_ratio"}
_FEATURES = {  # in all other names, spaces and dots become underscores
    "rise": "fast_growth", "slow rise": "slow_growth", "item idle": "item_recency", "user idle": "user_recency",
    "history": "history_length", "activity": "user_activity", "span": "history_span",
    "taste for novelty": "mean_age_at_event", "usual popularity": "mean_popularity",
    "usual slow rise": "mean_slow_growth", "usual item age": "mean_item_age", "age gap": "item_age_gap",
    "age at last visit": "age_at_last_event", "launched since": "launched_after_last_event",
    "user idle x trend": "user_recency_x_trend", "history x trend": "history_length_x_trend",
    "novelty x age": "age_at_event_x_item_age", "met": "is_repeat", "met lately": "repeat_recency",
    "like the history": "history_similarity", "like the last visit": "session_similarity",
    "like the recent": "recent_similarity", "like the disliked": "negative_similarity",
    "affinity": "content_similarity", "new": "is_new_item",
}  # fmt: skip


def upgrade_ranker(ranker: dict[str, Any]) -> dict[str, Any]:
    """Convert the JSON of a `Ranker`, keeping the order of `weights`. A current one is returned unchanged."""
    if "format" in ranker:
        return ranker
    weights = {_rename_feature(name): weight for name, weight in ranker["weights"].items()}
    return rename_keys(ranker, _FIELDS) | {"format": FORMAT, "weights": weights}


def _rename_feature(name: str) -> str:
    model, separator, feature = name.partition(": ")
    if separator:
        return f"{model}.{_MODEL_FEATURES.get(feature, feature)}"
    return _FEATURES.get(name, name.replace(" ", "_").replace(".", "_"))
