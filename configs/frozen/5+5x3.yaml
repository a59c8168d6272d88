_BASE_: ../recipes/frozen.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [5, 5, 5, 5]
