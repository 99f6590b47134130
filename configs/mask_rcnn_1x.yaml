# Mask R-CNN, for comparison with published tables.
_BASE_: Base-1x.yaml
OUTPUT_DIR: runs/mask_rcnn_1x
