"""The reference pages match the code. `python -m tests.test_docs` regenerates the settings reference."""

import json
from itertools import groupby
from pathlib import Path

import pytest

from recjobs.publishing.tables import list_tables
from recjobs.settings import iterate_fields

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
SETTINGS_PAGE = DOCS_DIRECTORY / "settings.md"
GENERATED_MARKER = "<!-- The rest is written by `python -m tests.test_docs`. -->\n"


def format_default(field):
    if field.is_required():
        return "required"
    return "unset" if field.default is None else f"`{json.dumps(field.default)}`"


def render_settings_reference():
    lines = []
    for section, fields in groupby(iterate_fields(), lambda pair: pair[0].rpartition(".")[0]):
        lines += ["", f"## {section or 'General'}", "", "| key | default | |", "|---|---|---|"]
        lines += [f"| `{key}` | {format_default(field)} | {field.description} |" for key, field in fields]
    return "\n".join(lines) + "\n"


def test_every_setting_has_a_description():
    assert not [key for key, field in iterate_fields() if not field.description]


def test_the_settings_page_lists_every_setting():
    assert SETTINGS_PAGE.read_text().split(GENERATED_MARKER)[1] == render_settings_reference()


@pytest.mark.parametrize("spec", list_tables(), ids=lambda spec: spec.name)
def test_the_tables_page_lists_every_column(spec):
    lines = (DOCS_DIRECTORY / "tables.md").read_text().splitlines()
    rows = {line.split("`")[1]: line for line in lines if line.startswith("| `")}
    assert f"`{', '.join(spec.columns)}`" in rows[spec.name]


if __name__ == "__main__":
    introduction = SETTINGS_PAGE.read_text().split(GENERATED_MARKER)[0]
    SETTINGS_PAGE.write_text(introduction + GENERATED_MARKER + render_settings_reference())
