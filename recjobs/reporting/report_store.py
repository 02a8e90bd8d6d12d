"""`reports/` in the work directory: each run's page and its content. They outlive the run's own directory."""

import html
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from pyspark.sql import DataFrame

from recjobs.manifests.run import RUN_ID_PATTERN
from recjobs.migrations.manifests import upgrade_report
from recjobs.reporting.content import ReportContent, hash_user_id
from recjobs.reporting.page import render_page
from recjobs.runtime import filesystem

RETAINED_REPORT_COUNT = 30


@dataclass(frozen=True)
class Report:
    path: str
    html: str

    def __repr__(self) -> str:
        return self.path

    def _repr_html_(self) -> str:
        """A notebook shows the page in a frame, which isolates its styles."""
        style = "width: 100%; height: 900px; border: 0"
        return f'<iframe sandbox srcdoc="{html.escape(self.html)}" style="{style}"></iframe>'


class ReportStore:
    def __init__(self, work_directory: str) -> None:
        self._directory = f"{work_directory}/reports"

    def __iter__(self) -> Iterator[ReportContent]:
        """Newest first. A work directory can be shared, so the reports may belong to several outputs."""
        for name in reversed(filesystem.list_names(self._directory)):
            if name.endswith(".json") and RUN_ID_PATTERN.fullmatch(name.removesuffix(".json")):
                with suppress(FileNotFoundError):
                    document = json.loads(filesystem.read_bytes(f"{self._directory}/{name}"))
                    yield ReportContent.model_validate(upgrade_report(document))

    def save(self, content: ReportContent) -> Report:
        report = self._write(content)
        for expired in [other for other in self if other.run.output == content.run.output][RETAINED_REPORT_COUNT:]:
            for extension in ("html", "json"):
                filesystem.remove_path(self._get_path(expired, extension))
        return report

    def load_page(self, content: ReportContent) -> Report:
        path = self._get_path(content, "html")
        return Report(path, filesystem.read_bytes(path).decode()) if filesystem.exists(path) else self._write(content)

    def redact_users(self, users: DataFrame) -> None:
        """Remove `users` from every report that shows one of them."""
        contents = list(self)
        shown = [sample.user_hash for content in contents for sample in content.samples]
        hashes = users.where(hash_user_id().isin(shown)).select(hash_user_id()).collect() if shown else []
        for content in contents:
            samples = [sample for sample in content.samples if (sample.user_hash,) not in hashes]
            if len(samples) < len(content.samples):
                filesystem.remove_path(self._get_path(content, "html"))
                self._write(content.model_copy(update={"samples": samples}))

    def _write(self, content: ReportContent) -> Report:
        """The content is written first, so that erasure finds every page."""
        filesystem.write_bytes(self._get_path(content, "json"), content.model_dump_json().encode())
        report = Report(self._get_path(content, "html"), render_page(content))
        filesystem.write_bytes(report.path, report.html.encode())
        return report

    def _get_path(self, content: ReportContent, extension: str) -> str:
        return f"{self._directory}/{content.run.run_id}.{extension}"
