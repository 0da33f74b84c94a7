"""The trainer, its callbacks and its preflight checks."""
