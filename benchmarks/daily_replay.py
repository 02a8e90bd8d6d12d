"""Replays the last 30 days of online-retail, with a refresh each day and a run each week. A gate failure ends it.

Each day's new items are the ground truth for two sets of lists: the previous evening's refresh, and the last run's.
"""

import contextlib
import sys
import tempfile

import pandas as pd
from deltalake import DeltaTable

import recjobs
from benchmarks import public_logs
from benchmarks.quality import PAIR, compute_ndcg, find_new_pairs
from recjobs.runtime import session

DAY_COUNT = 30


def read_lists(output):
    return DeltaTable(f"{output}/recommendations").to_pandas(columns=[*PAIR, "rank"]).query("rank <= 10")


def main():
    log = public_logs.read_log("online-retail", public_logs.create_parser(__doc__).parse_args().data)
    days, spark, daily_scores, runs = log.timestamp // 86_400, session.start_embedded_session(), [], []
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(sys.stderr):
        events, output = f"{directory}/events", f"{directory}/output"
        public_logs.write_delta(log[days <= days.max() - DAY_COUNT], events)
        for index, day in enumerate(range(days.max() - DAY_COUNT + 1, days.max() + 1)):
            if index % 7 == 0:
                runs.append(recjobs.run(spark, events=events, output=output))
                stale_lists = read_lists(output)
            else:
                recjobs.refresh(spark, output)
            if len(truth := find_new_pairs(log[days < day], today := log[days == day])):
                scores = compute_ndcg(read_lists(output), truth).to_frame("refreshed")
                is_active = scores.index.isin(log.user_id[days.between(day - index % 7, day - 1)])
                daily_scores.append(scores.assign(stale=compute_ndcg(stale_lists, truth), is_active=is_active))
            if len(today):
                public_logs.write_delta(today, events, "append")
    for run in runs:
        print(f"{'warm' if run.warm_start_run_id else 'cold'} run: {sum(run.seconds.values()):.0f} s")
    scores = pd.concat(daily_scores)
    for label, rows in (("all visits", scores), ("of users with events since the run", scores[scores.is_active])):
        gain = rows.refreshed - rows.stale
        print(
            f"{label} ({len(rows):,}): NDCG@10 {rows.refreshed.mean():.4f} refreshed, {rows.stale.mean():.4f} stale; "
            f"gain {gain.mean():.4f} (s.e. {gain.sem():.4f})"
        )


if __name__ == "__main__":
    main()
