# Detectron2's DeepLabV3+ on ResNet-50. With INPUT.ENHANCER ucm it is the paper's "Liu et al.".
_BASE_: Base-Semantic.yaml
OUTPUT_DIR: runs/deeplabv3plus
MODEL:
  BACKBONE: {NAME: build_resnet_deeplab_backbone}
  RESNETS: {OUT_FEATURES: [res2, res5], RES5_DILATION: 2, STEM_TYPE: basic}
  SEM_SEG_HEAD:
    NAME: DeepLabV3PlusHead
    IN_FEATURES: [res2, res5]
    CONVS_DIM: 256
    NORM: BN
