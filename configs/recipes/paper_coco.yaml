# The paper's recipe for COCO 2014.
_BASE_: paper.yaml
SOLVER:
  STEPS: [300000]  # The paper gives only VOC's 30,000 of 40,000.
  MAX_ITER: 400000
ILOD:
  PROTOCOL:
    DATASET: coco_2014
    TRAIN_SPLIT: train2014+valminusminival2014
    TEST_SPLIT: minival2014
    AP_RULE: coco
