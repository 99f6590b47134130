"""Synthetic seabed images with exact labels."""
