_BASE_: ../recipes/quick.yaml
SOLVER:
  MAX_ITER: 2500
ILOD:
  PROTOCOL:
    INCREMENTS: [5, 5, 5, 5]
