# Detectron2 is not on PyPI, so it and its torch come from conda-forge; pip installs the rest.
# The build is left unpinned so that a machine with a GPU gets the CUDA one.
name: uw-d2
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python>=3.13,<3.15  # The solver takes the newest that it finds Detectron2 for.
  - detectron2=0.6
  - pip
