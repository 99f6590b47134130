"""Annotated datasets: reading, writing, splitting and validation. Does not import torch."""
