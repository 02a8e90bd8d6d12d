"""The checks of the quality gate, without Spark."""

import json
import tarfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from recjobs.config.schema import GateOptions
from recjobs.datasets.source_counts import SourceCounts
from recjobs.errors import GateError, InputError
from recjobs.manifests.run import EvaluationManifest, RunManifest, RunSpec
from recjobs.metrics import Metric
from recjobs.migrations.manifests import upgrade_run
from recjobs.publishing.quality_gate import check_quality, check_source_counts, check_use_cases
from recjobs.train.spec import ModelsManifest
from recjobs.use_cases.recommendations import check_recommendations
from tests.event_helpers import build_settings


def create_evaluated_run(blend_ndcg, trending_ndcg, user_count=1000, overrides=None):
    metrics = [
        Metric.from_estimate(model, "ndcg", 10, ndcg, (ndcg * (1 - ndcg) / user_count) ** 0.5, user_count)
        for model, ndcg in {"blend": blend_ndcg, "trending": trending_ndcg}.items()
    ]
    return RunManifest(
        directory="work/run",
        spec=RunSpec(output="output", settings=build_settings(overrides), sources={}),
        models=ModelsManifest(published_model="blend", results={}),
        evaluation=EvaluationManifest(metrics=metrics),
    )


def to_rows(items):
    """Convert [users, n] item ids to rows of `recommendations`."""
    users, indices = np.indices(items.shape)
    return pd.DataFrame({"user_id": users.ravel(), "rank": indices.ravel() + 1, "item_id": items.ravel()})


def generate_personalized_rows(seed):
    rng = np.random.default_rng(seed)
    return to_rows(np.array([rng.permutation(25)[:10] + user % 2 * 25 for user in range(100)]))


def generate_collapsed_rows():
    rng = np.random.default_rng(0)
    return to_rows(np.array([rng.permutation(12)[:10] for _ in range(100)]))


def have_passed(checks):
    return all(check.passed for check in checks)


@pytest.fixture
def format_1_run():
    """The `run.json` of a published run."""
    with tarfile.open(Path(__file__).parent / "operations/format_1/lake.tar.xz") as archive:
        return json.load(archive.extractfile(next(one for one in archive if Path(one.name).match("main/*/*/run.json"))))


@pytest.mark.parametrize(
    ("previous_count", "current_count", "expected"),
    [(1000, 800, True), (1000, 700, False), (8, 4, True), (3, 0, False), (10, 10**6, True)],
)
def test_only_a_large_or_total_loss_of_users_fails(previous_count, current_count, expected):
    previous, current = (SourceCounts(events=1, users=count, items=1) for count in (previous_count, current_count))
    live = SimpleNamespace(manifest=SimpleNamespace(source_counts=previous))
    assert have_passed(check_source_counts(live, current, GateOptions())) == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        pytest.param({"eligible_items": {"stock > 0": 122}}, True, id="a third of the items withdrawn"),
        pytest.param({"eligible_items": {"stock > 0": 40}}, True, id="most items withdrawn"),
        pytest.param({"eligible_items": {"stock > 0": 3}}, False, id="nearly all items withdrawn"),
        pytest.param({"table_rows": {"items": 134}}, True, id="a third of the items deleted"),
        pytest.param({"table_rows": {"items": 100}}, False, id="half of the items table missing"),
        pytest.param({"evaluated_items": {"stock > 0": 80}}, False, id="stock mostly null"),
        pytest.param({"events": 10_000, "items": 200}, True, id="a bot deleted"),
        pytest.param(
            {"events": 105_000, "typical": {"events": 4500, "items": 200}}, False, id="half of the events lost"
        ),
        pytest.param({"users": 600, "erased_users": 400}, True, id="users erased"),
        pytest.param({"users": 600, "erasures": 400}, False, id="unknown ids erased"),
        pytest.param({"users": 300, "erased_users": 400}, False, id="users erased and others lost"),
    ],
)
def test_only_what_looks_like_a_broken_feed_fails(changes, expected):
    previous = SourceCounts(
        events=210_000,
        users=1000,
        items=5000,
        typical={"events": 9000, "items": 200},
        table_rows={"items": 200},
        eligible_items={"stock > 0": 182},
        evaluated_items={"stock > 0": 200},
    )
    live = SimpleNamespace(manifest=SimpleNamespace(source_counts=previous))
    assert have_passed(check_source_counts(live, previous.model_copy(update=changes), GateOptions())) == expected


