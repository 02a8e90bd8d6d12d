"""One shop over several days: refreshes, runs, rollbacks and faults. `make test-operations` runs these."""
