"""The settings schema, and reading and writing settings files."""
