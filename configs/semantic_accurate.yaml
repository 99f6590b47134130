# The same modules on DINOv2, with MobileNetV4 beside it for the boundaries.
_BASE_: semantic_realtime.yaml
OUTPUT_DIR: runs/semantic_accurate
MODEL:
  BACKBONE: {NAME: build_dinov2_light_neck, FREEZE_AT: 5}
  DINO: {STRIDE: 16, DEPTH: 1.0, FROZEN: 0.67}
  FPN: {OUT_CHANNELS: 96}
  SEM_SEG_HEAD: {IN_FEATURES: [p3, p4, p5], CONVS_DIM: 64}
INPUT:
  MIN_SIZE_TEST: 352
  MAX_SIZE_TEST: 624
  MIN_SIZE_TRAIN: [256, 400]
  AUTO_SIZE: true
  COLOUR_JITTER: 0.15
  CLASS_MIX: 0.0
SOLVER:
  EPOCHS: 10
  BASE_LR: 0.002
  DINO_MULTIPLIER: 0.025
  AVERAGE_SPAN: 0.1
