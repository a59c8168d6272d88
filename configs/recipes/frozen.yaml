# The detector on a frozen DINOv2.
_BASE_: ../detectors/frozen.yaml
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.002
  MAX_ITER: 120000
  WARMUP_ITERS: 50
  WEIGHT_DECAY: 0.05
  CHECKPOINT_PERIOD: 1000
ILOD:
  CACHE_GB: 3.0
  COMPLETION:
    DISTILL_FEATURES: False  # The trunk cannot forget, and the term keeps the neck from learning.
    REHEARSED: 3
    SOLVE: False  # The neck has to learn the new classes too.
  SOLVER:
    OPTIMIZER: muon
    CLIP_NORM: 10.0
    DECAY_SHARE: 0.8
    EPOCHS: 5.0
    MIN_ITER: 800
  INCREMENT:
    BASE_LR: 0.002
    EPOCHS: 2.0
    MIN_ITER: 100
  FEW_IMAGES:
    SCALES: [0.625, 0.8125]  # Of 512, these are multiples of a patch.
  INPUT_FROM_DATA:
    OBJECT_SIDE: 40
