# The original ILOD: a Fast R-CNN on EdgeBoxes proposals. The method chooses that detector.
_BASE_: bccd_2+1.yaml
ILOD:
  METHOD: original_ilod
