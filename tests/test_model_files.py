import pickle

import pytest
import torch
import yaml

from ilod import InputError
from ilod.model_files import find_model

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
        ("RPN", "MAGIC", 1),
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
    monkeypatch.setattr("ilod.weights.PathManager.get_local_path", lambda _: str(path))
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
