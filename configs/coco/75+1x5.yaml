_BASE_: ../recipes/coco.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [75, 1, 1, 1, 1, 1]
