"""The `uw-d2` command: argument parsing and output formatting."""
