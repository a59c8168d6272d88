_BASE_: ../recipes/base.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [10, 10]
