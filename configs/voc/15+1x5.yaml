_BASE_: ../recipes/base.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [15, 1, 1, 1, 1, 1]
