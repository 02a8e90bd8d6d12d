"""The text that is printed when a run ends."""

from recjobs.manifests.run import RunManifest
from recjobs.metrics import Metric
from recjobs.options import format_duration
from recjobs.sources.signals import has_unrated_value
from recjobs.sources.versions import describe_version
from recjobs.use_cases import get_trained_use_cases
from recjobs.use_cases.base import CheckResult

_HEADINGS = {"ndcg": "NDCG", "recall": "recall", "hit_rate": "hit rate", "mrr": "MRR", "map": "MAP"}
_HEADINGS |= {"revenue": "revenue", "revenue_recall": "revenue recall"}
_HEADINGS |= {"coverage": "coverage", "rmse": "RMSE", "mae": "MAE", "seconds": "seconds"}
_NEWLINE = "\n" + " " * 13


def format_summary(run: RunManifest, dry_run: bool = False, report_path: str = "") -> str:
    data, source, counts = run.require_data(), run.spec.sources["events"], run.counts
    anonymous = f" ({counts['anonymous events']:,} anonymous)" if counts["anonymous events"] else ""
    checks, passed = (run.gate.checks, run.gate.passed) if run.gate else ([], True)
    results = run.models.results if run.models else {}
    fields = {
        "source": f"{source.table}, {describe_version(source.version)}",
        "events": f"{counts['events']:,}{anonymous} of {counts['users']:,} users and {counts['items']:,} items",
        "rejected": ", ".join(f"{count:,} {cause}" for cause, count in data.profile.rejected_counts.items()),
        **format_signals(run),
        "start": data.warm_start_run_id and f"warm, from the weights of run {data.warm_start_run_id}",
        "models": run.spec.origin and "those of run {} in {}".format(*run.spec.origin),
        **{
            name: result.describe().replace("; ", _NEWLINE if name == "blend" else "; ")
            for name, result in results.items()
        },
        "tables": _NEWLINE.join(f"{name}: {text}" for name, text in describe_use_cases(run).items()),
        "gate": format_checks(checks) if dry_run or not passed else run.result and "passed",
        "lists": run.result and format_list_counts(run),
        "new items": run.result and format_new_items(run),
        "time": ", ".join(f"{stage} {seconds:.0f} s" for stage, seconds in run.seconds.items()),
        "report": report_path,
    }
    headline = {
        "prepared": f"Prepared run {run.run_id}. Next: recjobs train --output {run.output}",
        "trained": f"Trained run {run.run_id}. Next: recjobs publish --output {run.output}",
        "evaluated": f"Evaluated run {run.run_id}. Its rows are in the metrics table of {run.output}",
        "published": f"Published run {run.run_id} to {run.output}",
    }[run.stage]
    if dry_run:
        headline = f"Run {run.run_id} {'passes' if passed else 'fails'} the gate. Nothing was published."
    lines = [headline, *(f"  {label:<10} {text}" for label, text in fields.items() if text)]
    if run.evaluation:
        lines += ["", format_metric_caption(run), *_align_columns(build_metric_table(run) if run.metrics else [])]
    if rows := build_use_case_table(run):
        lines += ["", "The other tables, on held-out events (± 95%):", *_align_columns(rows)]
    return "\n".join(lines)


def build_use_case_table(run: RunManifest) -> list[list[str]]:
    """Return the headings and one row for each table that has a model of its own, or nothing without any."""
    rows = []
    for name, metrics in run.evaluation.use_cases.items() if run.evaluation else ():
        use_case, ndcgs = get_trained_use_cases()[name], [metric for metric in metrics if metric.metric == "ndcg"]
        cells = [str(ndcgs[0].k), *map(_format_metric, ndcgs)] if ndcgs else ["", "not measured", ""]
        rows.append([name, *cells, use_case.baseline, f"{ndcgs[0].users if ndcgs else 0:,} {use_case.query_noun}"])
    return [["", "top", "NDCG", "baseline", "baseline's lists", "measured on"], *rows] if rows else []


def describe_use_cases(run: RunManifest) -> dict[str, str]:
    """Return how each table's own model was trained, by the table's name."""
    return {name: run.models.use_cases[name].describe() for name in run.require_data().use_cases} if run.models else {}


