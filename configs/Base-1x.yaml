# The protocol of the UIIS and USIS10K papers: R50-FPN from ImageNet, Detectron2's own heads,
# 800x1333, horizontal flips, and the 1x schedule.
_BASE_: Base-Instance.yaml
MODEL:
  ROI_HEADS: {NAME: StandardROIHeads}
DATASETS:
  TRAIN: [uiis_train]
  TEST: [uiis_val]
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: true
INPUT:
  MIN_SIZE_TEST: 800
  MAX_SIZE_TEST: 1333
  MIN_SIZE_TRAIN: [800]
  MIN_SIZE_TRAIN_SAMPLING: choice
  MAX_SIZE_TRAIN: 1333
  AUTO_SIZE: false
SOLVER:
  # 12 epochs, lowered after the 8th and the 11th. Scale BASE_LR with the batch: 0.02 for 16.
  EPOCHS: 12
  DECAY_AT: [0.6666, 0.9166]
  IMS_PER_BATCH: 2
  BASE_LR: 0.0025
  WARMUP_ITERS: 500
TEST:
  DETECTIONS_PER_IMAGE: 100
  AUTO_DETECTIONS: false
