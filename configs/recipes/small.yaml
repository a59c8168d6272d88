# The small detector, trained in minutes on a CPU.
_BASE_: ../detectors/small.yaml
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.0002
  MAX_ITER: 2000
  WARMUP_ITERS: 50
  WEIGHT_DECAY: 0.05
  CHECKPOINT_PERIOD: 200
ILOD:
  COMPLETION:
    HEAD_RATE: 3.0
  SOLVER:
    OPTIMIZER: adamw
    CLIP_NORM: 10.0
    DECAY_SHARE: 0.4
    EPOCHS: 8.0
  INCREMENT:
    EPOCHS: 6.0
