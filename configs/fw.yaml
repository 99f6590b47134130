# FW: the FPN without P6, on WAC-enhanced images.
# Widths, ROI counts, anchors, crops and loss weights are ours, tuned for a few hundred images.
_BASE_: Base-Instance.yaml
OUTPUT_DIR: runs/fw
MODEL:
  WEIGHTS: hf://facebook/detr-resnet-50  # A ResNet-50 trained on COCO.
  BACKBONE: {NAME: build_resnet_fpn_without_p6, FREEZE_AT: 3}
  FPN: {OUT_CHANNELS: 64, NORM: BN}
  PROPOSAL_GENERATOR: {NAME: UnderwaterRPN}
  ANCHOR_GENERATOR:
    SIZES: [[24], [48], [96], [192]]
  RPN:
    IN_FEATURES: [p2, p3, p4, p5]
    IOU_THRESHOLDS: [0.3, 0.6]
    BATCH_SIZE_PER_IMAGE: 128
    LOSS_WEIGHT: 3.0
    PRE_NMS_TOPK_TRAIN: 200
    POST_NMS_TOPK_TRAIN: 128
    PRE_NMS_TOPK_TEST: 300
    POST_NMS_TOPK_TEST: 200
  ROI_HEADS: {BATCH_SIZE_PER_IMAGE: 64}
  ROI_BOX_HEAD:
    FC_DIM: 512
    POOLER_SAMPLING_RATIO: 1
    CLS_AGNOSTIC_BBOX_REG: true
    CLS_LOSS_WEIGHT: 2.0
    BBOX_REG_LOSS_WEIGHT: 2.0
  ROI_MASK_HEAD:
    NUM_CONV: 3
    CONV_DIM: 64
    NORM: BN
    POOLER_SAMPLING_RATIO: 1
    CLS_AGNOSTIC_MASK: true
    LOSS_WEIGHT: 2.0
INPUT:
  ENHANCER: wac
  ROTATION: {PROBABILITY: 0.25}
  WINDOW: {SIZE: 192}
  COLOUR_JITTER: 0.2
SOLVER:
  IMS_PER_BATCH: 4
  MOMENTUM: 0.95
  BACKBONE_MULTIPLIER: 0.3
  AVERAGE_SPAN: 0.1
