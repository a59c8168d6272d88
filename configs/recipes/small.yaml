# The small detector, trained in minutes on a CPU.
_BASE_: ../detectors/small.yaml
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.0003
  MAX_ITER: 400
  WARMUP_ITERS: 50
  WEIGHT_DECAY: 0.05
  CHECKPOINT_PERIOD: 200
ILOD:
  SOLVER:
    OPTIMIZER: adamw
    CLIP_NORM: 10.0
    DECAY_SHARE: 0.4
  INCREMENT:
    BASE_LR: 0.0001
    MAX_ITER: 300
