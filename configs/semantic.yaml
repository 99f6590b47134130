# The semantic segmentation paper's system: UIE, ResNet-50, DCHAC, CASPP and CIAD.
_BASE_: Base-Semantic.yaml
OUTPUT_DIR: runs/semantic
INPUT:
  ENHANCER: uie
