"""A package, so that the `tests` that labelme2coco installs cannot take its place."""
