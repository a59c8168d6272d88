_BASE_: ../recipes/coco.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [40, 40]
