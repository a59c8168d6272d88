_BASE_: ../recipes/paper_coco.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [75, 1, 1, 1, 1, 1]
  INCREMENT:
    MAX_ITER: 10000
