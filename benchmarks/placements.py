"""The quality of `buy_again`, `bought_together` and `audiences`, the revenue under each objective, and their cost.

Each log is split at a date. recjobs is not tuned, and each baseline is tuned on the preceding window.
`--scaling` instead times the tables on synthetic logs.
"""

import tempfile
from itertools import pairwise, product
from pathlib import Path

import numpy as np
import pandas as pd
from deltalake import DeltaTable
from implicit.nearest_neighbours import all_pairs_knn, bm25_weight
from pyspark.sql import functions as F
from scipy.sparse import csr_array, csr_matrix

from benchmarks import public_logs, synthetic_log
from benchmarks.process import profile_cli
from benchmarks.quality import PAIR, find_new_pairs
from recjobs.runtime import session

CUTOFFS, WINDOW_DAYS = {"online-retail": "2011-11-25", "complete-journey": "2017-12-04"}, 14
CAMPAIGN_ITEM_COUNT, MAX_BASKET_QUERIES = 500, 30_000
TASKS = {  # the list's key, its member and the depth of NDCG
    "buy_again": ("user_id", "item_id", 10),
    "bought_together": ("item_id", "related_item_id", 10),
    "audiences": ("item_id", "user_id", 100),
}
HALF_LIVES = (1, 4, 8, np.inf)  # in windows
PLACEMENT_SETTINGS = [
    "columns.basket=basket_id",
    "audiences.items=is_campaign",
    "audiences.size=100",
    "popular.by=store",
]


def read_shop(name, directory):
    """Return the events, with times in seconds, and the items."""
    if name == "online-retail":
        events = public_logs.read_online_retail(directory, with_details=True).reset_index(drop=True)
        items = events.drop_duplicates("item_id")[["item_id", "title"]]
        return events.drop(columns="title"), items
    events, items = (pd.read_parquet(directory / name / f"{table}.parquet") for table in ("events", "items"))
    return events.assign(timestamp=events.timestamp.dt.as_unit("s").astype("int64")), items


class Window:
    def __init__(self, events, cutoff, windows_back):
        length = WINDOW_DAYS * 86_400
        start = pd.Timestamp(cutoff).timestamp() - windows_back * length
        self.past, self.future = (
            events[events.timestamp < start],
            events[events.timestamp.between(start, start + length, "left")],
        )
        self.ages = (start - self.past.timestamp) / length
        self.ids = {name: pd.Index(np.unique(self.past[name])) for name in (*PAIR, "basket_id")}
        self.ids["related_item_id"] = self.ids["item_id"]
        self.campaign = (
            self.past[self.ages <= 2].groupby("item_id").user_id.nunique().nlargest(CAMPAIGN_ITEM_COUNT).index
        )

    def build_truth(self, task):
        """Return the `query`, key and member of each relevant row."""
        if task == "buy_again":
            pairs = self.future[PAIR].drop_duplicates().merge(self.past[PAIR].drop_duplicates())
            return pairs.assign(query=pairs.user_id)
        if task == "audiences":
            pairs = find_new_pairs(self.past, self.future[self.future.item_id.isin(self.campaign)])
            return pairs.assign(query=pairs.item_id)
        lines = self.future[["basket_id", "item_id"]].drop_duplicates()
        anchors = lines[lines.item_id.isin(self.ids["item_id"]) & lines.duplicated("basket_id", keep=False)]
        anchors = anchors.sample(min(len(anchors), MAX_BASKET_QUERIES), random_state=0).reset_index(names="query")
        rows = anchors.merge(lines.rename(columns={"item_id": "related_item_id"}), on="basket_id")
        return rows[rows.item_id != rows.related_item_id]

    def build_matrix(self, row_name, half_life, aggregate):
        """Return [row_name, items] with the decayed events, aggregated for each pair."""
        indices = [self.ids[name].get_indexer(self.past[name]) for name in (row_name, "item_id")]
        values = (0.5 ** (self.ages / half_life)).groupby(indices).agg(aggregate)
        return csr_array(
            (values.to_numpy(), tuple(values.index.codes)), (len(self.ids[row_name]), len(self.ids["item_id"]))
        )

    def run_baseline(self, task, keys, half_life, variant):
        """Return lists by own decayed frequency, co-occurrence over count ** `variant`, or implicit's item-kNN."""
        key, member, depth = TASKS[task]
        rows = self.ids[key].get_indexer(keys)
        if task == "buy_again":
            matrix = self.build_matrix("user_id", half_life, "sum")
            scores = matrix[rows] + matrix[rows].sign().multiply(1e-6 * matrix.sign().mean(0))  # popularity breaks ties
        elif task == "bought_together":
            baskets = self.build_matrix("basket_id", half_life, "max")
            scores = (baskets.sign().T.tocsr()[rows] @ baskets).multiply((1 + baskets.sum(0)) ** -variant)
            popular = csr_array(1e-9 * baskets.sum(0)[None] * (baskets.sum(0) >= np.sort(baskets.sum(0))[-2 * depth]))
            scores = (scores + popular[0 * rows]).tocoo()
            scores.data[scores.col == rows[scores.row]] = 0
        else:
            matrix = self.build_matrix("user_id", half_life, "max")
            weighted = (
                bm25_weight(csr_matrix(matrix.T), 1.2, 0.75).T if variant else matrix / np.sqrt(matrix.power(2).sum(0))
            )
            similarity = all_pairs_knn(csr_matrix(weighted), 200, show_progress=False).tocsr()
            scores = (matrix @ similarity[:, rows]).T.toarray() * (matrix[:, rows].T.toarray() == 0)
        (scores := csr_array(scores)).eliminate_zeros()
        entries = (slice(start, stop) for start, stop in pairwise(scores.indptr))
        lists = [self.ids[member][scores.indices[one][np.argsort(-scores.data[one])[:depth]]] for one in entries]
        ranks = np.concatenate([np.arange(len(members)) + 1 for members in lists])
        return pd.DataFrame({key: keys.repeat(list(map(len, lists))), member: np.concatenate(lists), "rank": ranks})


