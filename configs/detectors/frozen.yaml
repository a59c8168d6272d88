# Light heads on a frozen DINOv2 ViT-S, whose features are computed once for each image.
VERSION: 2
MODEL:
  META_ARCHITECTURE: IncrementalRCNN
  WEIGHTS: timm/auto  # Those of MODEL.VIT.NAME.
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE:
    NAME: FrozenViT
  PROPOSAL_GENERATOR:
    NAME: DenseRPN
  ANCHOR_GENERATOR:
    SIZES: [[40], [160]]
    ASPECT_RATIOS: [[1.0]]
    OFFSET: 0.5
  RPN:
    HEAD_NAME: LinearRPNHead
    IN_FEATURES: [p3, p4]
    PRE_NMS_TOPK_TRAIN: 200  # Per level.
    PRE_NMS_TOPK_TEST: 600
    POST_NMS_TOPK_TRAIN: 100
    POST_NMS_TOPK_TEST: 200
  ROI_HEADS:
    NAME: WhatWhereROIHeads
    IN_FEATURES: [regions]
    BATCH_SIZE_PER_IMAGE: 64
    SCORE_THRESH_TEST: 0.02
    NMS_THRESH_TEST: 0.45
  ROI_BOX_HEAD:
    NAME: WhatWhereHead
    POOLER_RESOLUTION: 7
    CONV_DIM: 32
    FC_DIM: 256
    CLS_AGNOSTIC_BBOX_REG: True
  ROI_MASK_HEAD:
    NUM_CONV: 2
    CONV_DIM: 64
INPUT:
  FORMAT: RGB
  # The longer side is 512. Each further size of an image would cost a pass through the trunk.
  MIN_SIZE_TRAIN: [512]
  MAX_SIZE_TRAIN: 512
  MIN_SIZE_TEST: 512
  MAX_SIZE_TEST: 512
