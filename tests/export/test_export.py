import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.data.transforms import ResizeShortestEdge
from detectron2.engine import DefaultPredictor
from detectron2.layers import batched_nms
from detectron2.layers.mask_ops import paste_masks_in_image
from detectron2.modeling import build_model

from ilod import InputError, export_to
from ilod.export import FORMATS, export_model
from ilod.export.check import agreement, synthetic_image
from ilod.export.resize import resize_shortest_edge

NAMES = ["<b>", "a/b", "猫"]
SIZES = [(75, 50), (40, 200), (301, 300)]
LEVELS = ["p2", "p3", "p4", "p5"]

C4 = {
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 8,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 2,
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.ANCHOR_GENERATOR.SIZES": [[16, 48]],
    "MODEL.PIXEL_STD": [57.0, 57.0, 58.0],
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 60,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 200,  # Never reached, so the number of regions varies.
    "MODEL.ROI_HEADS.NUM_CLASSES": 3,
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 4,
    "MODEL.DEVICE": "cpu",
    "INPUT.MIN_SIZE_TEST": 96,
    "INPUT.MAX_SIZE_TEST": 160,
    "TEST.DETECTIONS_PER_IMAGE": 12,
}
FPN = C4 | {  # In images this small, the upper levels get no regions.
    "INPUT.FORMAT": "RGB",
    "MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone",
    "MODEL.RESNETS.OUT_FEATURES": ["res2", "res3", "res4", "res5"],
    "MODEL.FPN.IN_FEATURES": ["res2", "res3", "res4", "res5"],
    "MODEL.FPN.OUT_CHANNELS": 8,
    "MODEL.ANCHOR_GENERATOR.SIZES": [[16], [32], [64], [128]],
    "MODEL.RPN.IN_FEATURES": LEVELS,
    "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
    "MODEL.ROI_HEADS.IN_FEATURES": LEVELS,
    "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
    "MODEL.ROI_BOX_HEAD.NUM_FC": 1,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 16,
}
CASCADE_MASKS = FPN | {
    "MODEL.ROI_HEADS.NAME": "CascadeROIHeads",
    "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True,
    "MODEL.MASK_ON": True,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 4,
}
KEYPOINTS = FPN | {
    "MODEL.KEYPOINT_ON": True,
    "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (4,),
    "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": 2,
}


def random_model(folder, settings):
    cfg = get_cfg()
    cfg.merge_from_list([item for pair in settings.items() for item in pair])
    torch.manual_seed(0)
    model = build_model(cfg)
    for name, weight in model.named_parameters():
        if name.endswith("weight") and weight.dim() > 1:  # Scores that neither tie nor saturate.
            gain = 0.2 if "deltas" in name else 0.9
            torch.nn.init.normal_(weight, std=gain / weight[0].numel() ** 0.5)
    cfg.MODEL.WEIGHTS = str(folder / "model.pth")
    torch.save({"model": model.state_dict()}, cfg.MODEL.WEIGHTS)
    cfg.freeze()
    return cfg


def load(format, path):
    """The class names and the function in a file, read as the manual says."""
    if format == "torchscript":
        extra = {"class_names.json": ""}
        module = torch.jit.load(path, _extra_files=extra)
        return json.loads(extra["class_names.json"]), module
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)

    def run(image):
        values = session.run(None, {"picture": image.numpy()})
        return {x.name: torch.tensor(v) for x, v in zip(session.get_outputs(), values, strict=True)}

    return json.loads(session.get_modelmeta().custom_metadata_map["class_names"]), run


@pytest.fixture(params=FORMATS)
def format(request):
    for package in FORMATS[request.param].packages:
        pytest.importorskip(package)
    return request.param


@pytest.mark.parametrize(
    "settings", [C4, FPN, CASCADE_MASKS, KEYPOINTS], ids=["c4", "fpn", "cascade masks", "keypoints"]
)
def test_file_detects_as_default_predictor_does(tmp_path, format, settings):
    cfg = random_model(tmp_path, settings)
    if format == "onnx" and cfg.MODEL.KEYPOINT_ON:
        with pytest.raises(InputError, match="Use torchscript"):
            export_model(cfg, NAMES, format, tmp_path / "out")
        return
    export_model(cfg, NAMES, format, tmp_path / "out")
    names, run = load(format, tmp_path / "out")
    assert names == NAMES
    predictor = DefaultPredictor(cfg)
    for size in SIZES:
        image = synthetic_image(*size)
        expected = predictor(image.numpy()[:, :, ::-1])["instances"]
        outputs = run(image)
        assert len(expected) > 3
        assert outputs["classes"].tolist() == expected.pred_classes.tolist()
        torch.testing.assert_close(outputs["scores"], expected.scores, atol=1e-4, rtol=0)
        torch.testing.assert_close(outputs["boxes"], expected.pred_boxes.tensor, atol=0.01, rtol=0)
        if cfg.MODEL.MASK_ON:
            masks = paste_masks_in_image(outputs["masks"], outputs["boxes"], size)
            assert (masks != expected.pred_masks).float().mean() < 1e-4
        if cfg.MODEL.KEYPOINT_ON:
            keypoints = outputs["keypoints"], expected.pred_keypoints
            torch.testing.assert_close(*keypoints, atol=0.01, rtol=0)

    nothing = FORMATS[format].run(tmp_path / "out", synthetic_image(1, 9), torch.tensor(1.0))
    assert {name: x.shape for name, x in nothing.items()} == {
        name: (0, *x.shape[1:]) for name, x in outputs.items()
    }


