"""The detector on a frozen vision transformer, with a tiny random one in place of DINOv2."""

import textwrap

import numpy as np
import pytest
import timm
import torch
from detectron2.modeling import build_model
from safetensors.torch import save_file

import architectures
import ilod
import tiny
from ilod.cli.printing import print_outcome
from ilod.data import read_image
from ilod.modeling.kernels import Kernels
from ilod.modeling.kernels.checks import relative_error
from ilod.modeling.layers import Mode
from ilod.modeling.vit.trunk import ViTTrunk

IMAGENET = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]


@timm.models.register_model
def tiny_dino(pretrained=False, **given):
    """As DINOv2 with registers: 14-pixel patches, layer scales, and no position for the class."""
    own = {"patch_size": 14, "img_size": 84, "embed_dim": 32, "depth": 3, "num_heads": 2}
    own |= {"init_values": 0.5, "reg_tokens": 4, "no_embed_class": True}
    return timm.create_model(
        "test_vit", **own | {k: x for k, x in given.items() if k in {*own, "num_classes"}}
    )


def randomized(model):
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model.eval()


@pytest.mark.parametrize("size", [(64, 208), (160, 160)])
@pytest.mark.parametrize("name", ["test_vit", "tiny_dino"])
def test_both_forms_of_the_trunk_compute_what_timm_does(name, size):
    trunk = randomized(ViTTrunk(name, [0, -1], *IMAGENET))
    side = trunk.vit.patch_embed.img_size
    options = {"num_classes": 0, "patch_size": 16, "img_size": side}
    reference = timm.create_model(name, **options).eval()
    reference.load_state_dict(trunk.vit.state_dict())
    reference.dynamic_img_size, reference.patch_embed.strict_img_size = True, False
    reference.patch_embed.flatten, reference.patch_embed.output_fmt = False, "NHWC"
    pixels = torch.rand(1, 3, *size) * 255

    def normalized(mean, std):
        return (pixels - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)

    own = (np.float32(255) * np.float32(reference.pretrained_cfg[key]) for key in ("mean", "std"))
    tokens = reference.forward_features(normalized(*own))[:, reference.num_prefix_tokens :]
    expected = torch.nn.functional.layer_norm(tokens, tokens.shape[-1:])
    for form, tolerance in [
        (trunk, 1e-4),
        (trunk.fast_form(Mode(Kernels(), False)), 1e-4),
        (trunk.fast_form(Mode(Kernels(torch.bfloat16), False)), 0.03),
    ]:
        *_, last = form(normalized(*IMAGENET)).values()
        assert relative_error(last.flatten(2).mT, expected) < tolerance


def test_pretrained_weights_load_at_another_patch_size(tmp_path):
    source = randomized(timm.create_model("tiny_dino"))
    save_file(source.state_dict(), tmp_path / "vit.safetensors")
    values = {"MODEL.VIT.NAME": "tiny_dino", "MODEL.WEIGHTS": str(tmp_path / "vit.safetensors")}
    vit = build_model(tiny.config("vit", values)).backbone.trunk.vit
    assert torch.equal(vit.blocks[2].mlp.fc1.weight, source.blocks[2].mlp.fc1.weight)
    flat = [x.patch_embed.proj.weight.sum((2, 3)) for x in (vit, source)]
    assert relative_error(*flat) < 0.01  # A patch of one colour means the same at either size.
    with pytest.raises(ilod.InputError, match=r"does not hold the weights of MODEL\.VIT\.NAME"):
        build_model(tiny.config("vit", values | {"MODEL.VIT.NAME": "test_vit"}))


def test_resampled_weights_do_not_depend_on_the_number_of_threads():
    """They are part of the feature cache's key."""
    state, weights, before = (
        timm.create_model("tiny_dino").state_dict(),
        [],
        torch.get_num_threads(),
    )
    trunk = ViTTrunk("tiny_dino", [-1], *IMAGENET)
    for threads in 1, 2:
        torch.set_num_threads(threads)
        trunk.load_pretrained(state, "tiny_dino")
        assert torch.get_num_threads() == threads
        weights.append(trunk.vit.patch_embed.proj.weight.clone())
    torch.set_num_threads(before)
    assert torch.equal(*weights)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"MODEL.VIT.NAME": "vit_nothing"}, "not one of timm's"),
        ({"MODEL.VIT.NAME": "test_resnet"}, "not a plain VisionTransformer"),
        ({"MODEL.VIT.BLOCKS": [6]}, "test_vit has 6"),
        ({"INPUT.FORMAT": "BGR"}, "RGB"),
    ],
)
def test_what_cannot_work_is_refused(values, cause):
    with pytest.raises(ilod.InputError, match=cause):
        build_model(tiny.config("vit", values))


