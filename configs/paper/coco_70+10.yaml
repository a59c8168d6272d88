_BASE_: ../recipes/paper_coco.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [70, 10]
