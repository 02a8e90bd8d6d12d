"""Sends SIGKILL to `run`, `refresh` and `erase` at random times, while a reader checks for complete publications.

Two outputs follow one log. The jobs of one are killed, and after a rerun its lists must equal the other's.
The erased users must then be in none of its tables, nor in those of an output that derives from it.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import numpy as np
import pandas as pd

from tests.delta_helpers import read_table, to_lists, write_table
from tests.synthetic_data import DAY, START, generate_log, to_events

FLAGS = ["--set=models=[mind,item_knn]", "--set=training.max_steps=60", "--set=top_n=10"]
COMMANDS = ["run", "refresh", "erase", "erase --purge", "run", "refresh"]
MAX_KILLS_PER_ITERATION = 5


def run_command(arguments, output, timeout=None):
    """Return the seconds that it took, or None if it was killed at `timeout`, with its JVM and its workers."""
    start, tables = time.monotonic(), ["--events", output.parent / "events", "--output", output]
    command = [sys.executable, "-m", "recjobs", *arguments, *tables, *FLAGS]
    with subprocess.Popen(command, stdout=sys.stderr, start_new_session=True) as process:
        try:
            assert process.wait(timeout) == 0
        except subprocess.TimeoutExpired:
            return os.killpg(process.pid, signal.SIGKILL)
    return time.monotonic() - start


def poll_table(table, stop_event):
    """Check the table once a second. Return the user count of each read."""
    user_counts = []
    while not stop_event.wait(1):
        if list(table.glob("_delta_log/*.json")):
            rows = read_table(table)
            assert rows.run_id.nunique() == 1
            assert (rows.groupby("user_id")["rank"].agg(["size", "nunique", "max"]) == 10).all(axis=None)
            user_counts.append(rows.user_id.nunique())
    return user_counts


def find_users(rows, user_ids):
    return set(rows.filter(["user_id"]).stack()) & set(user_ids)


def check_erasure(outputs, erased_users, is_purged):
    """After a purge, check every data file too. It leaves no partial ones."""
    for output in outputs:
        assert not any(find_users(read_table(log.parent), erased_users) for log in output.glob("*/_delta_log"))
        paths = [path for path in output.rglob("*.parquet") if is_purged and "_delta_log" not in path.parts]
        assert not any(find_users(pd.read_parquet(path), erased_users) for path in paths)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=len(COMMANDS))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng, kill_counts, published_user_counts = np.random.default_rng(args.seed), Counter(), set()
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor() as pool:
        control, killed, log = Path(directory, "control"), Path(directory, "killed"), generate_log()
        reader = pool.submit(poll_table, killed / "recommendations", stop_event := Event())
        derived, erased_users = Path(directory, "derived from killed"), []
        try:
            for iteration in range(args.iterations):
                arguments = (command := COMMANDS[iteration % len(COMMANDS)]).split()
                if arguments[0] == "erase":
                    erased_users += [iteration, 399 - iteration]
                    arguments += ["--user", *map(str, erased_users[-2:])]
                else:
                    write_table(Path(directory, "events"), to_events(log), "append")
                seconds = run_command(arguments, control)
                # In increasing order, since an attempt that gets far leaves the next one little to do.
                for fraction in np.sort(rng.uniform(0.2, 0.9, MAX_KILLS_PER_ITERATION)):
                    if run_command(arguments, killed, fraction * seconds):
                        break
                    kill_counts[command] += 1
                else:
                    run_command(arguments, killed)
                for output in (control, killed) if iteration == 0 else ():
                    run_command(["publish", "--from", output], output.with_name(f"derived from {output.name}"))
                expected, actual = (to_lists(read_table(output / "recommendations")) for output in (control, killed))
                assert actual == expected, f"the lists differ after iteration {iteration}"
                check_erasure([killed, derived], erased_users, "--purge" in arguments)
                published_user_counts.add(len(expected))
                print(f"iteration {iteration}: equal lists after {command}; kills: {dict(kill_counts)}", flush=True)
                log = generate_log(405 + 5 * iteration, seed=iteration + 1).groupby("user_id").head(1).tail(60)
                log = log.assign(time=START + (100 + iteration) * DAY + rng.integers(DAY, size=60))
        finally:
            stop_event.set()
        user_counts = reader.result()
    assert set(user_counts) <= published_user_counts
    print(f"{kill_counts.total()} kills; all {len(user_counts)} reads returned a complete publication")


if __name__ == "__main__":
    main()
