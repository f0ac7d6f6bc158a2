"""One class for each metric. A task lists those that it reports."""
