"""Advisory leases, each a file in a run's directory.

A lease is not a lock: Delta's conflict detection decides between writers, and a lease expires if its holder dies.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread

from recjobs.errors import InputError
from recjobs.runtime import filesystem

LEASE_SECONDS = 30
WRITER_LEASE = "writer-lease"
"""Pauses the run's `refresh --follow`, whose short transactions would always win against a long one."""
JOB_LEASE = "job-lease"
"""Shows that a job is using the run's directory, so that other jobs do not delete it."""


@contextmanager
def hold_lease(run_directory: str | None, name: str = WRITER_LEASE) -> Iterator[None]:
    """Renew the lease whenever `run_directory` exists. None does nothing."""
    released = Event()

    def renew_until_released() -> None:
        while run_directory and not released.is_set():
            with suppress(OSError, InputError):
                if filesystem.exists(run_directory):
                    renew_lease(run_directory, name)
            released.wait(LEASE_SECONDS / 3)

    (renewer := Thread(target=renew_until_released, daemon=True)).start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        if run_directory:
            filesystem.remove_path(f"{run_directory}/{name}")


def renew_lease(run_directory: str, name: str) -> None:
    filesystem.write_bytes(f"{run_directory}/{name}", str(time.time() + LEASE_SECONDS).encode())


def is_lease_held(run_directory: str, name: str = WRITER_LEASE, grace_seconds: float = 0) -> bool:
    with suppress(FileNotFoundError):
        return float(filesystem.read_bytes(f"{run_directory}/{name}")) + grace_seconds > time.time()
    return False
