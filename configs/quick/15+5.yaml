_BASE_: ../recipes/quick.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [15, 5]
