"""Stage 5: rank candidates, apply business rules and cut the lists."""
