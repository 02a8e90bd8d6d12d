"""recjobs as a user without a home directory or a passwd entry, in an installation that it cannot write to."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import recjobs
from recjobs.kernels import caches

SCRIPT = """
import pwd
pwd.getpwuid = {}.__getitem__

import duckdb, numba, numpy as np
import recjobs.rank.rules, recjobs.reporting.charts, recjobs.worker_daemon
from recjobs.kernels.conjugate_gradients import _dot_rows
from torch._inductor.runtime.cache_dir_utils import cache_dir

duckdb.connect().execute("SELECT 1")
_dot_rows(np.ones((1, 2)), 0, np.ones((1, 2)), 0)
print(recjobs.__file__, cache_dir())
"""


@pytest.fixture
def private_directory(tmp_path, monkeypatch):
    """The directory for the caches of a user without a home directory."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(os, "environ", {"USER": "spark", "HOME": "/dev/null/home"})
    monkeypatch.setattr(caches.numba.config, "reload_config", lambda: None)
    return tmp_path / f"recjobs-cache-{os.getuid()}"


def test_a_kernel_runs_and_is_cached_without_a_home_or_a_writable_installation(tmp_path):
    package = shutil.copytree(*recjobs.__path__, tmp_path / "recjobs", ignore=shutil.ignore_patterns("__pycache__"))
    for directory in ("kernels", "rank"):
        (package / directory / "__pycache__").touch()  # unlike permissions, a file also stops root
    env = {"HOME": "/dev/null/home", "TMPDIR": str(tmp_path)}
    process = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    module_path, inductor_cache = map(Path, process.stdout.split())
    assert module_path.parent == package
    assert list(inductor_cache.parent.rglob("conjugate_gradients.*.nbc"))


def test_the_cache_directory_is_private_and_reused(private_directory):
    caches.redirect_caches()
    del os.environ["NUMBA_CACHE_DIR"]
    caches.redirect_caches()
    assert Path(os.environ["NUMBA_CACHE_DIR"]).parent == private_directory
    assert private_directory.stat().st_mode & 0o777 == 0o700


def test_a_cache_directory_that_others_can_write_is_not_used(private_directory):
    private_directory.mkdir()
    private_directory.chmod(0o777)
    caches.redirect_caches()
    assert Path(os.environ["NUMBA_CACHE_DIR"]).parent != private_directory


def test_a_symbolic_link_is_not_used_as_the_cache_directory(private_directory, tmp_path):
    private_directory.symlink_to(tempfile.mkdtemp(dir=tmp_path))
    caches.redirect_caches()
    assert Path(os.environ["NUMBA_CACHE_DIR"]).parent != private_directory


@pytest.mark.usefixtures("private_directory")
def test_a_configured_cache_directory_is_kept():
    os.environ["TRITON_CACHE_DIR"] = "/cache"
    caches.redirect_caches()
    assert os.environ["TRITON_CACHE_DIR"] == "/cache"


def test_a_user_with_a_home_keeps_the_default_caches(private_directory):
    os.environ["HOME"] = str(private_directory.parent)
    caches.redirect_caches()
    assert "NUMBA_CACHE_DIR" not in os.environ
