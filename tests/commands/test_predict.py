import json
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from detectron2.engine import DefaultPredictor
from PIL import Image

import ilod
from ilod.checkpoint.model_folder import ModelFolder
from ilod.commands.predict import stream_predictions
from ilod.data import load_dataset, read_image
from ilod.data.video import Video


@pytest.fixture
def images(scenes, tmp_path):
    for name in "in/a/x.jpg", "in/b/x.jpg":
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copy(scenes / "JPEGImages/test_0000.jpg", tmp_path / name)
    Image.new("L", (30, 70), 90).save(tmp_path / "in/b/猫.PNG")
    return tmp_path / "in"


@pytest.mark.parametrize("order", ["RGB", "BGR"])
def test_the_detector_agrees_with_default_predictor(stock_model, images, order):
    settings = ["ILOD.PRECISION", "fp32", "INPUT.FORMAT", order, "INPUT.MIN_SIZE_TEST", 0]
    detector = ilod.Detector.open(*stock_model[::2], settings=settings)
    pixels = read_image(images / "a/x.jpg")
    expected = DefaultPredictor(detector.cfg)(pixels[..., ::-1])["instances"]
    detections = detector([pixels[:50], pixels])[1]
    torch.testing.assert_close(detections.scores, expected.scores, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        detections.pred_boxes.tensor[0], expected.pred_boxes.tensor[0], atol=0.01, rtol=0
    )


def test_outputs_mirror_the_inputs(ilod_command, stock_model, images):
    out = images / "drawn"  # Inside the input, which a second run must not read.
    for _ in range(2):
        entries = json.loads(
            ilod_command("predict", *stock_model, images, "--out", out, "--json").out
        )
        assert [entry["file"] for entry in entries] == ["a/x.jpg", "b/x.jpg", "b/猫.PNG"]
    assert json.loads((out / "predictions.json").read_text()) == entries
    assert Image.open(out / "b/猫.PNG").size == (30, 70)
    assert entries[0]["detections"] == entries[1]["detections"]
    assert {x["class"] for x in entries[0]["detections"]} <= {"Circle", "SQUARE", "moon"}
    assert all(0 <= x["box"][0] < x["box"][2] <= 30 for x in entries[2]["detections"])


@pytest.mark.parametrize(("source", "out"), [(".", "."), ("a", "b"), ("a/x.jpg", "a")])
def test_no_image_is_written_over(ilod_command, stock_model, images, source, out):
    before = {path: path.read_bytes() for path in images.rglob("*.*")}
    with pytest.raises(SystemExit, match="would be written over"):
        ilod_command("predict", *stock_model, images / source, "--out", images / out)
    assert {path: path.read_bytes() for path in images.rglob("*.*")} == before


def test_an_unreadable_file_is_named_and_the_others_are_done(
    ilod_command, stock_model, images, tmp_path
):
    (images / "broken.jpg").write_text("not an image")
    (images / "broken.mp4").write_text("not a video")
    with pytest.raises(SystemExit, match="2 of the files"):
        ilod_command("predict", *stock_model, images, "--out", tmp_path / "out")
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


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_clip(path, count=12, codec="MJPG"):
    writer = cv2.VideoWriter(os.fsencode(path), cv2.VideoWriter.fourcc(*codec), 12, (96, 64))
    for frame in np.random.default_rng(0).integers(0, 256, (count, 64, 96, 3), np.uint8):
        writer.write(frame)
    writer.release()
    return path


@pytest.mark.parametrize("own", ["b/x.jpg", "a/x.jpg", "predictions.json"])
def test_an_earlier_run_does_not_make_a_folder_ours(ilod_command, stock_model, images, own):
    out = images.parent / "album"
    ilod_command("predict", *stock_model, images / "a", images / "b/猫.PNG", "--out", out)
    (out / own).write_text('[{"file": "b/x.jpg", "image_id": 1}]')  # New, or an edited output.
    before = contents(out)
    with pytest.raises(SystemExit, match=f"{own} would be written over"):
        ilod_command("predict", *stock_model, images, "--out", out)
    assert contents(out) == before


def test_a_folder_without_a_ledger_is_only_ever_given_the_same_content(
    ilod_command, stock_model, images
):
    command = "predict", *stock_model, images / "a", "--out", (out := images / "a/drawn")
    ilod_command(*command, "--threshold", 0)
    (out / ".ilod-written").unlink()  # As version 0.1.0 left it.
    before = contents(out)
    with pytest.raises(SystemExit, match=r"x\.jpg would be written over"):
        ilod_command(*command, "--threshold", 1)
    assert contents(out) == before
    ilod_command(*command, "--threshold", 0)
    ilod_command(*command, "--threshold", 1)
    assert (out / "x.jpg").read_bytes() != before[out / "x.jpg"]


def test_sigterm_leaves_the_earlier_outputs(ilod_command, stock_model, tmp_path, monkeypatch):
    command = "predict", *stock_model, write_clip(tmp_path / "a.avi"), "--out", tmp_path / "out"
    ilod_command(*command)
    before, detect = contents(tmp_path / "out"), ilod.Detector.__call__

    def stopped(detector, frames):
        if len(frames) < 8:  # The second batch.
            signal.raise_signal(signal.SIGTERM)
        return detect(detector, frames)

    monkeypatch.setattr(ilod.Detector, "__call__", stopped)
    with pytest.raises(SystemExit) as stop:
        ilod_command(*command)
    assert (stop.value.code, contents(tmp_path / "out")) == (143, before)


