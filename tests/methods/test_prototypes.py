import pytest
import torch
from detectron2.modeling import build_model

import tiny
from ilod import InputError
from ilod.checkpoint.model_folder import ModelFolder
from ilod.cli.train_net import main
from ilod.engine.solver import build_optimizer
from ilod.engine.update import Update
from ilod.methods.prototypes import Prototypes, _summarize, collect_prototypes


def test_prototypes_are_averages_of_the_box_heads_input(tmp_path):
    model, inputs = tiny.student(tmp_path, "fpn"), tiny.batch(counts=(2, 1), classes=(4, 5))
    found = collect_prototypes(model, [inputs], None)
    features = model.backbone(model.preprocess_image(inputs).tensor)
    maps = [features[name] for name in model.roi_heads.box_in_features]
    pooled = model.roi_heads.box_pooler(maps, [item["instances"].gt_boxes for item in inputs])
    assert found.classes.tolist() == [4]
    torch.testing.assert_close(found.means[0].float(), pooled.mean(0), atol=0.02, rtol=0.02)
    assert model.training


def test_one_object_seen_many_times_gives_no_prototype(tmp_path):
    inputs = tiny.batch(counts=(1, 1), classes=(4, 5))
    inputs = [item | {"image_id": index} for index, item in enumerate(inputs)]
    assert collect_prototypes(tiny.student(tmp_path, "fpn"), [inputs] * 5, None) is None


@pytest.mark.parametrize("count", [3, 4, 7, 20, 128])
def test_every_prototype_averages_three_objects_or_more(count):
    # Each object has a channel to itself, so a mean shows how many objects it was made of.
    regions = (torch.eye(count) * torch.linspace(1, 9, count))[..., None, None]
    members = _summarize(0, regions).means.flatten(1) > 0
    assert members.sum(1).min() >= 3
    assert members.sum(0).tolist() == [1] * count


@pytest.fixture
def folders(tmp_path, scenes):
    file = tiny.protocol_file(tmp_path, scenes, {"ILOD.METHOD": "completion"})
    main(["--config-file", file, "OUTPUT_DIR", str(tmp_path)])
    return [ModelFolder(tmp_path / f"step{k}") for k in range(3)]


def student_of(folder, values=()):
    weights = {"MODEL.WEIGHTS": str(folder.weights), "MODEL.ROI_HEADS.NUM_CLASSES": 6}
    return build_model(tiny.config(values=weights | {"ILOD.METHOD": "completion"} | dict(values)))


def test_each_step_adds_its_own_classes_and_the_next_rehearses_them(folders):
    first, _, last = (Prototypes.of(str(folder.weights)) for folder in folders)
    assert (first.classes.unique().tolist(), last.classes.unique().tolist()) == (
        [0, 1, 2],
        [0, 1, 2, 3, 4],
    )
    assert torch.equal(last.means[: len(first.means)], first.means)

    model = student_of(folders[2])
    model(tiny.batch())["loss_rehearsal"].backward()
    assert model.roi_heads.box_predictor.cls_score.bias.grad[5] > 0  # The new class is held down.
    assert model.roi_heads.res5[0].conv1.weight.grad.any()
    update = Update(model, build_optimizer(tiny.config(), model))
    inputs = tiny.batch()
    with tiny.Syncs() as syncs:
        update(inputs)
    assert syncs.found == []


def test_the_file_is_optional_but_not_if_damaged(folders):
    folders[2].prototypes.write_bytes(b"damaged")
    with pytest.raises(InputError, match=r"prototypes\.safetensors is damaged"):
        student_of(folders[2])
    folders[2].prototypes.unlink()
    assert "loss_rehearsal" not in student_of(folders[2])(tiny.batch())
