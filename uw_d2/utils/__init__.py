"""Compatibility with Detectron2's versions, hardware detection, process groups and plugins."""
