# FL: FW with LAC in place of WAC.
_BASE_: fw.yaml
OUTPUT_DIR: runs/fl
INPUT:
  ENHANCER: lac
