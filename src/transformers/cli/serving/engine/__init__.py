"""In a model's process: runs jobs, one at a time or under continuous batching."""
