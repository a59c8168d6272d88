# For choosing settings without looking at the test set.
_BASE_: ../15+1x5.yaml
ILOD:
  PROTOCOL:
    TRAIN_SPLIT: train
    TEST_SPLIT: val
