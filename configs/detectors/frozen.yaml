# Light heads on a frozen DINOv2 ViT-S, whose features are computed once for each image.
VERSION: 2
MODEL:
  META_ARCHITECTURE: IncrementalRCNN
  WEIGHTS: timm/auto  # Those of MODEL.VIT.NAME.
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE:
    NAME: FrozenViT
  ANCHOR_GENERATOR:
    SIZES: [[22, 36, 60], [100, 180, 340]]
    OFFSET: 0.5
  RPN:
    HEAD_NAME: LinearRPNHead
    IN_FEATURES: [p3, p4]
    IOU_THRESHOLDS: [0.35, 0.55]
    PRE_NMS_TOPK_TRAIN: 250  # Per level.
    PRE_NMS_TOPK_TEST: 600
    POST_NMS_TOPK_TRAIN: 150
    POST_NMS_TOPK_TEST: 200
  ROI_HEADS:
    NAME: StandardROIHeads
    IN_FEATURES: [regions]
    BATCH_SIZE_PER_IMAGE: 64
    SCORE_THRESH_TEST: 0.005
  ROI_BOX_HEAD:
    NAME: WhatWhereHead
    POOLER_RESOLUTION: 5
    POOLER_SAMPLING_RATIO: 2
    CONV_DIM: 48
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