@pytest.mark.parametrize("method", ["faster_ilod", "ilod", "mma", "completion", "finetune"])
def test_every_method_runs_the_trunk_once_for_an_image(tmp_path, monkeypatch, method):
    model, calls = tiny.student(tmp_path, "vit", {"ILOD.METHOD": method}), []
    run = ViTTrunk._run
    monkeypatch.setattr(ViTTrunk, "_run", lambda *args: calls.append(1) or run(*args))
    inputs = [item | {"identity": "ab"} for item in architectures.inputs()]
    for _ in range(2):
        sum(model(inputs).values()).backward()
    model.eval()(inputs)
    assert len(calls) == len(inputs)
    assert all(x.grad is None for x in model.backbone.trunk.parameters())
    assert model.backbone.project.weight.grad.any()


def test_the_cache_only_rounds_and_follows_the_trunks_weights(tmp_path):
    model, inputs = tiny.student(tmp_path, "vit").eval(), tiny.batch()
    known = [item | {"identity": "ab"} for item in inputs]

    def features(items):
        return model.collate(items).trunk_features["block2"]

    exact, cold, warm = map(features, (inputs, known, known))
    assert torch.equal(cold, warm)
    assert 0 < relative_error(cold, exact) < 0.01
    model.backbone.trunk.vit.blocks[0].mlp.fc2.weight.data.normal_()
    assert relative_error(features(known), features(inputs)) < 0.01
    assert relative_error(features(known), warm) > 0.1


def test_images_side_by_side_get_the_features_that_they_get_alone(tmp_path):
    model, inputs = tiny.student(tmp_path, "vit").eval(), tiny.batch()
    add_features, before, found = model.runtime().add_trunk_features, torch.get_num_threads(), []
    for threads in 1, 2:
        torch.set_num_threads(threads)
        found.append([item["trunk_features"] for item in add_features(inputs)])
        assert torch.get_num_threads() == threads
    torch.set_num_threads(before)
    torch.testing.assert_close(*found)


def test_train_add_edit_export_and_a_stock_predictor(scenes, tmp_path, capsys):
    sizes = [
        x
        for key in ("MIN", "MAX")
        for end in ("TRAIN", "TEST")
        for x in (f"INPUT.{key}_SIZE_{end}", 128)
    ]
    own = ["MODEL.VIT.NAME", "test_vit", "MODEL.WEIGHTS", "", *sizes]
    first, second = tmp_path / "first", tmp_path / "second"
    ilod.train(scenes, first, classes=["star", "cross"], iters=3, settings=own)
    results = ilod.add(first, scenes, second, classes=["circle"], iters=3)

    pixels = read_image(scenes / "JPEGImages/test_0000.jpg")
    [ours] = ilod.Detector.open(second, settings=["ILOD.PRECISION", "fp32"])([pixels])
    print_outcome(results)
    usage = capsys.readouterr().out.split("To use it with Detectron2:")[1]
    exec(textwrap.dedent(usage), names := {})
    stock = names["predictor"](pixels[..., ::-1])["instances"]
    torch.testing.assert_close(ours.scores[:10], stock.scores[:10], atol=2e-3, rtol=0)
    torch.testing.assert_close(
        ours.pred_boxes.tensor[0], stock.pred_boxes.tensor[0], atol=1, rtol=0
    )
    ilod.edit(second, tmp_path / "edited", remove=["star"])
    assert ilod.Detector.open(tmp_path / "edited").class_names == ["cross", "circle"]
    for kind in "onnx", "torchscript":  # Each export is checked against the model, at two sizes.
        ilod.export_to(second, tmp_path / f"model.{kind}", format=kind)
