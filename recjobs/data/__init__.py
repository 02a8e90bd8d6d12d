"""The arrays that models read: user histories and the item catalog. Imports neither Spark nor torch."""
