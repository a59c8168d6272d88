_BASE_: ../recipes/paper.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [15, 5]
