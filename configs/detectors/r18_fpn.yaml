_BASE_: r50_fpn.yaml
MODEL:
  WEIGHTS: timm/resnet18.tv_in1k
  RESNETS:
    DEPTH: 18
    RES2_OUT_CHANNELS: 64
