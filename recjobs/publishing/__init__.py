"""Stage 6: check, commit and erase the output tables."""
