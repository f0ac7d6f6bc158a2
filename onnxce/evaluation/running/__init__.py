"""Running a job: shards, lanes, workers and checkpoints."""
