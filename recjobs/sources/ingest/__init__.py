"""`recjobs ingest`: load text, Parquet and JSON Lines files into a Delta table."""
