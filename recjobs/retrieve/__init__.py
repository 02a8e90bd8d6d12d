"""Stage 4: retrieve candidate items for a batch of users."""
