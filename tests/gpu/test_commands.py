"""Every command runs to its end on a simulated GPU, with the results that it has on a CPU."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import tiny
from ilod.commands.demo import run as story
from ilod.commands.paper.published import EXPERIMENTS
from ilod.config.keys import matches
from ilod.modeling.meta_arch import IncrementalRCNN

pytestmark = pytest.mark.simulated_gpu

SMALL = {key: x for key, x in tiny.SETTINGS.items() if key not in ("MODEL.DEVICE", "ILOD.METHOD")}
SMALL |= {"ILOD.TEST_BATCH": 1, "SOLVER.MAX_ITER": 5, "ILOD.PROTOTYPE_BATCHES": 2}
RESNET18 = {k: x for k, x in SMALL.items() if not matches(k, ["*RESNETS*", "*CLASSES", "*STEPS"])}
PLAIN_TRAINING = {key: x for key, x in RESNET18.items() if "DISTILL" not in key}


def pairs(values):
    return [x for pair in values.items() for x in pair]


def protocol_file(folder, data, values):
    """A tiny protocol that leaves the choice of the device to ilod."""
    file = Path(tiny.protocol_file(folder, data, values))
    file.write_text(file.read_text().replace("  DEVICE: cpu\n", ""))
    return file


@pytest.fixture
def on_both(simulate, ilod_command, tmp_path, monkeypatch):
    """Runs a command on a CPU and on a simulated GPU, and checks that the models are the same.

    The CPU pads and resizes as a GPU does. Otherwise the two would draw other random samples.
    """
    interpolate = F.interpolate

    def in_float(x, *args, **kwargs):
        if x.dtype != torch.uint8:
            return interpolate(x, *args, **kwargs)
        return interpolate(x.float(), *args, **kwargs).round().byte()

    def run(arguments):
        with monkeypatch.context() as patch:
            patch.setattr(IncrementalRCNN, "static_shapes", True)
            patch.setattr(F, "interpolate", in_float)
            ilod_command(*arguments(tmp_path / "cpu"), "MODEL.DEVICE", "cpu")
        with simulate() as gpu:
            ilod_command(*arguments(tmp_path / "gpu"))
        assert gpu.replays > 0
        found, expected = (outcome(tmp_path / name) for name in ("gpu", "cpu"))
        assert found[0] and found[1]
        torch.testing.assert_close(found[0], expected[0], atol=1e-4, rtol=1e-4)
        assert found[1] == pytest.approx(expected[1], abs=0.1)

    return run


def outcome(folder):
    """The weights of every model under `folder`, and every AP50."""
    weights = [torch.load(x)["model"] for x in sorted(folder.rglob("model_final.pth"))]
    results = [json.loads(x.read_text()) for x in sorted(folder.rglob("results.json"))]
    return weights, [step["AP50"] for x in results for step in x["steps"]]


def test_demo(on_both, monkeypatch):
    monkeypatch.setattr(story, "SCENES", {"trainval": 12, "test": 6})
    # AdamW would blow the rounding of a learning rate up, wherever a gradient is nearly zero.
    settings = pairs(RESNET18 | {"SOLVER.MAX_ITER": 3, "ILOD.SOLVER.OPTIMIZER": "sgd"})
    on_both(lambda out: ["demo", "--out", out, *settings])


def test_add(on_both, stock_model, scenes):
    settings = pairs({"ILOD.TEST_BATCH": 1, "ILOD.PRECISION": "fp32"})
    on_both(lambda out: ["add", *stock_model, scenes, "--out", out, "--iters", 4, *settings])


def test_two_steps_on_voc_images(on_both, unpacked, tmp_path):
    data = unpacked("voc-mini") / "VOC2007"
    (data / "ImageSets/Main/few.txt").write_text(
        "\n".join((data / "ImageSets/Main/test.txt").read_text().split()[:20])
    )
    values = SMALL | {"ILOD.PROTOCOL.INCREMENTS": [15, 5], "ILOD.PROTOCOL.TEST_SPLIT": "few"}
    file = protocol_file(tmp_path, data, values | {"ILOD.METHOD": "completion"})
    on_both(lambda out: ["run", "--config-file", file, "OUTPUT_DIR", out / "{method}"])


def test_a_protocol_and_the_commands_that_use_its_models(
    on_both, simulate, ilod_command, scenes, tmp_path
):
    file = protocol_file(tmp_path, scenes, SMALL | {"ILOD.PROTOCOL.INCREMENTS": [3, 2]})
    on_both(lambda out: ["run", "--config-file", file, "OUTPUT_DIR", out / "{method}"])

    before, after = tmp_path / "gpu/base/step0", tmp_path / "gpu/faster_ilod/step1"
    for command in [
        ["eval", after, scenes],
        ["predict", after, scenes / "JPEGImages/test_0000.jpg", "--out", tmp_path / "drawn"],
        ["inspect", scenes, "--split", "test", "--model", before],
        ["analyze", scenes, "--before", before, "--after", after, "--limit", 2, "--out", tmp_path],
    ]:
        with simulate() as gpu:
            ilod_command(*command)
        assert gpu.allocators[0].peak_allocated > 0, command


def test_train_export_and_report(simulate, ilod_command, scenes, tmp_path):
    model, settings = tmp_path / "model", pairs(PLAIN_TRAINING | {"MODEL.DEVICE": "cuda:1"})
    with simulate(capability=(8, 0)) as gpu:
        ilod_command("train", scenes, "--preset", "small", "--out", model, *settings)
        ilod_command("report", model, "--out", tmp_path / "table.csv")
        with gpu.suspended():  # PyTorch cannot trace under the simulation. A GPU is still found.
            ilod_command("export", model, "--format", "torchscript", "--out", tmp_path / "model.ts")
    assert gpu.replays > 0
    assert gpu.allocators[0].peak_allocated == 0
    assert (tmp_path / "model.ts").is_file()
    assert [x.partition("INFO: ")[2] for x in (model / "log.txt").read_text().splitlines()[:4]] == [
        "Device: cuda:1, Simulated GPU with 16 GB.",
        "Precision: fp32, as ILOD.PRECISION says.",
        "Kernels: fast convolution, fast RoIAlign, fast NMS.",
        "CUDA graphs: wherever a trial shows that they are faster.",
    ]


def test_paper(simulate, ilod_command, scenes, tmp_path, monkeypatch):
    monkeypatch.setitem(EXPERIMENTS, "table1", EXPERIMENTS["table1"][1:2])
    values = SMALL | {"SOLVER.MAX_ITER": 1, "ILOD.PROPOSALS.COUNT": 20, "ILOD.TEST_BATCH": 8}
    values |= {"ILOD.PROTOCOL.DATASET": scenes, "ILOD.PROTOCOL.INCREMENTS": [3, 2]}
    values |= {"ILOD.PROPOSALS.CACHE_DIR": tmp_path / "cache"}
    with simulate() as gpu:
        ilod_command("paper", "table1", "--out", tmp_path, *pairs(values))
    assert gpu.allocators[0].peak_allocated > 0
    assert (tmp_path / "table1.json").is_file()
