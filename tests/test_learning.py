"""On drawn scenes a base learns, fine-tuning forgets, and the distilling methods do not."""

import pytest
import torch

import tiny
from ilod.commands.demo.scenes import CLASSES, draw_scenes
from ilod.config.loading import load_config
from ilod.experiment.run import run

# Three narrow stages of a ResNet, trained from scratch on scenes at half their size.
SETTINGS = {
    "MODEL.BACKBONE.FREEZE_AT": 0,
    "MODEL.RESNETS.OUT_FEATURES": ["res3"],
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 16,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 16,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 32,
    "MODEL.RPN.IN_FEATURES": ["res3"],
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 60,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 60,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 30,
    "MODEL.ANCHOR_GENERATOR.SIZES": [[20]],
    "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [[1.0]],
    "MODEL.ANCHOR_GENERATOR.OFFSET": 0.5,
    "MODEL.ROI_HEADS.IN_FEATURES": ["res3"],
    "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
    "MODEL.ROI_HEADS.POSITIVE_FRACTION": 0.5,
    "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
    "MODEL.ROI_BOX_HEAD.NUM_FC": 1,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 128,
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 3,
    "SOLVER.IMS_PER_BATCH": 4,
    "SOLVER.BASE_LR": 0.002,
    "SOLVER.MAX_ITER": 500,
    "SOLVER.WARMUP_ITERS": 20,
    "ILOD.SOLVER.OPTIMIZER": "adamw",
    "ILOD.SOLVER.DECAY_SHARE": 0.5,
    "ILOD.INCREMENT.MAX_ITER": 150,
    "ILOD.INCREMENT.BASE_LR": 0.001,
    "ILOD.PROTOTYPE_BATCHES": 20,
    "ILOD.PROTOCOL.INCREMENTS": [3, 2],
    "ILOD.PROTOCOL.CLASSES": list(CLASSES),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_only_fine_tuning_forgets(tmp_path, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    draw_scenes(tmp_path / "scenes", {"trainval": 200, "test": 40})
    file = tiny.protocol_file(tmp_path, tmp_path / "scenes", SETTINGS | {"MODEL.DEVICE": device})
    steps = {}
    for method in "finetune", "faster_ilod", "completion":
        base, steps[method] = run(load_config(file, ["ILOD.METHOD", method]))["steps"]
    assert base["AP50"] > 55
    assert steps["finetune"]["AP50_new"] > 50
    assert steps["finetune"]["AP50_old"] < 0.4 * base["AP50"]
    for method, least_new in ("faster_ilod", 20), ("completion", 45):
        assert steps[method]["AP50_old"] > 0.85 * base["AP50"], method
        assert steps[method]["AP50_new"] > least_new, method
