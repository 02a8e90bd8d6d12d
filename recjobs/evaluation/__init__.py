"""Measure lists from the scoring path on held-out events."""
