"""Renders a report as one self-contained HTML page. The template escapes all text; only the charts are markup."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from recjobs.reporting import summary
from recjobs.reporting.content import ReportContent
from recjobs.settings import diff_settings

_TEMPLATES = Environment(
    loader=PackageLoader(__package__, "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["number"] = "{:,}".format


def render_page(content: ReportContent) -> str:
    from recjobs.reporting import charts  # matplotlib is slow to import, and most commands draw nothing

    changed = diff_settings(content.previous_run.settings, content.run.settings) if content.previous_run else {}
    return _TEMPLATES.get_template("page.html").render(**dict(content), charts=charts, summary=summary, changed=changed)
