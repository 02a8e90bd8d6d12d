"""Converts what earlier releases stored to the current format, in memory. Stored files are never rewritten."""
