_BASE_: ../recipes/frozen_coco.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [75, 5]
