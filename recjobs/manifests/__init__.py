"""The immutable records of runs and publications, and how they are stored and found."""
