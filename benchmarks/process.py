"""Profiles a subprocess's time and memory. As a program, runs `recjobs` and records its stages and Spark job count."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Thread

import psutil

STAGE_NAMES = {"data": "prepare", "models": "train", "evaluation": "evaluate", "result": "publish"}  # by record


@dataclass
class ProcessProfile:
    seconds: float
    samples: list  # each is a timestamp and the result of `measure_memory`
    stages: list = field(default_factory=list)
    job_count: int = 0

    def print_summary(self, label, *details):
        print(f"  {label}: {self.seconds:.1f} s", *details, sep="; ", flush=True)
        for name, start, stop in self.stages:
            samples = [sizes for timestamp, *sizes in self.samples if start - 1 <= timestamp <= stop]
            peaks = map(max, zip(*samples or [(0, 0, 0)], strict=True))
            memory = "driver {:.2f} GB, JVM {:.1f}, largest worker {:.2f}".format(*peaks)
            print(f"    {name}: {stop - start:.1f} s; {memory}", flush=True)


class WorkerMemoryMonitor:
    """`peak_gb` is the largest resident size of any Python descendant of this process."""

    def __init__(self):
        self.peak_gb = 0
        Thread(target=self._poll_memory, daemon=True).start()

    def _poll_memory(self):
        while True:
            self.peak_gb = max(measure_memory(psutil.Process())[2], self.peak_gb)
            time.sleep(0.5)


def measure_memory(driver):
    """Return the resident GB of the Python driver, the JVM and the largest Python worker."""
    peaks = {"java": 0, "python": 0}
    for child in driver.children(recursive=True):
        with suppress(psutil.Error):
            for kind in filter(child.name().startswith, peaks):
                peaks[kind] = max(peaks[kind], child.memory_info().rss)
    return [size / 2**30 for size in (driver.memory_info().rss, *peaks.values())]


def profile_module(*arguments, interpreter=sys.executable):
    start, samples = time.monotonic(), []
    with psutil.Popen([interpreter, "-m", *map(str, arguments)], stdout=sys.stderr) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                samples.append((time.time(), *measure_memory(process)))
            time.sleep(0.25)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, arguments)
    profile = ProcessProfile(time.monotonic() - start, samples)
    time.sleep(1)  # for its JVM to exit
    return profile


def profile_cli(*arguments):
    with tempfile.NamedTemporaryFile() as result_file:
        profile = profile_module("benchmarks.process", result_file.name, *arguments)
        profile.stages, profile.job_count = json.load(result_file)
    return profile


def main(result_path, *arguments):
    from recjobs import cli

    stages, start_session = [], cli._start_session

    def start_instrumented_session(args, overrides):
        spark = start_session(args, overrides)
        from recjobs.manifests.run import RunManifest  # imported earlier, it would delay the JVM's start

        def save_records(run, save=RunManifest.save, **records):
            for key in records.keys() & STAGE_NAMES:
                stages.append((STAGE_NAMES[key], time.time() - records[key].seconds, time.time()))
            return save(run, **records)

        RunManifest.save = save_records
        return spark

    cli._start_session = start_instrumented_session
    cli.main(list(arguments))
    context = sys.modules["pyspark"].SparkContext._active_spark_context
    Path(result_path).write_text(json.dumps([stages, context._jsc.sc().dagScheduler().numTotalJobs()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
