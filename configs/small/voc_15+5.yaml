# VOC with the small detector, for trying things out on a CPU.
_BASE_: ../recipes/small.yaml
ILOD:
  PROTOCOL:
    INCREMENTS: [15, 5]
