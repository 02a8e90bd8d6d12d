"""Stage 1: read the user's tables at pinned versions, and validate their events and attributes."""
