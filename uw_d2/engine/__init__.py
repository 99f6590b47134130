"""The trainer, its hooks, and the preparation of data and config for a run."""
