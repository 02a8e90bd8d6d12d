"""Shared infrastructure: the Spark session, Arrow batches, worker state, files, concurrency and logging."""

import warnings

# pyspark 4.3 issues this warning even from `mapInArrow`, but recjobs exchanges only Arrow data with Spark. The command
# line and every function of the Python API import this package before they call pyspark.
warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas >= 3", FutureWarning)
