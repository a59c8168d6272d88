# VOC with the small detector, for trying things out on a CPU.
_BASE_: ../recipes/small.yaml
SOLVER:
  MAX_ITER: 1000
ILOD:
  PROTOCOL:
    INCREMENTS: [15, 5]
