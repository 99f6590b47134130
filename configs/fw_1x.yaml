# mask_rcnn_1x with FW's two changes and no others: WAC, and the FPN without P6.
_BASE_: Base-1x.yaml
OUTPUT_DIR: runs/fw_1x
MODEL:
  BACKBONE: {NAME: build_resnet_fpn_without_p6}
  ANCHOR_GENERATOR:
    SIZES: [[32], [64], [128], [256]]
  RPN:
    IN_FEATURES: [p2, p3, p4, p5]
INPUT:
  ENHANCER: wac
