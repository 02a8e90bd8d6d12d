"""The compilers' on-disk caches, for a user without a home directory, as in Spark's container image and on YARN."""

import getpass
import os
import stat
import tempfile
from contextlib import suppress

import numba

_CACHE_VARIABLES = ("MPLCONFIGDIR", "NUMBA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def redirect_caches() -> None:
    """Default the caches to a temporary directory, unless the user has a name and a writable home directory.

    numba otherwise raises when a kernel in a read-only installation is defined, and Triton and torch when they compile.
    """
    if _has_name_and_home() or all(name in os.environ for name in _CACHE_VARIABLES):
        return
    directory = _create_private_directory()
    for name in _CACHE_VARIABLES:
        os.environ.setdefault(name, os.path.join(directory, name.lower()))
    numba.config.reload_config()


def _has_name_and_home() -> bool:
    try:
        getpass.getuser()
    except (KeyError, OSError):  # no passwd entry; KeyError before Python 3.13
        return False
    home = os.path.expanduser("~")
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
    return os.access(home, os.W_OK) and os.access(user_cache if os.path.exists(user_cache) else home, os.W_OK)


def _create_private_directory() -> str:
    """Return a directory that only this user can write, since caches hold code. The user's processes share it."""
    path = os.path.join(tempfile.gettempdir(), f"recjobs-cache-{os.getuid()}")
    with suppress(FileExistsError):
        os.mkdir(path, 0o700)
    status = os.lstat(path)
    is_private = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077
    return path if is_private else tempfile.mkdtemp(prefix="recjobs-cache-")
