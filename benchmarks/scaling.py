"""How the cost of video prediction, of reading COCO and of starting a protocol grows with the job.

    python benchmarks/scaling.py video MODEL [--frames 200 2000] [OPTIONS OF ilod predict]
    python benchmarks/scaling.py coco [--images 118000]
    python benchmarks/scaling.py protocol [--images 118000] [--data DIR] [KEY VALUE ...]

Each measurement is a process of its own. Its time, its peak resident memory and the longest time
for which it printed nothing are shown.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image

_BOXES_PER_IMAGE = 860_001 / 118_287  # As in COCO's train2017.
_READ = "from ilod.data import load_dataset as load; load({!r}, require_images=False{})"
_VAL_SHARE = 5000 / 118_000
_IMAGE_SIZE = 64, 48  # Small, so that ilod's own work is measured and not that of libjpeg.
_UNTIL_FIRST_ITERATION = """
import os, runpy
from torch.optim.optimizer import register_optimizer_step_post_hook
register_optimizer_step_post_hook(lambda *_: os._exit(0))
runpy.run_module("ilod", run_name="__main__")
"""
_PROTOCOL = """
_BASE_: ilod://recipes/small.yaml
MODEL:
  WEIGHTS: ""
ILOD:
  PROTOCOL:
    TRAIN_SPLIT: train2017
    TEST_SPLIT: val2017
    AP_RULE: coco
    INCREMENTS: [70, 10]
"""


def measure(title: str, *arguments: str | Path) -> None:
    """Run Python with some arguments, and print what that cost."""
    times, line = [time.perf_counter()], b""
    process = subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    for line in process.stderr or ():  # noqa: B007 (The last line names a failure.)
        times.append(time.perf_counter())
    _, status, usage = os.wait4(process.pid, 0)
    times.append(time.perf_counter())
    if status:
        sys.exit(f"{title}: the command failed: {line.decode()}")
    wall, cpu = times[-1] - times[0], usage.ru_utime + usage.ru_stime
    silence = max(later - earlier for earlier, later in pairwise(times))
    print(
        f"{title}: {wall:.1f} s ({cpu:.1f} s of CPU), {usage.ru_maxrss / 1024:.0f} MB, "
        f"silent for {silence:.1f} s at most"
    )


def write_video(path: Path, frames: int) -> None:
    """Write a clip of 128x96 blotches that drift sideways."""
    import cv2

    scene = cv2.resize(np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8), (128, 96))
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 25, (128, 96))
    for frame in range(frames):
        writer.write(np.roll(scene, frame, axis=1))
    writer.release()


def write_coco(path: Path, images: int, size: tuple[int, int] = (640, 480)) -> None:
    """Write annotations like COCO's: 80 classes, and polygons of 28 corners on average."""
    random = np.random.default_rng(0)
    entries = [
        {"id": i, "file_name": f"{i:012d}.jpg", "width": size[0], "height": size[1]}
        for i in range(images)
    ]
    head = {"images": entries, "categories": [{"id": i, "name": f"c{i}"} for i in range(80)]}
    with path.open("w") as file:
        file.write(json.dumps(head)[:-1] + ', "annotations": [')
        for index in range(round(images * _BOXES_PER_IMAGE)):
            box = random.uniform(4, 230, 4) * size[1] / 480
            polygon = box[:2] + box[2:] * random.random((random.integers(6, 51), 2))
            annotation = {
                "segmentation": [polygon.round(2).ravel().tolist()],
                "area": box[2] * box[3] / 2,
                "iscrowd": 0,
                "image_id": int(random.integers(images)),
                "bbox": box.round(2).tolist(),
                "category_id": index % 80,
                "id": 7 * index,
            }
            file.write("," * bool(index) + json.dumps(annotation, separators=(",", ": ")))
        file.write("]}")


def write_coco_with_images(root: Path, images: int) -> None:
    """Write train2017 and val2017, with a small JPEG file of distinct content for each image."""
    blotches = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    Image.fromarray(blotches).resize(_IMAGE_SIZE).save(
        jpeg := io.BytesIO(), "JPEG", comment="?" * 24
    )
    (root / "annotations").mkdir(parents=True)
    for split, count in ("train2017", images), ("val2017", round(images * _VAL_SHARE)):
        write_coco(root / f"annotations/instances_{split}.json", count, _IMAGE_SIZE)
        (root / split).mkdir()
        for index in range(count):
            content = jpeg.getvalue().replace(b"?" * 24, f"{split:12}{index:012d}".encode())
            (root / split / f"{index:012d}.jpg").write_bytes(content)


def measure_protocol(folder: Path, data: Path, images: int, settings: list[str]) -> None:
    """Measure a 70+10 protocol of the small detector, up to the end of its first iteration."""
    if not data.exists():
        write_coco_with_images(data, images)
    (config := folder / "70+10.yaml").write_text(_PROTOCOL)
    paths = "ILOD.PROTOCOL.DATASET", str(data), "OUTPUT_DIR", str(folder / "output")
    command = "run", "--config-file", str(config), *paths, *settings
    measure("To the first iteration", "-c", _UNTIL_FIRST_ITERATION, *command)


def main() -> None:
    """Run the benchmark that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["video", "coco", "protocol"])
    parser.add_argument("--frames", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--images", type=int, default=118_000)
    parser.add_argument("--data", type=Path, help="where the protocol's dataset is kept for reuse")
    options, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.job == "protocol":
            data = options.data or Path(folder, "coco")
            measure_protocol(Path(folder), data.absolute(), options.images, others)
            return
        if options.job == "coco":
            write_coco(file := Path(folder, "instances_train2017.json"), options.images)
            print(f"{options.images} images, {file.stat().st_size / 2**20:.0f} MB")
            measure("With masks", "-c", _READ.format(str(file), ""))
            measure("Boxes only", "-c", _READ.format(str(file), ", masks=False"))
            return
        for frames in options.frames:
            write_video(clip := Path(folder, f"{frames}.mp4"), frames)
            rest = "--threshold", "0", "--out", Path(folder, f"out{frames}")
            measure(f"{frames} frames", "-m", "ilod", "predict", *others, clip, *rest)


if __name__ == "__main__":
    main()