def test_format_1_source_counts_are_migrated(format_1_run):
    counts = SourceCounts(**upgrade_run(format_1_run)["data"]["profile"]["counts"])
    assert counts.table_rows == {"items": format_1_run["census"]["rows of the items table"]}


def test_an_unknown_format_1_source_count_is_rejected(format_1_run):
    format_1_run["census"]["sessions"] = 10
    with pytest.raises(InputError, match='unknown source count "sessions"'):
        upgrade_run(format_1_run)


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        pytest.param(create_evaluated_run(0.28, 0.1), True, id="slightly below earlier runs"),
        pytest.param(create_evaluated_run(0.1, 0.1), False, id="far below earlier runs"),
        pytest.param(create_evaluated_run(0.1, 0.03), True, id="trending fell too"),
        pytest.param(create_evaluated_run(0.1, 0.1, overrides={"rules.max_per.brand": 1}), True, id="rules changed"),
        pytest.param(create_evaluated_run(0.2, 0.4), False, id="far below trending"),
        pytest.param(create_evaluated_run(0, 0.4, user_count=20), True, id="too few test users"),
    ],
)
def test_ndcg_is_compared_with_trending_and_earlier_runs(run, expected):
    previous_runs = [create_evaluated_run(0.3, 0.1), create_evaluated_run(0.33, 0.1)]
    assert have_passed(check_quality(run, previous_runs)) == expected


@pytest.mark.parametrize("user_count", [50, 200, 5000])
def test_sampling_noise_never_fails(user_count):
    """Simulates 300 runs of a model whose expected NDCG equals trending's."""
    ndcg_pairs = np.random.default_rng(0).binomial(user_count, 0.1, (300, 2)) / user_count
    runs = [create_evaluated_run(*pair, user_count) for pair in ndcg_pairs]
    assert all(have_passed(check_quality(run, runs[max(0, i - 3) : i])) for i, run in enumerate(runs))


def test_different_lists_of_equal_coverage_pass():
    new, old = generate_personalized_rows(0), generate_personalized_rows(1)
    assert have_passed(check_recommendations(new, old, may_lose_coverage=False))


@pytest.mark.parametrize("may_lose_coverage", [False, True])
def test_a_coverage_collapse_passes_only_if_justified(may_lose_coverage):
    checks = check_recommendations(generate_collapsed_rows(), generate_personalized_rows(0), may_lose_coverage)
    assert have_passed(checks) == may_lose_coverage


def test_low_coverage_passes_in_a_first_publication():
    assert have_passed(check_recommendations(generate_collapsed_rows(), None, may_lose_coverage=False))


def test_duplicate_items_raise_so_that_force_cannot_override_them():
    with pytest.raises(GateError, match="1 duplicate pairs"):
        check_recommendations(to_rows(np.array([[1, 1]])), None, may_lose_coverage=False)


@pytest.mark.parametrize(
    ("ndcg", "query_count", "expected"), [(0.1, 1000, [False]), (0.25, 1000, [True]), (0.0, 10, [])]
)
def test_a_table_far_below_its_baseline_fails(ndcg, query_count, expected):
    pairs = {"buy_again": ndcg, "buy_again_baseline": 0.4}.items()
    metrics = [Metric.from_estimate(name, "ndcg", 10, value, 0.01, query_count) for name, value in pairs]
    run = create_evaluated_run(0.1, 0.1).add(
        evaluation=EvaluationManifest(metrics=[], use_cases={"buy_again": metrics})
    )
    assert [check.passed for check in check_use_cases(run)] == expected
