"""Data loading for Detectron2: dataset registration, the mapper, augmentations and caches."""
