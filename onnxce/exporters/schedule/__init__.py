"""Where positions lie in memory, and how many are computed at a time."""
