"""The Python counterpart of each Hadoop connector: an fsspec file system with the same endpoint and identity."""
