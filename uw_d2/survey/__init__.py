"""Counts, cover and a report from videos and image sets. Does not import torch."""
