"""Evaluators, count metrics and threshold calibration."""
