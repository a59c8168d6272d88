_BASE_: ../recipes/base.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [5, 5, 5, 5]
