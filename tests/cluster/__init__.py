"""Tests with separate executor processes. Run them with `make test-cluster`."""
