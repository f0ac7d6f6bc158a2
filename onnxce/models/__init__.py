"""A user's model, where it takes a run to tell what it gives: its kind of scores, and `attach`."""
