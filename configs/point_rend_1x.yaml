# PointRend (Kirillov et al., 2020), from Detectron2's project.
_BASE_: Base-1x.yaml
OUTPUT_DIR: runs/point_rend_1x
MODEL:
  ROI_BOX_HEAD: {TRAIN_ON_PRED_BOXES: true}
  ROI_MASK_HEAD: {NAME: PointRendMaskHead, POOLER_TYPE: "", POINT_HEAD_ON: true}
