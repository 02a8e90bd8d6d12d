"""The checks that must pass before a publication. Each fails only on a clear case, so that noise never blocks one."""

import math
from dataclasses import replace
from functools import partial
from itertools import chain

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from recjobs.config.schema import GateOptions
from recjobs.datasets.source_counts import SourceCounts
from recjobs.errors import GateError
from recjobs.manifests.live import LivePublication
from recjobs.manifests.run import GateResult, RunManifest
from recjobs.manifests.run_store import RETAINED_RUN_COUNT, RunStore
from recjobs.metrics import Metric
from recjobs.rank.blend import BLEND
from recjobs.runtime.concurrency import run_concurrently
from recjobs.storage.output_store import OutputStore, TableSpec
from recjobs.use_cases import USE_CASES
from recjobs.use_cases.base import CheckResult, GateSample, ScoringInputs

MIN_LOSS_COUNT, MIN_TEST_USERS, SAMPLE_SIZE = 5, 50, 2000
# The fractions of the catalog that may be lost: as rows or values, and as items that fail `rules.eligible`.
MAX_CATALOG_LOSS, MAX_WITHDRAWAL, MAX_COMPARABLE_WITHDRAWAL = 0.4, 0.9, 0.25
# NDCG fails if it is below these ratios of its baselines, and also lower by this many standard errors.
MIN_TRENDING_RATIO, MIN_PREVIOUS_RATIO, STANDARD_ERRORS = 0.8, 0.5, 3
MIN_BASELINE_RATIO = 0.5  # for the other tables, whose queries share users and so are noisier than they appear


def raise_on_failed_checks(checks: list[CheckResult], force: bool) -> str | None:
    """Raise `GateError` if a check failed. With `force`, return a description of the failed checks instead."""
    failures = " ".join(check.text for check in checks if not check.passed)
    if failures and not force:
        raise GateError(
            f"Quality gate failed: {failures} The recommendations table is unchanged. If this is expected, add --force."
        )
    return f"Forced. {failures}" if failures else None


def check_loss(label: str, previous_count: float, count: int, max_loss: float) -> CheckResult:
    has_fallen = previous_count - count > max(max_loss * previous_count, MIN_LOSS_COUNT) or previous_count > count == 0
    return CheckResult(passed=not has_fallen, text=f"The {label} fell from {previous_count:,.0f} to {count:,}.")


def check_source_counts(live: LivePublication | None, current: SourceCounts, options: GateOptions) -> list[CheckResult]:
    """Fail on what looks like a broken feed. Erasing users, deleting a bot and withdrawing items do not."""
    if live is None:
        return []
    previous, checks = live.manifest.source_counts, []
    retained = max(0, 1 - max(0, current.erased_users - previous.erased_users) / max(1, previous.users))
    for name in ("events", "users", "items"):
        checks.append(check_loss(name, retained * getattr(previous, name), getattr(current, name), options.max_loss))
        if name in previous.typical and getattr(current, name):
            typical = check_loss(name, retained * previous.typical[name], current.typical[name], options.max_loss)
            checks = checks[:-1] if typical.passed and previous.typical[name] else checks
    for key in sorted(previous.table_rows.keys() & current.table_rows.keys()):
        share, max_loss = (1, MAX_CATALOG_LOSS) if key == "items" else (retained, 0)
        counts = share * previous.table_rows[key], current.table_rows[key]
        checks.append(check_loss(f"rows of the {key} table", *counts, max(options.max_loss, max_loss)))
    for field, verb, max_loss in [
        ("eligible_items", "meet", MAX_WITHDRAWAL),
        ("evaluated_items", "have a value for", MAX_CATALOG_LOSS),
    ]:
        for rule in getattr(previous, field).keys() & getattr(current, field).keys():
            counts = getattr(previous, field)[rule], getattr(current, field)[rule]
            label = f'items that {verb} rules.eligible = "{rule}"'
            checks.append(check_loss(label, *counts, max(options.max_loss, max_loss)))
    failures = [check for check in checks if not check.passed]
    return failures or [CheckResult(passed=True, text="No source count fell as it does when a feed is broken.")]


def has_large_withdrawal(previous: SourceCounts, current: SourceCounts) -> bool:
    """Return whether so many items became ineligible that metrics and coverage are no longer comparable."""
    counts = previous.eligible_items.items()
    return any(
        current.eligible_items.get(rule, count) < (1 - MAX_COMPARABLE_WITHDRAWAL) * count for rule, count in counts
    )


def check_run(runs: RunStore, run: RunManifest, inputs: ScoringInputs, live: LivePublication | None) -> GateResult:
    """Run every check of a trained run against the `live` publication."""
    live_run = older = live.run if live else None
    previous_runs: list[RunManifest] = []
    while older and len(previous_runs) < RETAINED_RUN_COUNT:
        previous_runs.append(older)
        older = runs.load(older.previous_run_id)
    checks = check_source_counts(live, inputs.data.source_counts, run.settings.gate) + check_quality(run, previous_runs)
    checks += check_use_cases(run) + check_tables(runs.output, inputs, run, live_run)
    return GateResult(checks=checks, previous_run_id=live_run.run_id if live_run else None)


