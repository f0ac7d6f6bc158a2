"""From files to batches of examples."""
