_BASE_: ../recipes/frozen.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [15, 5]
