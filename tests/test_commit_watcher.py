import shutil

import pandas as pd
import pytest
from fsspec.implementations.local import LocalFileSystem

from recjobs.storage.commit_watcher import CommitWatcher
from recjobs.storage.delta_table import DeltaTable
from tests import delta_helpers


def append_row(path):
    delta_helpers.write_table(path, pd.DataFrame({"id": [1]}), "append")


@pytest.fixture
def watcher(tmp_path):
    append_row(tmp_path)
    return CommitWatcher(DeltaTable(None, str(tmp_path)))


def test_an_idle_table_has_not_changed(watcher):
    assert not watcher.poll()


def test_several_commits_are_reported_once(watcher, tmp_path):
    append_row(tmp_path)
    append_row(tmp_path)
    assert [watcher.poll(), watcher.poll()] == [True, False]


def test_a_table_that_is_recreated_at_the_same_version_has_changed(watcher, tmp_path):
    shutil.rmtree(tmp_path)
    append_row(tmp_path)
    assert [watcher.poll(), watcher.poll()] == [True, False]


def test_the_creation_of_a_table_is_a_change(tmp_path):
    watcher = CommitWatcher(DeltaTable(None, str(tmp_path)))
    append_row(tmp_path)
    assert watcher.poll()


def test_polling_lists_no_directory(watcher, tmp_path, monkeypatch):
    monkeypatch.setattr(LocalFileSystem, "ls", lambda *_, **__: pytest.fail("a directory was listed"))
    append_row(tmp_path)
    assert [watcher.poll(), watcher.poll()] == [True, False]
