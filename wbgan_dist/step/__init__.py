"""One training step, from a batch to updated weights. It writes no files or logs."""
