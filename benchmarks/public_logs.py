"""Reads the public logs from a directory with the layout that docs/benchmarks.md describes."""

import argparse
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from deltalake import write_deltalake

RATING_COLUMNS = ["user_id", "item_id", "rating"]
ALLOWED_PICKLE_GLOBALS = {"numpy._reconstruct", "numpy.ndarray", "numpy.dtype", "numpy.scalar", "_codecs.encode"}


def create_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="the directory of the public logs")
    return parser


def read_log(name, directory):
    return globals()[f"read_{name.replace('-', '_')}"](directory).reset_index(drop=True)


def read_online_retail(directory, with_details=False):
    paths = sorted((directory / "online-retail").glob("*.csv*"))
    rows = pd.concat(pd.read_csv(path, dtype={"StockCode": str}) for path in paths).query("Quantity > 0")
    rows = rows.dropna(subset="CustomerID")
    times = pd.to_datetime(rows.InvoiceDate).dt.as_unit("s").astype("int64")
    details = {"basket_id": rows.InvoiceNo.astype(str), "title": rows.Description} if with_details else {}
    return pd.DataFrame(
        {"user_id": rows.CustomerID.astype(int), "item_id": rows.StockCode, "timestamp": times} | details
    )


def read_movietweetings(directory):
    return _read_colon_separated(directory / "movietweetings/ratings.dat", "timestamp", str).drop(columns="rating")


def read_amazon_beauty(directory):
    def read_values(name):
        lines = pd.Series((directory / "amazon-beauty" / name).read_text().splitlines()).str.split()
        return lines.str[1:].set_axis(lines.str[0].astype(int)).explode().astype(float).astype("int64")

    items, times = read_values("Beauty.txt"), read_values("Beauty_time_org_rank.txt")
    columns = {"user_id": items.index, "item_id": items.to_numpy(), "timestamp": times.to_numpy()}
    return pd.DataFrame(columns | {"order": range(len(items))})


def read_complete_journey(directory):
    return _read_parquet_log(directory / "complete-journey")


def read_tmall_2014(directory):
    return _read_parquet_log(directory / "tmall-2014")


def read_items(name, directory):
    """Return the log's `items` table, or None."""
    if name == "online-retail":
        return read_online_retail(directory, with_details=True).drop_duplicates("item_id")[["item_id", "title"]]
    return pd.read_parquet(path) if (path := directory / name / "items.parquet").exists() else None


def read_ml_100k(directory):
    rows = pd.read_csv(directory / "ml-100k/u.data", sep="\t", names=[*RATING_COLUMNS, "timestamp"])
    return rows.assign(order=range(len(rows)))


def read_ml_1m(directory):
    """The fourth field is a timestamp in the original, and a position in some copies. Either orders the events."""
    return _read_colon_separated(next((directory / "ml-1m").glob("ratings.dat*")), "order")


def read_citeulike_a(directory):
    pairs = np.load(directory / "citeulike-a/citeulike-a.npz")["train_data"]
    return pd.DataFrame(pairs.astype(int), columns=RATING_COLUMNS[:2])


def read_citeulike_candidates(directory):
    """Return, for each user, the held-out item and then the authors' 100 negatives."""

    class NumpyUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if f"{module.split('.')[0]}.{name}" not in ALLOWED_PICKLE_GLOBALS:
                raise pickle.UnpicklingError(f"{module}.{name} is not numpy data")
            return super().find_class(module.replace("numpy.core", "numpy._core"), name)

    with zipfile.ZipFile(directory / "citeulike-a/citeulike-a.npz") as archive, archive.open("test_data.npy") as file:
        np.lib.format.read_magic(file)
        np.lib.format.read_array_header_1_0(file)
        test_data = NumpyUnpickler(file, encoding="latin1").load().item()
    return {int(user): [int(held_out), *map(int, negatives)] for user, (held_out, negatives) in test_data.items()}


def write_delta(rows, path, mode="overwrite"):
    write_deltalake(path, pa.Table.from_pandas(rows, preserve_index=False), mode=mode)
    return str(path)


def _read_parquet_log(directory):
    rows = pd.read_parquet(directory / "events.parquet", columns=["user_id", "item_id", "timestamp"])
    return rows.assign(timestamp=rows.timestamp.dt.as_unit("s").astype("int64"))


def _read_colon_separated(path, last_column, item_type=int):
    rows = pd.read_csv(path, sep=":", usecols=[0, 2, 4, 6], header=None, dtype={2: item_type})
    return rows.set_axis([*RATING_COLUMNS, last_column], axis=1)
