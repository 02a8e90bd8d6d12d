"""Finds a run's report, or renders it again."""

from recjobs.errors import InputError
from recjobs.manifests.live import find_live
from recjobs.manifests.run_store import RunStore
from recjobs.reporting.content import ReportContent
from recjobs.reporting.report_store import Report, ReportStore
from recjobs.storage.materialization import use_temp_directory
from recjobs.storage.output_store import OutputStore


def find_report(output: OutputStore, run_id: str | None, work_dir: str | None) -> Report:
    """Without `run_id`, return the newest run's, whatever its outcome."""
    live = find_live(runs := RunStore(output))
    last_run = runs.find_prepared() or (live.run if live else None)
    directory = last_run.work_dir if last_run and not work_dir else output.resolve_work_directory(work_dir)
    # The reports of a moved or cloned output name its former location.
    is_inside, reports = directory.startswith(f"{output.location}/"), ReportStore(directory)
    published = {live.run.run_id, *(point.manifest.run_id for point in live.manifest.restore_points)} if live else set()
    contents = {
        content.run.run_id: content
        for content in reports
        if is_inside or content.run.output == output.location or content.run.run_id in published
    }
    run_ids = sorted({*contents, *([live.run.run_id] if live else [])}, reverse=True)
    if not run_ids:
        raise InputError(
            f"No run has ended in {output.location}. First: recjobs run --events TABLE --output {output.location}"
        )
    if (run_id := run_id or run_ids[0]) in contents:
        return reports.load_page(contents[run_id])
    if not live or run_id != live.run.run_id:
        raise InputError(f"There is no report of run {run_id}. Give --run one of {', '.join(run_ids[:5])}.")
    content = ReportContent(run=live.run, outcome="published", previous_run=runs.load(live.run.previous_run_id))
    # A clone must not write its users, who may be erased in the original, to the original's directory.
    with use_temp_directory(live.run.directory):
        return reports.save(content.with_live_lists(output) if live.run.output == output.location else content)
