"""Run directories, checkpoints and generator snapshots: saving, resuming and loading."""
