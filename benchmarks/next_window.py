"""Splits each log at a date, trains recjobs and its peers on the earlier events, and evaluates them on the next window.

The metric is NDCG@10 over the whole catalog, against each known user's new items. recjobs is not tuned. Each peer is
tuned on the preceding window.
"""

import tempfile
import zlib
from itertools import islice, product

import numpy as np
import pandas as pd

from benchmarks import public_logs
from benchmarks.peers import classic
from benchmarks.quality import PAIR, compute_ndcg, find_new_pairs, format_ndcg
from benchmarks.timing import time_cli
from recjobs.datasets.history_table import HISTORIES
from recjobs.manifests.live import require_live
from recjobs.manifests.run_store import RunStore
from recjobs.rank.batch_scoring import score_recommendations
from recjobs.rank.model_bundle import ModelReference
from recjobs.runtime import session
from recjobs.storage.output_store import OutputStore
from recjobs.use_cases import RECOMMENDATIONS

# The split date, the window's length in days, and an item's minimum event count before the split. The Amazon log has
# only items with five or more events, so an item with fewer before the split would be certain to recur.
WINDOWS = {
    "online-retail": ("2011-11-25", 14, 0),
    "movietweetings": ("2013-08-25", 7, 0),
    "amazon-beauty": ("2014-06-23", 30, 5),
    "complete-journey": ("2017-12-04", 14, 0),
    "tmall-2014": ("2013-08-02", 14, 0),
}
RUN_SETTINGS = {
    "default": [],
    "one-interest": ["models=[mind]", "mind.interests=1"],
    "next-event": ["models=[mind]", "mind.loss=next_event"],
    "others": ["models=[attrec,cmn,rbm,user_knn]"],
    "paper": ["models=[attrec,cmn]", "attrec.form=paper", "cmn.form=paper"],
}
MAX_EPOCHS, EARLY_STOPPING_EPOCHS = 50, 3


def split_log(log, date, days, min_item_events, window_offset=0, items=None, is_cold=False):
    """Return the training events, the ground truth and the items, `window_offset` windows before `date`."""
    start = pd.Timestamp(date).timestamp() - window_offset * days * 86_400
    log = log[(log.timestamp < start).groupby(log.item_id).transform("sum").to_numpy() >= min_item_events]
    past, future = log[log.timestamp < start], log[log.timestamp.between(start, start + days * 86_400, "left")]
    if items is not None:
        items = past[["item_id"]].drop_duplicates().merge(items, "left")
    if is_cold:
        past, future, items = hide_items(past, future, items)
    return past[[*PAIR, "timestamp"]], find_new_pairs(past, future), items


def hide_items(past, future, items):
    """Remove a tenth of the items from `past`, and return their pairs in `future` as the ground truth."""
    items = items.assign(is_new=[zlib.crc32(str(item_id).encode()) % 10 == 0 for item_id in items.item_id])
    new_ids = items.item_id[items.is_new]
    return past[~past.item_id.isin(new_ids)], future[future.item_id.isin(new_ids)], items


def print_ndcg(label, lists, truth, details=""):
    print(f"  {label}: {format_ndcg(lists, truth)} {details}", flush=True)


def evaluate_recjobs(spark, label, past, truth, items):
    """Time `recjobs run` as a separate process. Evaluate its lists, and then each of its models alone."""
    with tempfile.TemporaryDirectory() as directory:
        tables = ["--events", public_logs.write_delta(past, f"{directory}/events"), "--output", f"{directory}/output"]
        settings = [*RUN_SETTINGS[label], "buy_again.enabled=false"]
        if items is not None:
            settings.append(f"items={public_logs.write_delta(items, f'{directory}/items')}")
            settings += ["rules.eligible=is_new"] if "is_new" in items else []
        seconds = time_cli("run", "--force", *tables, *(f"--set={setting}" for setting in settings))
        run = require_live(RunStore(output := OutputStore(spark, f"{directory}/output"))).run
        published = output[RECOMMENDATIONS.table].read().where("rank <= 10").select(*PAIR, "rank")
        results, item_type = run.require_models().results, published.schema["item_id"].dataType
        details = f"in {seconds:.0f} s; {results[run.model].describe()}"
        print_ndcg(f"recjobs run, {label}", published.toPandas(), truth, details)
        test_users = spark.createDataFrame(truth[["user_id"]].drop_duplicates())
        users = output[HISTORIES].read().join(test_users, "user_id", "left_semi").coalesce(1)
        for model in run.require_data().model_names:
            lists = score_recommendations(users, ModelReference(model, run.dataset), item_type, 10)
            print_ndcg(f"  {model}", lists.toPandas(), truth, f"trained in {results[model].seconds:.0f} s")


def evaluate_classic_peers(validation, test):
    is_cold = test[2] is not None and "is_new" in test[2]

    def run_peer(peer, past, truth, items, **options):
        return peer(past, truth.user_id.unique(), *[items] * is_cold, **options), truth

    grids = {"TF-IDF profile": (classic.recommend_by_tfidf, classic.TFIDF_GRID)} if is_cold else classic.GRIDS
    for name, (peer, grid) in grids.items():
        trials = [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]
        best = trials[np.argmax([compute_ndcg(*run_peer(peer, *validation, **options)).mean() for options in trials])]
        print_ndcg(name, *run_peer(peer, *test, **best), best)


def evaluate_rectools(validation, test):
    from benchmarks.peers.rectools_sasrec import iterate_epochs

    scores = []
    for recommend in islice(iterate_epochs(validation[0].sort_values("timestamp", kind="stable")), MAX_EPOCHS):
        scores.append(compute_ndcg(recommend(validation[1].user_id.unique()), validation[1]).mean())
        if len(scores) - 1 - (best_epoch := int(np.argmax(scores))) >= EARLY_STOPPING_EPOCHS:
            break
    recommend = next(islice(iterate_epochs(test[0].sort_values("timestamp", kind="stable")), best_epoch, None))
    print_ndcg("RecTools SASRec", recommend(test[1].user_id.unique()), test[1], f"{best_epoch + 1} epochs")


def main():
    parser, peers = public_logs.create_parser(__doc__), {"peers": evaluate_classic_peers, "rectools": evaluate_rectools}
    parser.add_argument("--logs", nargs="+", choices=WINDOWS, default=WINDOWS)
    parser.add_argument("--only", nargs="+", choices=[*RUN_SETTINGS, *peers], default=[*RUN_SETTINGS, *peers])
    parser.add_argument("--back", type=int, default=0, help="move the split back by this many windows, for tuning")
    parser.add_argument("--cold", action="store_true", help="rank only a tenth of the items, with their events removed")
    args, spark = parser.parse_args(), session.start_embedded_session()
    for name in args.logs:
        log, items = public_logs.read_log(name, args.data), public_logs.read_items(name, args.data)
        validation, test = (split_log(log, *WINDOWS[name], args.back + offset, items, args.cold) for offset in (1, 0))
        print(f"{name}, {test[1].user_id.nunique():,} users")
        for label in args.only:
            peers[label](validation, test) if label in peers else evaluate_recjobs(spark, label, *test)


if __name__ == "__main__":
    main()
