#!/usr/bin/env python
"""Time what users run on a frozen detector: `ilod add` from ten images, `ilod predict`, and ONNX.

The commands are timed from start to finish in a process of their own, with an empty feature cache.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import ilod
from benchmarks.measure import milliseconds
from ilod.data import load_dataset, read_image


def seconds(folder: Path, *arguments: object) -> float:
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
    command, start = [sys.executable, "-m", "ilod", *map(str, arguments)], time.perf_counter()
    subprocess.run(command, check=True, env=environment, capture_output=True)
    return time.perf_counter() - start


def copy_examples(voc: Path, name: str, count: int, folder: Path) -> None:
    """Copy the first training images that show a class, with their annotation files."""
    dataset = load_dataset(voc, "trainval")
    index = list(dataset.class_names).index(name)
    own = [x for x in dataset.records if any(b["category_id"] == index for b in x["annotations"])]
    folder.mkdir()
    for image in (Path(record["file_name"]) for record in own[:count]):
        shutil.copy(image, folder)
        shutil.copy(voc / "Annotations" / f"{image.stem}.xml", folder)


def main() -> None:
    import onnxruntime  # Before PyTorch, it would load a C++ library that is too old for that.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model folder that lacks the class")
    parser.add_argument("voc", type=Path, help="the folder VOC2007")
    parser.add_argument("--add", nargs="+", default=["sheep", "train"], metavar="CLASS")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for own in args.add:
            data, model = folder / f"{own}_data", folder / own
            copy_examples(args.voc, own, 10, data)
            taken = seconds(folder, "add", args.model, data, "--classes", own, "--out", model)
            trial = ", with a trial training" if (model / "trial.json").is_file() else ""
            print(f"ilod add, 10 images of {own}{trial}: {taken:.1f} s")

        files = [x["file_name"] for x in load_dataset(args.voc, "test").records[:100]]
        for count in 1, len(files):
            taken = seconds(folder, "predict", model, *files[:count], "--out", folder / str(count))
            print(f"ilod predict, {count} images: {taken:.1f} s")

        images, detector = list(map(read_image, files[:20])), ilod.Detector.open(model)
        ilod.export_to(model, folder / "model.onnx", format="onnx")
        session = onnxruntime.InferenceSession(folder / "model.onnx")
        runs = {
            "Detector, one image at a time": lambda x: [detector([image]) for image in x],
            "Detector, all at once": detector,
            "ONNX Runtime": lambda x: [session.run(None, {"picture": image}) for image in x],
        }
        for title, run in runs.items():
            run(images[:2])
            print(f"{title}: {milliseconds(run, [images], 1) / len(images):.0f} ms an image")


if __name__ == "__main__":
    main()
