"""Image and video I/O, resizing and visualization. Imports neither torch nor Detectron2."""
