# For choosing settings without looking at the test set.
_BASE_: ../5+5x3.yaml
ILOD:
  PROTOCOL:
    TRAIN_SPLIT: train
    TEST_SPLIT: val
