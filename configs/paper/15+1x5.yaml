_BASE_: ../recipes/paper.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [15, 1, 1, 1, 1, 1]
  INCREMENT:
    MAX_ITER: 10000
