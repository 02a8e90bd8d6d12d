"""The models of `buy_again`, `bought_together`, `audiences` and `popular_by_segment`."""
