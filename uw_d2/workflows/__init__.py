"""The implementation of each command, composed from the lower-level packages."""
