"""Top-k search for CPU and CUDA, sparse products and ragged arrays."""

from recjobs.kernels.caches import redirect_caches

redirect_caches()  # before any kernel is defined
