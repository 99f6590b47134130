"""Reproduction of the tables of the instance and the semantic segmentation paper."""
