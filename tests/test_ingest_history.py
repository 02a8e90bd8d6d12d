"""`recjobs.ingest` loads each row of a file once: the load history, and files that grow."""

import bz2
import gzip
from types import SimpleNamespace

import pyarrow as pa
import pytest

import recjobs
from recjobs.sources.ingest import loader
from recjobs.sources.ingest.csv_dialect import detect_layout
from recjobs.sources.ingest.load_history import LoadHistory
from recjobs.sources.ingest.options import IngestOptions
from recjobs.sources.ingest.row_ranges import RowRange, find_new_rows
from recjobs.sources.ingest.source_files import list_files
from recjobs.storage.delta_table import DeltaTable
from tests import delta_helpers

CSV = b"user,item\n1,a\n2,b\n"


def write_file(path, content):
    path.write_bytes(content)
    return list_files([str(path)])[0]


def append_text(path, text):
    with path.open("a") as file:
        file.write(text)


def read_pairs(table):
    rows = delta_helpers.read_table(table)
    return sorted(zip(rows["user"], rows["item"], strict=True))


@pytest.mark.parametrize(
    ("loaded_name", "name", "content", "expected_offsets"),
    [
        ("a.csv", "a.csv.gz", CSV, []),
        ("a.csv.gz", "a.csv", CSV, []),
        ("a.csv.gz", "b.csv.bz2", CSV, []),
        ("a.csv", "a.csv", CSV + b"3,c\n", [len(CSV)]),
        ("a.csv", "a.csv.gz", CSV + b"3,c\n", [len(CSV)]),
        ("a.csv", "b.csv", CSV + b"3,c\n", [0]),
    ],
)
def test_files_are_compared_by_decompressed_content(tmp_path, loaded_name, name, content, expected_offsets):
    def write_compressed(path, content):
        return write_file(path, {".gz": gzip.compress, ".bz2": bz2.compress}.get(path.suffix, bytes)(content))

    history = LoadHistory()
    history.add_files([write_compressed(tmp_path / loaded_name, CSV)])
    new_files = history.select_new_files([write_compressed(tmp_path / name, content)])
    assert [new.loaded.length if new.loaded else 0 for new in new_files] == expected_offsets


@pytest.mark.parametrize(
    ("name", "loaded_text", "appended_text", "expected"),
    [
        ("a.csv", "user,item\r\n1,a\r\n\r\n,\r\n", "2,b\r\n", RowRange(2, 3)),
        ("a.csv", 'user,item\n1,"two\nlines"', "\n2,b", RowRange(2, 3)),
        ("a.csv", "user,item\n1,a\n2,b", "ee\n3,c\n", RowRange(2, 4, ("2", "b"))),
        ("a.csv", "user,item\n1,a\n2", "2,b\n3", RowRange(2, 3)),
        ("a.csv", "user,item\n1,a\n", '2,b\n3,"c', RowRange(2, 3)),
        ("a.jsonl", '{"a": 1}\n\n[{"a": 2}, {"a": 3}]', '\n{"a": 4}\n{"a"', RowRange(3, 4)),
        ("a.jsonl", '{"a": 1}\n{"a"', ": 2}", RowRange(1, 2)),
    ],
)
def test_new_rows_are_the_complete_rows_after_the_loaded_ones(tmp_path, name, loaded_text, appended_text, expected):
    file = write_file(tmp_path / name, (loaded_text + appended_text).encode())
    layout = detect_layout(file, IngestOptions()) if file.format == "csv" else None
    assert find_new_rows(file, len(loaded_text), layout, "utf-8") == expected


