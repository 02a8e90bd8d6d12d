"""The page's charts, as SVG. They do not use pyplot, so a notebook's own figures are unaffected."""

import io

import numpy as np
from markupsafe import Markup
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from recjobs.manifests.run import RunManifest
from recjobs.train.spec import TrainingResult

PRIMARY_COLOR, SECONDARY_COLOR, BASELINE_COLOR, TEXT_COLOR = "#1f5fbf", "#9db9e3", "#a5abb3", "#4b535d"


def plot_quality(run: RunManifest) -> Markup:
    scores = [metric for metric in run.metrics if metric.metric == "ndcg" and metric.k == run.metrics[0].k]
    scores.sort(key=lambda metric: metric.value)
    models, values = [score.model for score in scores], [score.value for score in scores]
    axes = _create_axes(0.8 + 0.34 * len(scores), f"NDCG@{scores[0].k}, with its 95% interval")
    colors = [{"trending": BASELINE_COLOR, run.model: PRIMARY_COLOR}.get(model, SECONDARY_COLOR) for model in models]
    errors = [[abs((getattr(score, end) or score.value) - score.value) for score in scores] for end in ("low", "high")]
    axes.barh(models, values, 0.62, xerr=errors, color=colors, ecolor=TEXT_COLOR)
    if "trending" in models:
        axes.axvline(values[models.index("trending")], color=TEXT_COLOR, linestyle=":", linewidth=1)
    return _to_svg(axes, "Each model's quality, beside trending's")


def plot_learning_curves(results: dict[str, TrainingResult]) -> Markup:
    axes = _create_axes(2.6, "training steps")
    axes.set_ylabel("on validation", color=TEXT_COLOR)
    for name, result in results.items():
        if checks := [check for check in result.curve if check.score is not None]:
            scores = np.array([check.score for check in checks], float)
            label = f"{name}, {'RMSE' if scores.max() < 0 else 'NDCG'}"
            axes.plot([check.step for check in checks], abs(scores), marker=".", label=label)
    axes.legend(frameon=False)
    return _to_svg(axes, "Learning curves")


def plot_popularity_bias(shares: dict[str, tuple[float, float]]) -> Markup:
    axes, positions = _create_axes(2.6, "items, by popularity"), np.arange(len(shares))
    interactions, lists = np.array(list(shares.values())).T
    axes.bar(positions - 0.19, interactions, 0.36, color=BASELINE_COLOR, label="share of the interactions")
    axes.bar(positions + 0.19, lists, 0.36, color=PRIMARY_COLOR, label="share of the lists")
    axes.set_xticks(positions, list(shares))
    axes.set_ylim(0, 1)
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.legend(frameon=False)
    return _to_svg(axes, "Popularity bias")


def plot_stage_times(seconds: dict[str, float]) -> Markup:
    axes = _create_axes(0.7 + 0.34 * len(seconds), "seconds")
    axes.barh(list(seconds), list(seconds.values()), 0.62, color=SECONDARY_COLOR)
    axes.invert_yaxis()
    return _to_svg(axes, "Time for each stage")


def _create_axes(height: float, x_label: str) -> Axes:
    axes = Figure((5, height)).add_axes((0.16, 0.5 / height, 0.82, 1 - 0.58 / height))
    axes.set_xlabel(x_label, color=TEXT_COLOR)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(BASELINE_COLOR)
    axes.tick_params(color=BASELINE_COLOR, labelcolor=TEXT_COLOR)
    return axes


def _to_svg(axes: Axes, label: str) -> Markup:
    figure, svg, metadata = axes.get_figure(), io.StringIO(), dict.fromkeys(("Creator", "Date", "Format", "Type"))
    assert isinstance(figure, Figure)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg", transparent=True, metadata=metadata)
    return Markup('<svg role="img" aria-label="{}"').format(label) + Markup(svg.getvalue().partition("<svg")[2])