def check_quality(run: RunManifest, previous_runs: list[RunManifest]) -> list[CheckResult]:
    """Compare the run's NDCG with trending's, and with the median of the comparable `previous_runs`."""
    in_sample = run.evaluation.in_sample_ndcg if run.evaluation else None
    ndcg, trending = in_sample or run.get_ndcg(), run.get_ndcg("trending")
    predicts_ratings = run.model not in (None, BLEND) and run.settings.get_model_class(str(run.model)).predicts_ratings
    if not ndcg or not trending or ndcg.users < MIN_TEST_USERS or predicts_ratings:
        text = f"Quality is not checked: there are under {MIN_TEST_USERS} test users, or the model predicts ratings."
        return [CheckResult(passed=True, text=text)]
    text = f"NDCG is {ndcg.value:.4f}" + (" on the events that it was just trained on" if in_sample else "")
    passed = not _is_below(ndcg, trending, MIN_TRENDING_RATIO)
    checks = [CheckResult(passed=passed, text=f"{text}; trending's is {trending.value:.4f}.")]
    # A warm run's own metrics are those of the previous publication, on the same events.
    comparable = [run] if in_sample else [other for other in previous_runs if _are_comparable(other, run)]
    pairs = [(other.get_ndcg(), other.get_ndcg("trending")) for other in comparable]
    if baselines := sorted(((model, base) for model, base in pairs if model and base), key=lambda pair: pair[0].value):
        median, its_trending = baselines[(len(baselines) - 1) // 2]
        # If trending fell too, the window is harder, and the threshold falls with it.
        ratio = MIN_PREVIOUS_RATIO * min(1, trending.value / its_trending.value if its_trending.value else 1)
        passed = not _is_below(ndcg, median, ratio)
        checks.append(CheckResult(passed=passed, text=f"{text}; earlier it was {median.value:.4f}."))
    return checks


def check_use_cases(run: RunManifest) -> list[CheckResult]:
    """Compare each table's own model with its baseline. A warm run keeps the models that a cold run checked."""
    checks = []
    for name, metrics in run.evaluation.use_cases.items() if run.evaluation and not run.warm_start_run_id else ():
        if (ndcgs := [metric for metric in metrics if metric.metric == "ndcg"]) and ndcgs[0].users >= MIN_TEST_USERS:
            text = f"The NDCG of {name} is {ndcgs[0].value:.4f}; its baseline's is {ndcgs[1].value:.4f}."
            checks.append(CheckResult(passed=not _is_below(ndcgs[0], ndcgs[1], MIN_BASELINE_RATIO), text=text))
    return checks


def check_tables(
    output: OutputStore, inputs: ScoringInputs, run: RunManifest, live_run: RunManifest | None
) -> list[CheckResult]:
    """Run each use case's checks on a sample of the changed users."""

    def read_published(spec: TableSpec) -> DataFrame | None:
        rows = output[spec].read() if live_run and output[spec].exists() else None
        return (
            sample_users(inputs.changes.filter(rows), _count_users(inputs))
            if rows and "user_id" in spec.columns
            else rows
        )

    ndcg, live_ndcg = run.get_ndcg(), live_run.get_ndcg() if live_run else None
    has_kept_quality = not run.warm_start_run_id and ndcg and live_ndcg and ndcg.value >= 0.9 * live_ndcg.value > 0
    may_lose_coverage = bool(has_kept_quality or (live_run and not _are_comparable(live_run, run)))
    sample = GateSample(sample_inputs(inputs), read_published, may_lose_coverage)
    actions = (partial(case.check_rows, sample) for case in USE_CASES if case.is_enabled(inputs))
    return list(chain.from_iterable(run_concurrently(*actions)))


def sample_inputs(inputs: ScoringInputs) -> ScoringInputs:
    histories = sample_users(inputs.histories, _count_users(inputs)).repartition(1)
    return replace(inputs, histories=histories, max_items=SAMPLE_SIZE)


def sample_users(rows: DataFrame, user_count: int) -> DataFrame:
    """Keep the rows of about `SAMPLE_SIZE` of `user_count` users, the same ones in every table."""
    return rows.where(F.pmod(F.xxhash64("user_id"), F.lit(math.ceil(max(user_count, 1) / SAMPLE_SIZE))) == 0)


def _count_users(inputs: ScoringInputs) -> int:
    return inputs.data.profile.counts.users if inputs.changes.users is None else inputs.changes.user_count


def _is_below(metric: Metric, baseline: Metric, ratio: float) -> bool:
    standard_error = math.hypot(metric.standard_error or 0, baseline.standard_error or 0)
    return metric.value < min(ratio * baseline.value, baseline.value - STANDARD_ERRORS * standard_error)


def _are_comparable(earlier: RunManifest, later: RunManifest) -> bool:
    """Other rules, other evaluation settings or fewer eligible items may legitimately change the metrics."""
    if earlier.data and later.data and has_large_withdrawal(earlier.data.source_counts, later.data.source_counts):
        return False
    return all(
        getattr(earlier.settings, name) == getattr(later.settings, name)
        for name in ("rules", "objective", "evaluation")
    )