def test_image_with_no_proposals(tmp_path, format):
    cfg = random_model(tmp_path, FPN | {"MODEL.PROPOSAL_GENERATOR.MIN_SIZE": 8})
    export_model(cfg, NAMES, format, tmp_path / "out")
    _, run = load(format, tmp_path / "out")
    assert run(synthetic_image(4, 160))["boxes"].shape == (0, 4)


def test_torchscript_keeps_its_threshold_and_runs_without_detectron2(tmp_path):
    cfg = random_model(tmp_path, C4 | {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.999}).clone()
    cfg.defrost()
    cfg.MODEL.META_ARCHITECTURE = "IncrementalRCNN"
    export_model(cfg, NAMES, "torchscript", tmp_path / "out.pt")
    code = (
        "import sys; sys.modules.update(ilod=None, detectron2=None); import torch, torchvision;"
        "print(torch.jit.load('out.pt')(torch.zeros(30, 20, 3).byte())['boxes'].shape)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.strip() == "torch.Size([0, 4])"


@pytest.mark.parametrize("size", [*SIZES, (96, 128), (1, 1), (7, 500), (1000, 667), (64, 65)])
@pytest.mark.parametrize("min_size", [96, 0])
def test_resizing_is_pillows_to_the_bit(size, min_size):
    pixels = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    expected = ResizeShortestEdge(min_size, 160).get_transform(pixels).apply_image(pixels)
    assert np.array_equal(resize_shortest_edge(torch.tensor(pixels), min_size, 160), expected)


def test_agreement_ignores_order_and_counts_what_is_missing():
    one = {"boxes": torch.eye(4), "scores": torch.ones(4), "classes": torch.arange(4)}
    assert agreement(one, {name: x.flip(0) for name, x in one.items()}) == 1
    assert agreement(one, {name: x[:3] for name, x in one.items()}) == 0.75
    assert agreement(one, {name: x[:0] for name, x in one.items()}) == 0
    assert agreement(one, one | {"classes": torch.zeros(4)}) == 0.25


def test_a_file_that_differs_does_not_replace_the_old_one(tmp_path, monkeypatch):
    cfg = random_model(tmp_path, C4 | {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.999})
    blind = FORMATS["torchscript"]._replace(
        write=lambda *args: args[-1].write_text("new"), run=lambda *_: {"scores": torch.zeros(0)}
    )
    monkeypatch.setitem(FORMATS, "torchscript", blind)
    (tmp_path / "out").write_text("old")
    with pytest.raises(InputError, match="only 0% of its detections"):
        export_model(cfg, NAMES, "torchscript", tmp_path / "out")
    assert (tmp_path / "out").read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.pth", "out"]


def test_refusals(tmp_path, monkeypatch):
    cfg = random_model(tmp_path, C4)
    with pytest.raises(InputError, match="Use onnx or torchscript"):
        export_model(cfg, NAMES, "tflite", tmp_path / "out")
    with pytest.raises(InputError, match="has 3 classes, but 2 names"):
        export_model(cfg, NAMES[:2], "torchscript", tmp_path / "out")
    with pytest.raises(InputError, match="holds the weights"):
        export_model(cfg, NAMES, "torchscript", tmp_path / "model.pth")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match=r"pip install .*onnxruntime"):
        export_model(cfg, NAMES, "onnx", tmp_path / "out")


@pytest.mark.skipif(
    "unique" not in batched_nms.__code__.co_names, reason="this Detectron2 has no such limit"
)
def test_too_many_boxes_for_a_general_trace(tmp_path):
    settings = {"MODEL.ROI_HEADS.NUM_CLASSES": 5000, "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0}
    cfg = random_model(tmp_path, C4 | settings)
    with pytest.raises(InputError, match="SCORE_THRESH_TEST"):
        export_model(cfg, ["a"] * 5000, "torchscript", tmp_path / "out")


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_holds_no_path_of_the_machine(stock_model, tmp_path, format):
    weights, config, names = stock_model[::2]
    export_to(weights, out := tmp_path / "out", format=format, config=config, class_names=names)
    content = out.read_bytes()
    if format == "torchscript":
        with zipfile.ZipFile(out) as archive:
            content += b"".join(map(archive.read, archive.namelist()))
    folders = tmp_path, Path(__file__).parents[2] / "ilod", Path(torch.__file__).parent
    assert [folder for folder in folders if bytes(folder) in content] == []
