_BASE_: ../recipes/frozen.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [19, 1]
