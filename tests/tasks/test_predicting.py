import json
import shutil

import cv2
import numpy as np
import pytest
import torch
from detectron2.engine import DefaultPredictor
from PIL import Image

import ilod
from ilod.data import read_image


@pytest.fixture
def pictures(scenes, tmp_path):
    for name in "in/a/x.jpg", "in/b/x.jpg":
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copy(scenes / "JPEGImages/test_0000.jpg", tmp_path / name)
    Image.new("L", (30, 70), 90).save(tmp_path / "in/b/猫.PNG")
    return tmp_path / "in"


@pytest.mark.parametrize("order", ["RGB", "BGR"])
def test_the_detector_agrees_with_default_predictor(stock_model, pictures, order):
    settings = ["ILOD.PRECISION", "fp32", "INPUT.FORMAT", order, "INPUT.MIN_SIZE_TEST", 0]
    detector = ilod.Detector.open(*stock_model[::2], settings=settings)
    pixels = read_image(pictures / "a/x.jpg")
    expected = DefaultPredictor(detector.cfg)(pixels[..., ::-1])["instances"]
    found = detector([pixels[:50], pixels])[1]
    torch.testing.assert_close(found.scores, expected.scores, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        found.pred_boxes.tensor[0], expected.pred_boxes.tensor[0], atol=0.01, rtol=0
    )


def test_outputs_mirror_the_inputs(ilod_command, stock_model, pictures):
    out = pictures / "drawn"  # Inside the input, which a second run must not read.
    for _ in range(2):
        entries = json.loads(
            ilod_command("predict", *stock_model, pictures, "--out", out, "--json").out
        )
        assert [entry["file"] for entry in entries] == ["a/x.jpg", "b/x.jpg", "b/猫.PNG"]
    assert json.loads((out / "predictions.json").read_text()) == entries
    assert Image.open(out / "b/猫.PNG").size == (30, 70)
    assert entries[0]["detections"] == entries[1]["detections"]
    assert {x["class"] for x in entries[0]["detections"]} <= {"Circle", "SQUARE", "moon"}
    assert all(0 <= x["box"][0] < x["box"][2] <= 30 for x in entries[2]["detections"])


@pytest.mark.parametrize(("source", "out"), [(".", "."), ("a", "b"), ("a/x.jpg", "a")])
def test_no_picture_is_written_over(ilod_command, stock_model, pictures, source, out):
    before = {path: path.read_bytes() for path in pictures.rglob("*.*")}
    with pytest.raises(SystemExit, match="would be written over"):
        ilod_command("predict", *stock_model, pictures / source, "--out", pictures / out)
    assert {path: path.read_bytes() for path in pictures.rglob("*.*")} == before


def test_an_unreadable_file_is_named_and_the_others_are_done(
    ilod_command, stock_model, pictures, tmp_path
):
    (pictures / "broken.jpg").write_text("not a picture")
    (pictures / "broken.mp4").write_text("not a video")
    with pytest.raises(SystemExit, match="2 of the files"):
        ilod_command("predict", *stock_model, pictures, "--out", tmp_path / "out")
    entries = json.loads((tmp_path / "out/predictions.json").read_text())
    assert [entry["file"] for entry in entries if "error" in entry] == ["broken.jpg", "broken.mp4"]
    assert (tmp_path / "out/a/x.jpg").is_file()


def test_video(ilod_command, stock_model, tmp_path):
    writer = cv2.VideoWriter(
        str(tmp_path / "clip.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 12, (96, 64)
    )
    for _ in range(11):
        writer.write(np.full((64, 96, 3), (200, 30, 30), np.uint8))
    writer.release()
    arguments = tmp_path / "clip.avi", "--out", tmp_path / "out", "--threshold", 1, "--json"
    entries = json.loads(ilod_command("predict", *stock_model, *arguments).out)
    assert entries == [{"file": "clip.avi", "frame": i, "detections": []} for i in range(11)]
    drawn = cv2.VideoCapture(str(tmp_path / "out/clip.avi.mp4"))
    assert (drawn.get(cv2.CAP_PROP_FRAME_COUNT), drawn.get(cv2.CAP_PROP_FPS)) == (11, 12)
    assert drawn.read()[1][30, 40] == pytest.approx([200, 30, 30], abs=10)
