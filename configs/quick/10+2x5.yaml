_BASE_: ../recipes/quick.yaml
SOLVER:
  MAX_ITER: 4500
ILOD:
  PROTOCOL:
    INCREMENTS: [10, 2, 2, 2, 2, 2]
  INCREMENT:
    BASE_LR: 0.001
    MAX_ITER: 800
