"""Spark on several hosts that share no disk. The hosts are Linux namespaces, so these tests require root."""
