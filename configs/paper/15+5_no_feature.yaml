# The ablation in the paper's Table 1: Faster ILOD without feature distillation.
_BASE_: 15+5.yaml
ILOD:
  BASE_DIR: output/paper/15+5/seed{seed}/base/step0
  DISTILL:
    FEATURE_WEIGHT: 0.0
