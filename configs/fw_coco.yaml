# FW as its paper initializes it: from the model zoo's COCO Mask R-CNN, so with Detectron2's heads.
_BASE_: Base-Instance.yaml
OUTPUT_DIR: runs/fw_coco
MODEL:
  WEIGHTS: detectron2://COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x/137849600/model_final_f10217.pkl
  PIXEL_MEAN: [103.53, 116.28, 123.675]
  PIXEL_STD: [1.0, 1.0, 1.0]
  BACKBONE: {NAME: build_resnet_fpn_without_p6}
  RESNETS: {STRIDE_IN_1X1: true}
  ANCHOR_GENERATOR:
    SIZES: [[32], [64], [128], [256]]
  RPN:
    IN_FEATURES: [p2, p3, p4, p5]
INPUT:
  FORMAT: BGR
  ENHANCER: wac
  ROTATION: {PROBABILITY: 0.25}
