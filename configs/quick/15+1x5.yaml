_BASE_: ../recipes/quick.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [15, 1, 1, 1, 1, 1]
  INCREMENT:
    BASE_LR: 0.001
    MAX_ITER: 200
