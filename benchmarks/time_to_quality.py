"""On amazon-beauty, leave-one-out: trains a peer, then gives the recjobs model a fraction of the peer's training time.

The peer is credited with its best epoch on the test events, and its scoring is not timed. recjobs stops early on
validation, which is timed.
"""

import contextlib
import sys
import tempfile
import time
from importlib import import_module

import recjobs
from benchmarks import public_logs
from benchmarks.quality import PAIR, compute_ndcg
from recjobs.runtime import session

PEER_TIMEOUT_SECONDS = 1800
# By model: the peer, the number of epochs without improvement that stops it, and recjobs's fraction of its time.
PEERS = {"mind": ("rechub_mind", 3, 1 / 5), "sasrec": ("rectools_sasrec", 10**9, 1 / 10)}


def train_peer(name, past, truth, early_stopping_epochs):
    """Return the best epoch's NDCG, and the training seconds up to it."""
    curve, seconds, start = [], 0, time.monotonic()
    for recommend in import_module(f"benchmarks.peers.{name}").iterate_epochs(past):
        seconds += time.monotonic() - start
        curve.append((compute_ndcg(recommend(truth.user_id.to_numpy()), truth).mean(), seconds))
        print(f"  epoch {len(curve)}: {curve[-1][0]:.4f} after {seconds:.0f} s", file=sys.stderr, flush=True)
        if seconds >= PEER_TIMEOUT_SECONDS or len(curve) - 1 - curve.index(max(curve)) >= early_stopping_epochs:
            return max(curve)
        start = time.monotonic()


def evaluate_recjobs(model, log, budget_seconds):
    settings = {"models": model, "columns.order": "order", "evaluation.split": "leave_one_out"}
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(sys.stderr):
        settings |= {"events": public_logs.write_delta(log, f"{directory}/events"), "output": f"{directory}/output"}
        spark = session.get_platform_session() or session.start_embedded_session()
        run = recjobs.evaluate(spark, **settings, training={"time_budget": f"{budget_seconds:.0f}s"})
    values = {metric.metric: metric.value for metric in run.metrics if metric.model == model}
    seconds = run.require_models().results[model].seconds
    print(f"{model}: NDCG@10 {values['ndcg']:.4f}, HR@10 {values['hit_rate']:.4f} after {seconds:.0f} s")


def main():
    parser = public_logs.create_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--peer-seconds", type=float, help="skip the peer, and use this as its training time")
    args = parser.parse_args()
    log = public_logs.read_log("amazon-beauty", args.data)
    truth = log.groupby("user_id").tail(1)[PAIR]
    for model in args.models:
        peer, early_stopping_epochs, time_fraction = PEERS[model]
        if not (seconds := args.peer_seconds):
            ndcg, seconds = train_peer(peer, log.drop(truth.index), truth, early_stopping_epochs)
            print(f"{peer}: NDCG@10 {ndcg:.4f} after {seconds:.0f} s", flush=True)
        evaluate_recjobs(model, log, time_fraction * seconds)


if __name__ == "__main__":
    main()
