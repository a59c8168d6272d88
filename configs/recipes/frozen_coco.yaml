# frozen.yaml for COCO 2017. Its settings are VOC's, and have not been tuned for COCO.
_BASE_: frozen.yaml
ILOD:
  PROTOCOL:
    DATASET: coco_2017
    TRAIN_SPLIT: train2017
    TEST_SPLIT: val2017
    AP_RULE: coco
