"""A Python worker daemon with two injected faults. Each kills the parent executor once.

A fault is enabled by a file with its name in the directory that the environment variable FAULT_DIRECTORY names.
"""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from pyspark import daemon

from recjobs.data.dataset import Fold
from recjobs.models import serialization
from recjobs.train import checkpoint

EXECUTOR_PID = os.getppid()


def inject_fault(module, function_name, fault_name, should_fail):
    """Kill the executor after the first call of the function for whose positional arguments `should_fail` is true."""
    original_function = getattr(module, function_name)

    def call_and_fail(*args, **kwargs):
        result = original_function(*args, **kwargs)
        if should_fail(*args):
            with suppress(FileNotFoundError):
                Path(os.environ["FAULT_DIRECTORY"], fault_name).unlink()
                os.kill(EXECUTOR_PID, signal.SIGKILL)
                time.sleep(60)  # blocks until this worker is terminated with its executor
        return result

    setattr(module, function_name, call_and_fail)


if __name__ == "__main__":
    inject_fault(checkpoint, "save_checkpoint", "training", lambda path, progress: progress.result.steps > 0)
    inject_fault(serialization, "load_model", "scoring", lambda name, dataset, last_fold, *_: last_fold == Fold.TEST)
    daemon.manager()
