# FW on MobileNetV2, the paper's fast variant.
_BASE_: fw.yaml
OUTPUT_DIR: runs/fw_mobilenet
MODEL:
  WEIGHTS: hf://timm/mobilenetv2_100.ra_in1k
  BACKBONE: {NAME: build_timm_fpn_without_p6, FREEZE_AT: 2}
  TIMM: {NAME: mobilenetv2_100, NORM: BN}
SOLVER:
  BACKBONE_MULTIPLIER: 1.0
