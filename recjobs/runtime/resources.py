"""The cores and memory available to this process."""

import ctypes
import os
from pathlib import Path


def get_core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def get_memory_limit() -> int:
    """Return the physical memory in bytes, or the container's cgroup limit if that is lower."""
    physical_bytes, cgroup = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), Path("/sys/fs/cgroup/memory.max")
    cgroup_limit = cgroup.read_text().strip() if cgroup.exists() else "max"
    return min(physical_bytes, int(cgroup_limit)) if cgroup_limit.isdigit() else physical_bytes


def release_memory() -> None:
    """Return freed memory to the operating system. Arrow's pool and glibc's heap otherwise keep it until exit."""
    import pyarrow as pa

    pa.default_memory_pool().release_unused()
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
