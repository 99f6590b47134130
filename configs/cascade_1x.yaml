# Cascade Mask R-CNN (Cai and Vasconcelos, 2018).
_BASE_: Base-1x.yaml
OUTPUT_DIR: runs/cascade_1x
MODEL:
  RPN: {POST_NMS_TOPK_TRAIN: 2000}
  ROI_HEADS: {NAME: CascadeROIHeads}
  ROI_BOX_HEAD: {CLS_AGNOSTIC_BBOX_REG: true}