def compute_ndcg(task, lists, truth):
    key, member, depth = TASKS[task]
    gains, sizes = 1 / np.log2(np.arange(depth) + 2), truth.groupby("query").size()
    hits = truth.merge(lists.loc[lists["rank"] <= depth, [key, member, "rank"]], on=[key, member])
    dcg = pd.Series(gains[hits["rank"] - 1]).groupby(hits["query"]).sum().reindex(sizes.index, fill_value=0)
    return dcg / np.cumsum(gains)[sizes.clip(upper=depth) - 1]


def evaluate_baseline(task, validation, test):
    def evaluate(window, truth, parameters):
        return compute_ndcg(task, window.run_baseline(task, truth[TASKS[task][0]].unique(), *parameters), truth).mean()

    variants = {"buy_again": [None], "bought_together": [0, 0.25], "audiences": [False, True]}[task]
    truth = validation.build_truth(task)
    best = max(product(HALF_LIVES, variants), key=lambda parameters: evaluate(validation, truth, parameters))
    return evaluate(test, test.build_truth(task), best)


def run_recjobs(label, directory, settings):
    tables = ["--events", directory / "events", "--output", directory / label, f"--set=items={directory / 'items'}"]
    profile_cli("run", *tables, *(f"--set={setting}" for setting in settings)).print_summary(label)
    return directory / label


def print_revenue(label, output, window):
    lists = DeltaTable(output / "recommendations").to_pandas(columns=[*PAIR, "rank"]).query("rank <= 10")
    hits = window.future.merge(lists, on=PAIR)
    print(f"  {label}: {len(hits[PAIR].drop_duplicates()):,} hits at 10, with a revenue of {hits.value.sum():,.0f}")


def benchmark_log(name, args, directory):
    events, items = read_shop(name, args.data)
    validation, test = (Window(events, CUTOFFS[name], args.back + offset) for offset in (1, 0))
    items = test.ids["item_id"].to_frame(False, "item_id").merge(items, "left")
    public_logs.write_delta(items.assign(is_campaign=items.item_id.isin(test.campaign)), directory / "items")
    public_logs.write_delta(test.past.assign(store=test.past.user_id % 20), directory / "events")  # neither has stores
    print(name, flush=True)
    settings = ["columns.value=value"] * ("value" in events)
    if "tables" in args.steps:
        output = run_recjobs("placements", directory, [*settings, *PLACEMENT_SETTINGS])
        for task in TASKS:
            ndcg = compute_ndcg(task, DeltaTable(output / task).to_pandas(), test.build_truth(task))
            print(f"  {task}: NDCG {ndcg.mean():.4f} (s.e. {ndcg.sem():.4f})", flush=True)
    for task in TASKS if "baselines" in args.steps else ():
        print(f"  {task}, baseline: NDCG {evaluate_baseline(task, validation, test):.4f}", flush=True)
    if "plain" in args.steps:
        output = run_recjobs("plain", directory, [*settings, "buy_again.enabled=false"])
        if "value" in events:
            profile_cli("publish", "--from", output, "--output", directory / "value", "--set=objective=value")
            print_revenue("engagement", output, test)
            print_revenue("value", directory / "value", test)


def benchmark_scaling(size, steps, directory):
    """A user's events of ten days are a basket. One fast model is trained, so that the difference is measurable."""
    spark = session.start_embedded_session()
    events = synthetic_log.generate_events(spark, size).withColumn("store", F.pmod("user_id", F.lit(20)))
    events = events.withColumn("basket_id", F.floor(F.unix_seconds("timestamp") / 864_000))
    events.write.format("delta").save(str(directory / "events"))
    spark.stop()
    ids = np.arange(synthetic_log.ITEM_COUNT)
    items = {"item_id": ids, "category": ids // synthetic_log.CATEGORY_SIZE, "is_campaign": ids % 200 == 20}
    public_logs.write_delta(pd.DataFrame(items), directory / "items")
    print(f"{size:,} events", flush=True)
    if "plain" in steps:
        run_recjobs("plain", directory, ["models=als", "buy_again.enabled=false"])
    if "tables" in steps:
        run_recjobs("placements", directory, ["models=als", "buy_again.enabled=true", *PLACEMENT_SETTINGS])


def main():
    parser, steps = public_logs.create_parser(__doc__), ["tables", "baselines", "plain"]
    parser.add_argument("--logs", nargs="*", choices=CUTOFFS, default=CUTOFFS)
    parser.add_argument("--steps", nargs="*", choices=steps, default=steps, help="plain is a run without the tables")
    parser.add_argument("--back", type=int, default=0, help="move the split back by this many windows, for tuning")
    parser.add_argument("--scaling", nargs="+", type=int, default=[], metavar="EVENTS")
    parser.add_argument("--keep", type=Path, help="a directory for the tables, which are otherwise deleted")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = args.keep or Path(temp_directory)
        for size in args.scaling:
            benchmark_scaling(size, args.steps, directory / str(size))
        for name in () if args.scaling else args.logs:
            benchmark_log(name, args, directory / name)


if __name__ == "__main__":
    main()
