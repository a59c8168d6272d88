_BASE_: ../recipes/base.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [15, 5]
