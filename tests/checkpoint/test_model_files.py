import pickle

import numpy as np
import pytest
import torch
import yaml
from detectron2.modeling import BACKBONE_REGISTRY

from ilod import InputError
from ilod.checkpoint.model_files import find_model

ZOO = "COCO-Detection/faster_rcnn_R_50_FPN_3x"


def edit(path, change):
    tree = yaml.safe_load(path.read_text())
    change(tree)
    path.write_text(yaml.safe_dump(tree))


def test_a_config_dumped_by_detectron2s_main_is_read(stock_model):
    def as_main(tree):
        tree["FLOAT32_PRECISION"] = ""
        tree["SOLVER"] |= {"BASE_LR_END": 0.0, "NUM_DECAYS": 3, "RESCALE_INTERVAL": False}
        tree["DATALOADER"]["REPEAT_SQRT"] = True
        tree["MODEL"]["ROI_BOX_HEAD"] |= {
            "USE_FED_LOSS": False, "USE_SIGMOID_CE": False,
            "FED_LOSS_FREQ_WEIGHT_POWER": 0.5, "FED_LOSS_NUM_CLASSES": 50,
        }  # fmt: skip

    expected = find_model(*stock_model[::2]).cfg
    edit(stock_model[2], as_main)
    assert find_model(*stock_model[::2]).cfg == expected


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("MIN_SIZE_TRAIN:", "MIN_SIZE_TRAIN: !!python/tuple").encode(),
    ],
)
def test_configs_and_names_as_people_save_them(stock_model, save):
    expected = find_model(*stock_model[::2])
    stock_model[2].write_bytes(save(stock_model[2].read_text()))
    stock_model[4].write_bytes(" Circle\r\n\r\nSQUARE \r\nmoon".encode("utf-8-sig"))
    assert find_model(*stock_model[::2]) == expected


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("ROI_BOX_HEAD", "USE_SIGMOID_CE", True),
        ("BACKBONE", "NAME", "build_magic_backbone"),
        ("RPN", "BBOX_REG_LOSS_TYPE", "ciou"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(stock_model, section, key, value):
    edit(stock_model[2], lambda tree: tree["MODEL"][section].update({key: value}))
    with pytest.raises(InputError, match=f"MODEL.{section}.{key}"):
        find_model(*stock_model[::2])


def test_a_zoo_name_gives_the_config_and_the_class_names(tmp_path, monkeypatch):
    arrays = {"roi_heads.box_predictor.cls_score.bias": torch.zeros(81).numpy()}
    (path := tmp_path / "model_final_280758.pkl").write_bytes(pickle.dumps({"model": arrays}))
    files = find_model(path, f"{ZOO}.yaml")
    assert files.cfg.MODEL.BACKBONE.NAME == "build_resnet_fpn_backbone"
    assert (files.class_names[0], files.class_names[-1]) == ("person", "toothbrush")
    monkeypatch.setattr("ilod.checkpoint.weights.PathManager.get_local_path", lambda _: str(path))
    assert find_model(ZOO).cfg.MODEL.WEIGHTS.endswith("FPN_3x/137849458/model_final_280758.pkl")


def test_mistakes_are_named(stock_model, tmp_path):
    weights, config, names = stock_model[::2]
    (tmp_path / "lazy.py").write_text("model = 1")
    (tmp_path / "code.yaml").write_text(f"SEED: !!python/object/apply:os.mkdir ['{tmp_path}/made']")
    for arguments, cause in [
        ((weights,), "--config"),
        ((weights, config), "--class-names"),
        ((weights, config, ["a", "b"]), "2 class names, but .* has 3"),
        ((weights, config, ["a", "b", "A"]), "'a' more than once"),
        ((weights, tmp_path / "lazy.py", names), "LazyConfig"),
        ((weights, tmp_path / "code.yaml", names), "code.yaml"),
        ((config,), "is a config"),
        ((tmp_path,), "holds no model_final.pth"),
        (("COCO-Detection/nothing",), "no such model"),
    ]:
        with pytest.raises(InputError, match=cause):
            find_model(*arguments)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("write", [str, yaml.dump])
def test_a_printed_or_pickled_config_means_the_same(stock_model, write):
    expected = find_model(*stock_model[::2]).cfg
    stock_model[2].write_text(write(expected))
    assert find_model(*stock_model[::2]).cfg == expected


def test_keys_that_nothing_uses_may_hold_anything(stock_model, tmp_path):
    expected = find_model(*stock_model[::2]).cfg
    tree = yaml.safe_load(stock_model[2].read_text())
    tree["MODEL"]["ROI_HEADS"]["CLASS_NAMES"] = ["a"]
    tree["INPUT"] |= {"MIN_SIZE_TRAIN": 1000, "MIN_SIZE_TEST": (expected.INPUT.MIN_SIZE_TEST,)}
    tree["SOLVER"] |= {"MAX_ITER": 12.5, "BASE_LR": np.float64(0.1)}
    tree["TEST"]["DETECTIONS_PER_IMAGE"] *= 1.0
    stock_model[2].write_text(yaml.dump(tree | {"OUTPUT_DIR": tmp_path, "MINE": {0: {1}}}))
    found = find_model(*stock_model[::2]).cfg
    assert (found.MODEL, found.TEST) == (expected.MODEL, expected.TEST)
    assert found.INPUT.MIN_SIZE_TEST == expected.INPUT.MIN_SIZE_TEST


def test_a_users_backbone_gets_its_own_keys(stock_model, monkeypatch):
    monkeypatch.setitem(BACKBONE_REGISTRY._obj_map, "mine", lambda cfg, shape: None)
    values = {"BACKBONE": {"NAME": "mine"}, "MINE": {"DEPTH": 3}}
    edit(stock_model[2], lambda tree: tree["MODEL"].update(values))
    assert find_model(*stock_model[::2]).cfg.MODEL.MINE.DEPTH == 3


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("model: {_target_: a.B, f: !!python/name:a.b ''}", "LazyConfig"),
        ("MODEL: {PIXEL_MEAN: [1, 1, 1, 1]}", "PIXEL_MEAN has 4"),
        ("MODEL: {PIXEL_MEAN: !!python/object/apply:eval ['1']}", "PIXEL_MEAN"),
    ],
)
def test_a_config_is_refused_for_its_real_cause(stock_model, text, cause):
    stock_model[2].write_text(text)
    with pytest.raises(InputError, match=cause):
        find_model(*stock_model[::2])