@pytest.mark.parametrize("suffix", ["avi", "mkv"])
def test_a_cut_off_video_is_an_error(ilod_command, stock_model, tmp_path, suffix):
    clip = write_clip(tmp_path / f"a.{suffix}")
    video = Video.open(clip)
    assert len(list(video)) == 12
    video.require_whole()
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    with pytest.raises(SystemExit, match="1 of the files"):
        ilod_command("predict", *stock_model, clip, "--out", tmp_path / "out")
    *frames, last = json.loads((tmp_path / "out/predictions.json").read_text())
    assert f"a.{suffix}: the video is cut off or damaged. Only {len(frames)} of" in last["error"]


def test_a_full_disk_leaves_no_broken_video(ilod_command, stock_model, tmp_path):
    clip, limits = write_clip(tmp_path / "a.avi"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"^\S+a\.avi\.mp4 cannot be written: .* disk"):
            weights, config, names = stock_model[::2]
            options = {"config": config, "class_names": names, "threshold": 1}
            ilod.predict(weights, [clip], tmp_path / "out", **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path / "out") == {}


def test_entries_are_streamed_and_not_kept(stock_model, tmp_path):
    weights, config, names = stock_model[::2]
    arguments = weights, [write_clip(tmp_path / "a.avi")], tmp_path / "out"
    entries = stream_predictions(*arguments, config=config, class_names=names)
    first, second = next(entries), next(entries)
    assert (first["frame"], second["frame"]) == (0, 1)
    unshared = dict(first)
    assert sys.getrefcount(first) == sys.getrefcount(unshared)
    entries.close()
    assert contents(tmp_path / "out") == {}


def test_latin_1_names_round_trip(ilod_command, stock_model, images, tmp_path):
    names = [os.fsdecode(b"caf\xe9." + suffix) for suffix in (b"avi", b"jpg")]
    write_clip(images / "a" / names[0], 1)
    (images / "a/x.jpg").rename(images / "a" / names[1])
    for _ in range(2):
        shown = ilod_command("predict", *stock_model, images / "a", "--out", tmp_path, "--json")
    entries = json.loads((tmp_path / "predictions.json").read_bytes())
    assert [entry["file"] for entry in entries] == names
    assert json.loads(shown.out) == entries


def test_settings_and_imports_follow_the_paths(ilod_command, stock_model, images, tmp_path):
    (code := tmp_path / "mine.py").write_text(f"open(r'{tmp_path}/imported', 'w').close()")
    settings = "TEST.DETECTIONS_PER_IMAGE", 2, "--json", "ILOD.IMPORTS", code
    shown = ilod_command("predict", *stock_model, images / "a", images / "b/x.jpg", *settings)
    assert [len(entry["detections"]) for entry in json.loads(shown.out)] == [2, 2]
    assert (tmp_path / "imported").exists()
    with pytest.raises(SystemExit, match=r"no config key TEST\.DETECTIONS\."):
        ilod_command("predict", *stock_model, images, "--json", "TEST.DETECTIONS", 2)


def test_auto_keeps_each_class_from_its_own_threshold(images, tmp_path):
    stored = Path(__file__).parents[1] / "stored/version2"
    with pytest.raises(ilod.InputError, match="no stored thresholds"):
        ilod.predict(stored, [images], threshold="auto")
    [entry] = ilod.predict(stored, [images / "a"], threshold=0)
    by_class = {x["class"]: [] for x in entry["detections"]}
    for detection in entry["detections"]:
        by_class[detection["class"]].append(detection["score"])
    thresholds = {name: scores[0] - 5e-6 for name, scores in by_class.items()}  # They are rounded.
    folder = ModelFolder(shutil.copytree(stored, tmp_path / "model"))
    folder.save_thresholds(thresholds)
    expected = [x for x in entry["detections"] if x["score"] >= thresholds[x["class"]]]
    assert 1 < len(expected) < len(entry["detections"])
    above_all = ["MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.99]
    [auto] = ilod.predict(folder.path, [images / "a"], threshold="auto", settings=above_all)
    [labelled] = ilod.predict(folder.path, [images / "a"], tmp_path / "out", format="yolo")
    assert auto["detections"] == labelled["detections"] == expected


def test_a_dataset_of_images_and_frames(ilod_command, stock_model, images):
    write_clip(images / "clip.avi", 2)
    options = "--format", "coco", "--threshold", 0.2, "--json", "--out", images / "labels"
    for _ in range(2):  # The second run does not take the copies for inputs.
        entries = json.loads(ilod_command("predict", *stock_model, images, *options).out)
    records = load_dataset(images / "labels").records
    names = ["a_x.jpg", "b_x.jpg", "b_猫.PNG", "clip_000000.jpg", "clip_000001.jpg"]
    assert [Path(x["file_name"]).name for x in records] == names
    counts = [len(x["detections"]) for x in entries]
    assert [len(x["annotations"]) for x in records] == counts and any(counts)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"threshold": 50}, "from 0 to 1"),
        ({"threshold": "best"}, "or auto"),
        ({"format": "csv"}, "no format 'csv'"),
        ({"format": "voc"}, "needs a folder"),
        ({"coco_ids": "a.json"}, "for --format coco"),
    ],
)
def test_options_are_checked_first(options, cause):
    with pytest.raises(ilod.InputError, match=cause):
        ilod.predict("model", ["images"], **options)
