_BASE_: ../recipes/paper.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [5, 5, 5, 5]
