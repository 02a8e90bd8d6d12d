"""Usage: driver.py JOB ARGUMENTS. Runs a job with a fault point in the tasks that assign indices to ids."""

import runpy
import sys

from recjobs.datasets import id_maps
from tests.hosts import faults

assign_indices = id_maps.assign_indices


def report_batches(batches):
    for batch in batches:
        faults.report_fault_point(faults.ID_ASSIGNMENT)
        yield batch


if __name__ == "__main__":
    id_maps.assign_indices = lambda ids, *args: assign_indices(ids.mapInArrow(report_batches, ids.schema), *args)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
