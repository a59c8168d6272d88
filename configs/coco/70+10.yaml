_BASE_: ../recipes/coco.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [70, 10]
