# DCHAC, CASPP and CIAD on MobileNetV4, one level coarser: the default for masks.
_BASE_: Base-Semantic.yaml
OUTPUT_DIR: runs/semantic_realtime
MODEL:
  WEIGHTS: hf://timm/mobilenetv4_conv_small.e2400_r224_in1k
  BACKBONE: {NAME: build_timm_backbone, FREEZE_AT: 2}
  TIMM: {NAME: mobilenetv4_conv_small}
  SEM_SEG_HEAD: {IN_FEATURES: [res3, res4, res5], CONVS_DIM: 48, ASPP_CHANNELS: 96, RESIDUAL: true}
DATALOADER:
  SAMPLER_TRAIN: RepeatFactorTrainingSampler
  REPEAT_THRESHOLD: 0.4
INPUT:
  MIN_SIZE_TEST: 320
  MAX_SIZE_TEST: 576
  MIN_SIZE_TRAIN: [240, 400]
  MAX_SIZE_TRAIN: 704
  AUTO_SIZE: true
  WINDOW: {SIZE: 256}
  COLOUR_JITTER: 0.3
  CLASS_MIX: 0.5
SOLVER:
  OPTIMIZER: Muon
  BASE_LR: 0.004
  BACKBONE_MULTIPLIER: 0.05
  WEIGHT_DECAY: 0.05
  IMS_PER_BATCH: 8
  AVERAGE_SPAN: 0.3
