# `ilod demo` draws the data, and names it and its classes.
_BASE_: ../recipes/small.yaml
INPUT:
  MIN_SIZE_TRAIN: [128]
  MIN_SIZE_TEST: 128
SOLVER:
  MAX_ITER: 300
ILOD:
  PROTOCOL:
    INCREMENTS: [3, 2]
  INCREMENT:
    MAX_ITER: 250
