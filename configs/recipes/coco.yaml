# base.yaml for COCO 2017. Its lengths are scaled to the data, and have not been tuned.
_BASE_: base.yaml
SOLVER:
  MAX_ITER: 180000  # About 12 passes over all the images.
  CHECKPOINT_PERIOD: 5000
ILOD:
  PROTOCOL:
    DATASET: coco_2017
    TRAIN_SPLIT: train2017
    TEST_SPLIT: val2017
    AP_RULE: coco
  INCREMENT:
    MAX_ITER: 90000
    EPOCHS: 8.0
