"""The heads, label assignment and losses of the one-stage models."""
