_BASE_: ../recipes/base.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [19, 1]
