_BASE_: ../recipes/coco.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [75, 5]
