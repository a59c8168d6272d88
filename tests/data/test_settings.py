import pytest
import yaml
from PIL import Image

import ilod
from ilod import InputError
from ilod.config.loading import SHIPPED, load_config
from ilod.data.settings import caps_for, size_for
from ilod.utils.paths import portable, text_without_paths

CFG = load_config(SHIPPED / "recipes/small.yaml")


def photos(width, height, side, objects=5):
    box = {"bbox": [0, 0, side, side], "category_id": 0}
    return [{"width": width, "height": height, "annotations": [box] * objects}]


def test_caps_follow_the_fullest_image():
    assert caps_for(CFG, photos(640, 480, 20, 56)) == {}
    dense = photos(640, 480, 20, 287)
    assert caps_for(CFG, dense, ["MODEL.RPN.PRE_NMS_TOPK_TEST"], training=False) == {
        "TEST.DETECTIONS_PER_IMAGE": 450,
        "MODEL.RPN.POST_NMS_TOPK_TEST": 750,
    }


def test_raised_caps_are_saved_and_announced(ilod_command, stock_model, tmp_path):
    (data := tmp_path / "data").mkdir()
    Image.new("RGB", (96, 64)).save(data / "a.png")
    (data / "classes.txt").write_text("dot")
    lines = (f"0 {0.1 + 0.05 * (i % 12)} {0.1 + 0.05 * (i // 12)} 0.1 0.15\n" for i in range(120))
    (data / "a.txt").write_text("".join(lines))
    said = ilod_command("add", *stock_model, data, "--out", tmp_path / "out", "--iters", 1).err
    assert "TEST.DETECTIONS_PER_IMAGE from 100 to 200" in said
    saved = yaml.safe_load((tmp_path / "out/config.yaml").read_text())
    assert saved["TEST"]["DETECTIONS_PER_IMAGE"] == 200
    assert saved["MODEL"]["RPN"]["POST_NMS_TOPK_TEST"] == 300
    assert ilod.Detector.open(tmp_path / "out").cfg.TEST.DETECTIONS_PER_IMAGE == 200


def test_the_input_grows_for_small_objects():
    assert size_for(CFG, photos(640, 480, 20), ["a"], "data") == {}
    values = size_for(CFG, photos(1280, 896, 24), ["a"], "data")
    assert values["INPUT.MIN_SIZE_TEST"] == values["INPUT.MIN_SIZE_TRAIN"][-1] == 597  # 24 -> 16.


def test_objects_that_would_vanish_stop_the_training():
    with pytest.raises(InputError, match=r"data: .*'a' are 1\.3 pixels across.*tiles"):
        size_for(CFG, photos(6000, 4000, 24), ["a"], "data")
    with pytest.raises(InputError, match=r"INPUT\.MIN_SIZE_TEST 1195"):
        size_for(CFG, photos(1280, 896, 12), ["a"], "data", may_grow=False)
    assert size_for(CFG, photos(6000, 4000, 24), ["a"], "data", ["INPUT.MIN_SIZE_TEST"]) == {}


def test_paths_are_cut_to_their_last_part(tmp_path):
    tree = {"a": ("/home/me/x.pkl", "timm/resnet18"), "b": {"c": "/me/run/model_final.pth"}}
    assert portable(tree) == {"a": ("x.pkl", "timm/resnet18"), "b": {"c": "run/model_final.pth"}}
    (tmp_path / "My Models").mkdir()
    text = f"Saving to {tmp_path}/My Models/a.pth at 3 s/iter, from https://host/b/c and '/d/e'"
    assert text_without_paths(text) == "Saving to a.pth at 3 s/iter, from https://host/b/c and 'e'"


@pytest.mark.parametrize(("side", "longest"), [(60, None), (40, 640), (15, 768)])
def test_the_frozen_detectors_input_follows_its_objects(side, longest):
    cfg, records = load_config(SHIPPED / "recipes/frozen.yaml"), photos(640, 480, side)
    values = size_for(cfg, records, ["a"], "data")
    assert values.get("INPUT.MAX_SIZE_TEST") == values.get("INPUT.MAX_SIZE_TRAIN") == longest
    assert size_for(cfg, records, ["a"], "data", may_grow=False) == {}
    assert size_for(cfg, records, ["a"], "data", ["INPUT.MAX_SIZE_TEST"]) == {}
