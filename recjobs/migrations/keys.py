"""Renaming the keys of stored documents."""

from collections.abc import Mapping

FORMAT = 2
"""The current storage format. It is stamped on every output table and run manifest, and a newer one is refused."""


def rename_keys[T](document: Mapping[str, T], new_names: Mapping[str, str]) -> dict[str, T]:
    """Return `document` with each key of `new_names` replaced by its value, in the same order."""
    return {new_names.get(key, key): value for key, value in document.items()}
