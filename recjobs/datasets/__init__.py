"""Stage 2: build id maps, histories, the catalog and training shards with Spark."""
