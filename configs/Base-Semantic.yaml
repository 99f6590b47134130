# DCHAC, CASPP and CIAD with their paper's schedule, on ResNet-50 up to res4.
VERSION: 2
MODEL:
  TASK: semantic
  META_ARCHITECTURE: UnderwaterSegmentor
  WEIGHTS: hf://facebook/detr-resnet-50  # A ResNet-50 trained on COCO.
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE: {NAME: build_resnet_backbone}
  RESNETS:
    OUT_FEATURES: [res2, res3, res4]
    STRIDE_IN_1X1: false
  SEM_SEG_HEAD:
    NAME: UnderwaterSemSegHead
    IN_FEATURES: [res2, res3, res4]
    CONVS_DIM: 64
    ASPP_CHANNELS: 256
    DICE_WEIGHT: 1.0
DATASETS:
  TRAIN: [suim_train]
  TEST: [suim_val]
INPUT:
  FORMAT: RGB
  MIN_SIZE_TEST: 512
  MAX_SIZE_TEST: 912
  MIN_SIZE_TRAIN: [448, 704]
  MIN_SIZE_TRAIN_SAMPLING: range
  MAX_SIZE_TRAIN: 1280
  AUTO_SIZE: true
  WINDOW: {SIZE: 512, FOCUS: 0.5}
  COLOUR_JITTER: 0.15
SOLVER:
  # The paper: SGD at 0.01 with cosine decay, for 30 epochs in batches of 16.
  BASE_LR: 0.01
  LR_SCHEDULER_NAME: WarmupCosineLR
  MOMENTUM: 0.9
  WEIGHT_DECAY: 0.00005
  IMS_PER_BATCH: 16
  EPOCHS: 30
  MAX_ITER: 0
  STEPS: []
  BACKBONE_MULTIPLIER: 0.3
  AVERAGE_SPAN: 0.1
  CLIP_GRADIENTS:
    ENABLED: true
    CLIP_TYPE: full_model
    CLIP_VALUE: 10.0
TEST:
  EVAL_AT: [0.4, 0.8]
