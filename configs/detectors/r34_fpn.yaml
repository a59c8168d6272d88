_BASE_: r50_fpn.yaml
MODEL:
  WEIGHTS: timm/resnet34.tv_in1k
  RESNETS:
    DEPTH: 34
    RES2_OUT_CHANNELS: 64
