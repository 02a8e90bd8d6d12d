"""Wall-clock timing."""

import subprocess
import sys
import time


def time_call(function, *arguments, repeats=1):
    """Return the minimum seconds over `repeats` calls of `function`, and its last result."""
    durations = []
    for _ in range(repeats):
        start, result = time.perf_counter(), function(*arguments)
        durations.append(time.perf_counter() - start)
    return min(durations), result


def time_cli(*arguments):
    """Return the seconds that `recjobs` takes as a separate process."""
    command = [sys.executable, "-m", "recjobs", *arguments]
    return time_call(lambda: subprocess.run(command, stdout=sys.stderr, check=True))[0]
