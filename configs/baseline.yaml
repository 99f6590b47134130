# Detectron2's Mask R-CNN R50-FPN from ImageNet weights: with P6, without an enhancer.
_BASE_: Base-Instance.yaml
OUTPUT_DIR: runs/baseline
