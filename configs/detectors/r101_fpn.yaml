_BASE_: r50_fpn.yaml
MODEL:
  WEIGHTS: timm/resnet101.tv_in1k
  RESNETS:
    DEPTH: 101
