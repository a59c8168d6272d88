_BASE_: ../recipes/frozen.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [15, 1, 1, 1, 1, 1]
