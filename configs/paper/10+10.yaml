_BASE_: ../recipes/paper.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [10, 10]
