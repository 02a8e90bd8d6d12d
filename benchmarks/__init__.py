"""Run from the repository root, as in `python -m benchmarks.top_k`. See docs/benchmarks.md."""
