# Faster R-CNN on ResNet-50 C4, with frozen BatchNorm, stem and res2.
VERSION: 2
MODEL:
  META_ARCHITECTURE: IncrementalRCNN
  WEIGHTS: timm/resnet50.tv_in1k
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  RESNETS:
    DEPTH: 50
    STRIDE_IN_1X1: False
  ROI_HEADS:
    NAME: Res5ROIHeads
  ROI_BOX_HEAD:
    POOLER_RESOLUTION: 7
INPUT:
  FORMAT: RGB
