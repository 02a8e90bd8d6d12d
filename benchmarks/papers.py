"""Evaluates each model under its paper's protocol, with the files in `settings/`, and prints the published figures."""

import contextlib
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import recjobs
from benchmarks import public_logs
from benchmarks.timing import time_call
from recjobs.config import loader
from recjobs.data.dataset import Fold
from recjobs.data.history_tensors import HistoryTensors
from recjobs.datasets.id_maps import ID_MAPS
from recjobs.kernels.pair_scores import compute_product_entries
from recjobs.kernels.ragged import Ragged
from recjobs.metrics import compute_user_metrics
from recjobs.models.base import SparseModel
from recjobs.rank.model_bundle import ModelReference
from recjobs.retrieve.retrievers import ModelRetriever
from recjobs.runtime import session
from recjobs.settings import load_settings
from recjobs.workflows.batch import BatchJob

FULL_SCORING_USERS = 300  # for whom CMN also scores every item


def evaluate_metrics(names, spark, settings, _):
    """Run `recjobs evaluate`. The hit rate is taken at the smallest cutoff, and other metrics at the largest."""
    run = recjobs.evaluate(spark, **settings)
    values = {
        name: [row.value for row in run.metrics if (row.metric, row.model) == (name, run.model)] for name in names
    }
    return " / ".join(f"{values[name][0 if name == 'hit_rate' else -1]:.4f}" for name in names)


def evaluate_sampled(spark, settings, directory):
    """Rank the CMN authors' 101 candidates. Popularity breaks ties. As they do, exclude the seen negatives."""
    run = (job := BatchJob.start(spark, load_settings(None, settings))).execute("prepare", "train")
    pipeline = ModelReference(run.model, run.dataset).get_pipeline()
    model, users = pipeline.get_retriever(ModelRetriever).model, run.dataset.read_shard(0).get_histories(Fold.TEST)
    user_ids = dict(job.output[ID_MAPS["user"]].read().select("user_index", "user_id").collect())
    indices = dict(job.output[ID_MAPS["item"]].read().select("item_id", "item_index").collect())
    candidates = public_logs.read_citeulike_candidates(directory)
    items = np.array([[indices.get(item, -1) for item in candidates[user_ids[user]]] for user in users.users], np.int32)
    tensors, pairs = model.filter_histories(HistoryTensors.from_histories(users, model.device)), model.to_tensor(items)
    with torch.no_grad():
        if isinstance(model, SparseModel):
            sums = compute_product_entries(*model.compute_factors(tensors), pairs)[0]
            scores = sums.cpu().numpy() * model.compute_item_weights()[items]
        else:
            scores = model.score_pairs(tensors, pairs).cpu().numpy()
    excluded = (items < 0) | users.seen.contains(np.arange(len(users))[:, None], items)
    scores, counts = np.where(excluded, -np.inf, scores), model.catalog.counts[items]
    ranks = ((scores > scores[:, :1]) | ((scores == scores[:, :1]) & (counts >= counts[:, :1]))).sum(1)
    recall = measure_candidate_recall(pipeline, model, users, items[:, 0]) if settings.get("cmn.hops") == 2 else ""
    return f"{(ranks <= 10).mean():.4f} / {((ranks <= 10) / np.log2(ranks + 1)).mean():.4f}{recall}"


def measure_candidate_recall(pipeline, model, users, held_out):
    rows = np.flatnonzero(held_out >= 0)[:FULL_SCORING_USERS]
    users, truth = users.take(rows), Ragged(np.arange(len(rows) + 1), held_out[rows])
    shortlisted = pipeline.recommend(users, 10).items
    model.options = model.options.model_copy(update={"candidates": len(model.catalog)})
    exhaustive = pipeline.recommend(users, 10).items
    recall = (shortlisted[:, :, None] == exhaustive[:, None]).any(2).mean()
    ndcg = [compute_user_metrics(lists, truth)["ndcg"].mean() for lists in (shortlisted, exhaustive)]
    return f" (candidates hold {recall:.1%} of the top 10 of all items; NDCG@10 {ndcg[0]:.4f} against {ndcg[1]:.4f})"


HR_NDCG, HR_MRR = (partial(evaluate_metrics, ["hit_rate", name]) for name in ("ndcg", "mrr"))
RMSE_MAE = partial(evaluate_metrics, ["rmse", "mae"])
EXPERIMENTS = [  # label, log, settings file, overrides, protocol, published figures
    ("blend", "amazon-beauty", "beauty", {}, HR_NDCG, "0.1008 / 0.0611"),
    ("SASRec", "ml-1m", "ml-1m-sasrec", {}, HR_NDCG, "0.2929 / 0.1684"),
    ("MIND", "amazon-beauty", "beauty", {"models": "mind"}, HR_NDCG, ""),
    ("MIND, 1 interest", "amazon-beauty", "beauty", {"models": "mind", "mind.interests": 1}, HR_NDCG, ""),
    ("RP3beta", "citeulike-a", "citeulike-rp3beta", {}, evaluate_sampled, "0.894 / 0.735"),
    ("CMN's GMF", "citeulike-a", "citeulike-cmn", {"cmn.hops": 0}, evaluate_sampled, ""),
    ("CMN, 1 hop", "citeulike-a", "citeulike-cmn", {"cmn.hops": 1}, evaluate_sampled, ""),
    ("CMN, 2 hops", "citeulike-a", "citeulike-cmn", {"cmn.hops": 2}, evaluate_sampled, ""),
    ("CMN, 3 hops", "citeulike-a", "citeulike-cmn", {"cmn.hops": 3}, evaluate_sampled, "0.891 / 0.694"),
    ("CMN, paper form", "citeulike-a", "citeulike-cmn-paper", {}, evaluate_sampled, "0.891 / 0.694"),
    ("AttRec, ties by hash", "ml-100k", "ml-100k-attrec-default", {}, HR_MRR, "0.527 / 0.098"),
    ("AttRec", "ml-100k", "ml-100k-attrec", {}, HR_MRR, "0.527 / 0.098"),
    ("AttRec, paper form", "ml-100k", "ml-100k-attrec", {"attrec.form": "paper"}, HR_MRR, "0.527 / 0.098"),
    ("AttRec", "ml-1m", "ml-1m-attrec", {}, HR_MRR, "0.522 / 0.117"),
    ("AttRec, no attention", "ml-1m", "ml-1m-attrec", {"attrec.attention": "none"}, HR_MRR, "0.505"),
    ("RBM, plain", "ml-1m", "ml-1m-paper-rbm", {}, RMSE_MAE, "0.881"),
    ("RBM, user-based", "ml-1m", "ml-1m-user-rbm", {}, RMSE_MAE, "0.881"),
    ("RBM, item-based", "ml-1m", "ml-1m-item-rbm", {}, RMSE_MAE, "0.854"),
]


def main():
    parser = public_logs.create_parser(__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="the experiments whose label starts with one of these")
    args, spark = parser.parse_args(), session.start_embedded_session()
    print("| model | log | recjobs | published | seconds |\n|---|---|---|---|---|")
    for label, log, settings_name, overrides, protocol, published in EXPERIMENTS:
        if label.startswith(tuple(args.only)):
            with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(sys.stderr):
                events = public_logs.write_delta(public_logs.read_log(log, args.data), f"{directory}/events")
                settings = loader.read_settings(Path(__file__).parent / f"settings/{settings_name}.toml", overrides)
                settings |= {"events": events, "output": f"{directory}/output"}
                seconds, figures = time_call(protocol, spark, settings, args.data)
            print(f"| {label} | {log} | {figures} | {published} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
