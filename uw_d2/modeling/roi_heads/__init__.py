"""The box and mask branches of Mask R-CNN."""
