# The default for a GPU: quick.yaml with stronger ImageNet weights, AdamW and wider scale jitter.
# One set of values serves every protocol, since the lengths follow the amount of data.
_BASE_: quick.yaml
MODEL:
  WEIGHTS: timm/resnet50.a1_in1k
INPUT:
  MIN_SIZE_TRAIN: [240, 600]
SOLVER:
  BASE_LR: 0.0002
  WEIGHT_DECAY: 0.05
  MAX_ITER: 20000
ILOD:
  METHOD: completion
  COMPLETION:
    HEAD_RATE: 3.0
  SOLVER:
    OPTIMIZER: adamw
    CLIP_NORM: 10.0
    EPOCHS: 12.0
  INCREMENT:
    BASE_LR: 0.0001
    MAX_ITER: 5000
    EPOCHS: 12.0
