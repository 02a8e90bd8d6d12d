"""Decides whether a run can start from the live run's weights, and learn only the events since."""

from datetime import UTC, datetime

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from recjobs.data.dataset import Fold, Split
from recjobs.datasets.builder import DatasetSpec, WarmStart
from recjobs.datasets.splitting import advance_reference_time
from recjobs.manifests.run import RunManifest
from recjobs.publishing.quality_gate import has_large_withdrawal
from recjobs.runtime.logs import logger
from recjobs.settings import is_serving_key

MAX_WINDOWS, MAX_GROWTH = 4, 0.25  # since the last cold run, whose ranker and validation choices a warm run keeps
# The ranker is trained under the first two. A warm run scores its users' segments with the live run's matched items.
_COLD_RUN_RULES = ("rules.seen_", "rules.repeat_after", "rules.match")
_UNCOMPARED_KEYS = ("as_of", "work_dir", "attributes.text")  # the text columns are compared as detected


def plan_warm_start(
    run: RunManifest, spec: DatasetSpec, events: DataFrame, live: RunManifest, last_prepared: RunManifest | None
) -> WarmStart | None:
    """Return None, and log the reason, if the run must be cold."""
    previous = live.require_data()
    split, watermark_us = previous.dataset.split, previous.watermark_us
    (cold_end_us, cold_event_count), recent = previous.cold_start, events.where(F.col("time") > watermark_us)
    now_us, _ = advance_reference_time(recent, split.ends_us[Fold.TEST], cold_event_count)
    window_count, growth = (now_us - cold_end_us) / split.window_us, spec.profile.counts.events / cold_event_count - 1
    has_same_settings = _get_training_settings(run) == _get_training_settings(live)
    last_gate = last_prepared.gate if last_prepared and last_prepared.warm_start_run_id == live.run_id else None
    as_of, watermark = run.settings.as_of, datetime.fromtimestamp(watermark_us / 1e6, UTC)
    requirements = {
        "its settings differ from the last run's": has_same_settings and spec.model_names == previous.model_names,
        "it has a table that the last run did not train": set(spec.use_cases) <= set(previous.use_cases),
        "the live model was trained in another output": not previous.id_map_output,
        "users were purged after the live model was trained": live.spec.purge_count == run.spec.purge_count,
        "many items were withdrawn": not has_large_withdrawal(previous.source_counts, spec.profile.counts),
        "the live model is in another work_dir": live.work_dir == run.work_dir,
        "the log is not split by time": split.kind == "time",
        "a model had no training examples": all(one.usable for one in live.require_models().results.values()),
        "the gate refused the last warm run": not last_gate or last_gate.passed,
        "the items table has other text or embedding columns": spec.profile.content == previous.profile.content,
        "the rating scale changed": spec.rating_levels == previous.dataset.rating_levels,
        "the event weights changed": spec.profile.signals.has_same_weights(
            previous.profile.signals, previous.min_positive_rating
        ),
        "other event types are the purchases": not spec.use_cases
        or spec.profile.signals.min_purchase_weight == previous.profile.signals.min_purchase_weight,
        "as_of is before the live model's newest event": not as_of or as_of > watermark,
        "the log ends before the live model's newest event": now_us <= spec.profile.last_time_us + split.window_us,
        f"{MAX_WINDOWS} holdout windows have passed since the last one": window_count <= MAX_WINDOWS,
        f"the event count changed by over {MAX_GROWTH:.0%} since the last one": abs(growth) <= MAX_GROWTH,
    }
    if reason := next((reason for reason, holds in requirements.items() if not holds), None):
        logger.info(f"This is a cold run: {reason}")
        return None
    logger.info(f"Starting from the weights of run {live.run_id}")
    ends_us = (watermark_us + 1, watermark_us + 1, now_us)
    return WarmStart(live.run_id, previous, Split(kind="time", ends_us=ends_us, window_us=split.window_us))


def _get_training_settings(run: RunManifest) -> dict[str, object]:
    values = run.get_resolved_settings()
    return {
        key: values[key]
        for key in values
        if key.startswith(_COLD_RUN_RULES) or not (is_serving_key(key) or key in _UNCOMPARED_KEYS)
    }
