"""Times the whole job and its peers, each as a separate process, from a Delta log to a Delta table of the top 100."""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

import recjobs
from benchmarks import process, public_logs
from benchmarks.quality import PAIR
from benchmarks.synthetic_log import SyntheticLog
from benchmarks.timing import time_call
from recjobs.options import SparkOptions
from recjobs.runtime import session

SIZES = {"1k": (1000, 1000), "1M": (10**6, 10**5), "10M": (10**7, 10**5), "100M": (10**8, 10**6)}  # events and items
SPARK_ALS = {10**6: (30, 3), 10**7: (100, 3)}  # alpha and regParam, from benchmarks.peers.tune_spark_als
JOBS = ["peer", "als", "default", "commands"]


def count_commits(output):
    return len(list(output.glob("*/_delta_log/*.json")))


def run_recjobs(events, output, models, log=None):
    flags, initial_commits = [] if models == "default" else [f"--set=models={models}"], count_commits(output)
    profile = process.profile_cli("run", "--events", events, "--output", output, "--set=top_n=100", *flags)
    details = [f"{profile.job_count} Spark jobs, {count_commits(output) - initial_commits} commits"]
    if log:
        lists, trending = log.read_table(output / "recommendations"), log.build_trending_lists(output)
        details += [log.format_ndcg(lists), f"trending {log.format_ndcg(trending)}"]
    profile.print_summary(f"recjobs run, {models}", *details)


def run_peer(events, output, job, *hyperparameters, log=None, interpreter=sys.executable):
    arguments = job, session.get_delta_jars(SparkOptions()), events, output, *hyperparameters
    profile = process.profile_module("benchmarks.peers.spark_jobs", *arguments, interpreter=interpreter)
    profile.print_summary(f"peer, {job}", *[log.format_ndcg(log.read_table(output))] if log else [])


def run_commands(log, output, create_path):
    """`output` holds the default run."""

    def run_command(name, *arguments):
        profile = process.profile_cli(name, *arguments)
        profile.print_summary(name, f"{profile.job_count} Spark jobs")

    for command in (["status"], ["explain", "--user", 1], ["report"]):
        run_command(*command, "--output", output)
    log.append_events(log.size, log.size + log.size // 1000)
    run_command("refresh", "--output", output)
    log.append_events(log.size + log.size // 1000, log.size + log.size // 100)
    run_recjobs(log.path, output, "default")  # a warm run
    log.generate_events(0, log.size).write.csv(str(csv_directory := create_path()), header=True)
    run_command("ingest", csv_directory / "*.csv", "--into", create_path())
    run_command("evaluate", "--events", log.path, "--output", create_path(), "--set=models=[als]")
    settings = {"events": log.path, "output": create_path(), "models": ["als"], "top_n": 100}
    with contextlib.redirect_stdout(sys.stderr):
        seconds, _ = time_call(lambda: recjobs.run(log.spark, **settings))
    print(f"  recjobs.run in a warm session, als: {seconds:.1f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["ml-1m", *SIZES], default=["ml-1m", *SIZES])
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS, help="commands requires default")
    parser.add_argument("--data", type=Path, help="the directory of the public logs, for ml-1m")
    parser.add_argument("--replay", default=sys.executable, metavar="PYTHON", help="an interpreter that has RePlay")
    args, spark = parser.parse_args(), session.start_embedded_session(SparkOptions(memory="4g"))
    with tempfile.TemporaryDirectory() as directory:

        def create_path():
            return Path(tempfile.mkdtemp(dir=directory), "output")

        with contextlib.redirect_stdout(sys.stderr):  # an untimed run, in which numba compiles the kernels
            events = SyntheticLog(spark, create_path(), 1000, 1000).path
            recjobs.run(spark, events=events, output=create_path(), models=["als", "item_knn"])
        for name in args.only:
            print(name, flush=True)
            if name == "ml-1m":
                events = public_logs.write_delta(public_logs.read_ml_1m(args.data)[PAIR], create_path())
                for model in ("als", "item_knn"):
                    run_recjobs(events, create_path(), model)
                    run_peer(events, create_path(), f"replay_{model}", interpreter=args.replay)
                continue
            log, output = SyntheticLog(spark, create_path(), *SIZES[name]), create_path()
            for job in ["als"] if name == "100M" else args.jobs:
                if job == "peer" and name == "1k":
                    run_recjobs(log.path, create_path(), "trending")
                    run_peer("-", create_path(), "round_trip")
                elif job == "peer":
                    run_peer(log.path, create_path(), "als", *SPARK_ALS[log.size], log=log)
                elif job == "commands":
                    run_commands(log, output, create_path)
                else:
                    run_recjobs(log.path, output if job == "default" else create_path(), job, log)


if __name__ == "__main__":
    main()