def format_signals(run: RunManifest) -> dict[str, str]:
    """Return how the event types, the ratings and the items table were read, by label."""
    if not (profile := run.profile):
        return {}
    signals, options, rating_name = profile.signals, run.settings.signals, run.settings.columns.rating
    types = [f"{one.name or 'no type'} {one.count:,} (weight {one.weight:g})" for one in signals.event_types]
    if types and (other_count := signals.event_count - sum(one.count for one in signals.event_types)):
        types.append(f"other types {other_count:,}")
    dislikes = []
    if signals.event_count:
        dislikes.append(
            f"{signals.negative_count:,} ({signals.negative_count / signals.event_count:.1%} of the events)"
        )
        dislikes[-1] += ", counting partial returns of a return type" if run.settings.columns.quantity else ""
    threshold = run.data.min_positive_rating if run.data else signals.min_positive_rating
    if rating_name and threshold is not None:
        has_unrated = signals.event_count and has_unrated_value(options, threshold)
        dislikes.append(f"ratings below {threshold:g}" + (", except 0, which means unrated" if has_unrated else ""))
    elif rating_name:
        dislikes.append(
            f"{rating_name} is not a rating scale, so no value is a dislike unless signals.liked_from is set"
        )
    conflicts = profile.conflicting_item_count and (
        f"item ids whose rows differ under the rules: {profile.conflicting_item_count:,}; the strictest result applies"
    )
    repeats = (
        signals.repeat_share >= 0.005 and f"{signals.repeat_share:.0%} of the purchases repeat one of an earlier day"
    )
    reads_purchases = run.settings.columns.quantity or run.settings.columns.value or (run.data and run.data.use_cases)
    purchases = reads_purchases and ", ".join(one.name or "no type" for one in signals.list_purchase_types())
    encoder = run.settings.attributes.encoder
    fields = {
        "types": ", ".join(types),
        "purchases": purchases,
        "dislikes": "; ".join(dislikes),
        "repeats": repeats,
        "duplicates": conflicts,
        "text": ", ".join(profile.content.texts) + (f", also embedded by {encoder}" if encoder else ""),
        "embeddings": ", ".join(f"{name} ({width:,} numbers)" for name, width in profile.content.embeddings.items()),
    }
    return {label: text for label, text in fields.items() if text}


def format_checks(checks: list[CheckResult]) -> str:
    return _NEWLINE.join(f"{'ok  ' if check.passed else 'FAIL'} {check.text}" for check in checks)


def format_list_counts(run: RunManifest) -> str:
    counts = run.counts
    text = f"{counts['lists']:,}, each of {run.settings.top_n} items, from {run.model}"
    if counts["back-filled"]:
        text += f"; {counts['back-filled']:,} rows backfilled from trending"
    if counts["short lists"]:
        text += f"; {counts['short lists']:,} lists are shorter, for lack of unseen items that the rules allow"
    return text


def format_new_items(run: RunManifest) -> str:
    if not (item_count := run.counts.get("new items")):
        return ""
    text = f"{item_count:,} eligible items without events, in {run.counts['new item rows']:,} rows"
    return text if run.settings.rules.new_item_share else f"{text}. To reserve slots, set rules.new_item_share"


def format_metric_caption(run: RunManifest) -> str:
    if not run.metrics:
        cause = "no returning user interacted with an unseen item in the held-out events"
        return f"Quality was not measured: {cause}{', or the origin no longer has them' if run.spec.origin else ''}."
    split, first = run.dataset.split, run.metrics[0]
    held_out = {
        "time": f"the last {format_duration((split.ends_us[2] - split.ends_us[1]) / 1e6)}",
        "leave_one_out": "their last event",
        "random": "a random tenth of their events",
    }[split.kind]
    if run.warm_start_run_id:
        return f"The previous publication's top {first.k} for {first.users:,} users, on the events since (± 95%):"
    return f"Top {first.k} for {first.users:,} users, on {held_out}, held out from these models (± 95%):"


def build_metric_table(run: RunManifest) -> list[list[str]]:
    """Return the headings and one row for each model, at the first cutoff."""
    metrics = [metric for metric in run.metrics if metric.k in (run.metrics[0].k, None)]
    cells = {(metric.model, metric.metric): _format_metric(metric) for metric in metrics}
    cells |= {(metric.model, "seconds"): f"{metric.seconds:.0f}" for metric in metrics}
    names = [name for name in _HEADINGS if any(name == metric for _, metric in cells)]
    models = dict.fromkeys(metric.model for metric in metrics)
    return [["", *map(_HEADINGS.__getitem__, names)], *([m, *(cells.get((m, n), "") for n in names)] for m in models)]


def _align_columns(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return [f"  {row[0]:<{widths[0]}}" + "".join(map(str.rjust, row[1:], widths[1:])) for row in rows]


def _format_metric(metric: Metric) -> str:
    if metric.metric == "coverage":
        return f"{metric.value:.1%}"
    has_interval = metric.high and metric.metric in ("ndcg", "hit_rate", "revenue", "rmse")
    return f"{metric.value:.4f}" + (f" ±{(metric.high or 0) - metric.value:.4f}" if has_interval else "")
