"""Measures the latency from a batch of events to updated lists under `refresh --follow`, and the bytes written.

The models are the default ones. Their training is shortened, because the cost of scoring does not depend on it.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from deltalake import DeltaTable, write_deltalake

import recjobs
from benchmarks.synthetic_log import SyntheticLog
from recjobs.datasets.history_table import HISTORIES
from recjobs.runtime import session
from recjobs.storage.delta_table import DELETION_VECTORS
from recjobs.storage.output_store import OutputStore
from recjobs.use_cases import USE_CASES
from recjobs.use_cases.base import RefreshMode

BATCH_SIZE, BATCH_COUNT = 10_000, 4
SETTINGS = {"training.max_steps": 100, "training.time_budget": "10s", "als.iterations": 3, "evaluation.window": "6h"}
UPDATED_TABLES = [HISTORIES, *(case.table for case in USE_CASES if case.refresh_mode is RefreshMode.CHANGED_USERS)]


def measure_megabytes(*directories):
    sizes = [sum(file.stat().st_size for file in root.rglob("*") if file.is_file()) for root in directories]
    return np.array(sizes) / 1e6


def wait_for_publication(output, version):
    """Return the seconds until the lists reflect `version` of the events, and until all tables do."""
    start, metadata = time.monotonic(), {}
    while not metadata or metadata["sources"]["events"]["version"] != version:
        time.sleep(0.2)
        (commit,) = DeltaTable(output / "recommendations").history(1)
        metadata = json.loads(commit.get("userMetadata", "{}"))
    visible_seconds = time.monotonic() - start
    while not (output / "_recjobs/{run_id}/publications/{publication_id}.complete".format(**metadata)).exists():
        time.sleep(0.2)
    return visible_seconds, time.monotonic() - start


def measure_follower(events, output, batches):
    """The first batch's latency includes the follower's startup, and is not counted."""
    command, latencies = [sys.executable, "-m", "recjobs", "refresh", "--follow", "--output", output], []
    with subprocess.Popen(command, stdout=sys.stderr) as follower:
        try:
            for batch in batches:
                initial_sizes = measure_megabytes(output / "recommendations", output)
                write_deltalake(events, batch, mode="append")
                latencies.append(wait_for_publication(output, DeltaTable(events).version()))
                lists_mb, total_mb = measure_megabytes(output / "recommendations", output) - initial_sizes
                time.sleep(2)
        finally:
            follower.terminate()
    visible, complete = np.median(latencies[1:], axis=0)
    return f"visible in {visible:.1f} s, complete in {complete:.1f} s; lists {lists_mb:.1f} MB, total {total_mb:.1f} MB"


def measure_refresh(log, output):
    with contextlib.redirect_stdout(sys.stderr):
        recjobs.run(log.spark, events=log.path, output=output, **SETTINGS)
    for enabled, first_event in (("true", log.size), ("false", log.size + BATCH_COUNT * BATCH_SIZE)):
        for table in map(OutputStore(log.spark, str(output)).__getitem__, UPDATED_TABLES):
            if table.exists():
                table.set_properties({DELETION_VECTORS: enabled})
        starts = range(first_event, first_event + BATCH_COUNT * BATCH_SIZE, BATCH_SIZE)
        batches = [log.generate_events(start, start + BATCH_SIZE).toArrow() for start in starts]
        summary = measure_follower(log.path, output, batches)
        print(f"{log.size:,} events, {DELETION_VECTORS}={enabled}: {summary}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10**6, 10**7])
    args, spark = parser.parse_args(), session.start_embedded_session()
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as directory:
            measure_refresh(SyntheticLog(spark, Path(directory), size), Path(directory, "output"))


if __name__ == "__main__":
    main()