@pytest.fixture(scope="module")
def daily(spark, tmp_path_factory):
    """Files that were loaded and then grew, after deletions, VACUUM and log cleanup. User 9's file did not grow."""
    root = tmp_path_factory.mktemp("daily")
    directory, table = root / "raw", root / "events"
    directory.mkdir()
    (directory / "user_9.csv").write_text("user,item\n9,z\n")
    (directory / "kept.csv").write_text('Report\nuser,item\n1,a\n\n,\n2,"b\nb"\n3,c\n3,c')
    (directory / "erased.csv").write_text("user,item\n4,d\n5,e")
    recjobs.ingest(spark, directory, table)
    spark.sql(f"DELETE FROM delta.`{table}` WHERE user IN (1, 5, 9)")
    spark.sql(f"ALTER TABLE delta.`{table}` SET TBLPROPERTIES ('delta.deletedFileRetentionDuration' = '0 hours')")
    delta_helpers.DeltaTable(table).vacuum(dry_run=False)
    delta_helpers.expire_log(spark, table)
    append_text(directory / "kept.csv", "at\n6,f\n7")
    append_text(directory / "erased.csv", "el\n8,h\n")
    recjobs.ingest(spark, directory, table)
    return SimpleNamespace(directory=directory, table=table, pairs=read_pairs(table))


def test_file_whose_rows_were_all_deleted_is_not_loaded_again(daily):
    assert 9 not in dict(daily.pairs)


def test_grown_file_adds_only_its_new_complete_rows(daily):
    assert [pair for pair in daily.pairs if pair[0] not in (3, 5, 9)] == [(2, "b\nb"), (4, "d"), (6, "f"), (8, "h")]


def test_completed_line_replaces_its_truncated_row(daily):
    assert [item for user, item in daily.pairs if user == 3] == ["c", "cat"]


def test_completed_line_of_a_deleted_row_is_not_loaded(daily):
    assert 5 not in dict(daily.pairs)


def test_history_contains_no_file_name(spark, daily):
    assert "user_9" not in str(DeltaTable(spark, str(daily.table)).get_properties())


def test_crash_after_the_commit_does_not_repeat_a_deleted_file(spark, daily, tmp_path, monkeypatch):
    def crash(*_):
        raise KeyboardInterrupt

    (tmp_path / "a.csv").write_text("user,item\n10,j\n")
    with monkeypatch.context() as patch:
        patch.setattr(DeltaTable, "set_properties", crash)
        with pytest.raises(KeyboardInterrupt):
            recjobs.ingest(spark, tmp_path, daily.table)
    assert delta_helpers.DeltaTable(daily.table).delete('"user" = 10')["num_deleted_rows"] == 1
    assert recjobs.ingest(spark, tmp_path, daily.table).files == 0


def test_rows_appended_during_a_load_are_left_to_the_next_load(spark, tmp_path, monkeypatch):
    def append_and_scan(*arguments):
        append_text(tmp_path / "a.jsonl", '{"user": 2, "item": "b"}\n')
        return scan_files(*arguments)

    scan_files = loader.scan_files
    monkeypatch.setattr(loader, "scan_files", append_and_scan)
    (tmp_path / "a.jsonl").write_text('{"user": 1, "item": "a"}\n')
    recjobs.ingest(spark, tmp_path / "a.jsonl", tmp_path / "events")
    assert read_pairs(tmp_path / "events") == [(1, "a")]


def test_table_without_a_stored_history_loads_only_new_rows(spark, tmp_path):
    """The first release recorded a file only in its rows."""
    directory, table = tmp_path / "raw", tmp_path / "events"
    directory.mkdir()
    contents = {
        "a.csv": b"user,item\n1,a\n",
        "b.csv.gz": gzip.compress(b"user,item\n2,b\n"),
        "c.csv": b"user,item\n3,c\n",
    }
    identities = [write_file(directory / name, content).identity for name, content in contents.items()]
    delta_helpers.write_table(table, pa.table({"user": [1, 2, 3], "item": list("abc"), "_source": identities}))
    delta_helpers.DeltaTable(table).delete('"user" = 3')
    append_text(directory / "a.csv", "4,d\n")
    (directory / "b.csv").write_text("user,item\n2,b\n")
    recjobs.ingest(spark, directory, table)
    assert read_pairs(table) == [(1, "a"), (2, "b"), (4, "d")]
