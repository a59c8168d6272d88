_BASE_: ../recipes/frozen.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [10, 10]
