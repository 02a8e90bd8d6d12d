"""Tests that require the oldest supported dependency versions. Run them with `make test-oldest`."""
