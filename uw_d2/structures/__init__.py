"""The data types that all packages share: datasets, masks and predictions."""
