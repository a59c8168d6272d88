_BASE_: ../recipes/paper.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [19, 1]
  INCREMENT:
    MAX_ITER: 10000
