_BASE_: voc_15+5.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [15, 1, 1, 1, 1, 1]
