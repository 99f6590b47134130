# Detectron2's Mask R-CNN R50-FPN, with the FW paper's data handling and schedule.
VERSION: 2
MODEL:
  META_ARCHITECTURE: UnderwaterRCNN
  MASK_ON: true
  WEIGHTS: hf://timm/resnet50.a1_in1k
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE:
    NAME: build_resnet_fpn_backbone
  RESNETS:
    OUT_FEATURES: [res2, res3, res4, res5]
    STRIDE_IN_1X1: false
  FPN:
    IN_FEATURES: [res2, res3, res4, res5]
  ANCHOR_GENERATOR:
    SIZES: [[32], [64], [128], [256], [512]]
  RPN:
    IN_FEATURES: [p2, p3, p4, p5, p6]
    PRE_NMS_TOPK_TRAIN: 2000
    PRE_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TRAIN: 1000
    POST_NMS_TOPK_TEST: 1000
  ROI_HEADS:
    NAME: UnderwaterROIHeads
    IN_FEATURES: [p2, p3, p4, p5]
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    NUM_FC: 2
    POOLER_RESOLUTION: 7
  ROI_MASK_HEAD:
    NUM_CONV: 4
DATASETS:
  TRAIN: [urpc_train]
  TEST: [urpc_val]
INPUT:
  FORMAT: RGB
  MASK_FORMAT: bitmask
  MIN_SIZE_TEST: 360
  MAX_SIZE_TEST: 640
  MIN_SIZE_TRAIN: [280, 460]
  MIN_SIZE_TRAIN_SAMPLING: range
  MAX_SIZE_TRAIN: 820
  AUTO_SIZE: true
SOLVER:
  # The FW paper: SGD at 0.006 for 26 epochs, lowered after the 16th.
  BASE_LR: 0.006
  EPOCHS: 26
  DECAY_AT: [0.6154]
  MAX_ITER: 0
  STEPS: []
  IMS_PER_BATCH: 2
  CLIP_GRADIENTS:
    ENABLED: true
    CLIP_TYPE: full_model
    CLIP_VALUE: 30.0
TEST:
  EVAL_AT: [0.4, 0.8]
