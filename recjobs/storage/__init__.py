"""Delta tables: versions, conditional commits and change feeds."""
