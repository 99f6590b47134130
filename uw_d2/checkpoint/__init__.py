"""Model files: their metadata, serialization and loading."""
