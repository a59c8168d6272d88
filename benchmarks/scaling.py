"""How the cost of video prediction and of reading a COCO file grows with the job.

    python benchmarks/scaling.py video MODEL [--frames 200 2000] [OPTIONS OF ilod predict]
    python benchmarks/scaling.py coco [--images 118000]

Each measurement is a process of its own, whose time and peak resident memory are printed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

_BOXES_PER_IMAGE = 860_001 / 118_287  # As in COCO's train2017.
_READ = "from ilod.data import load_dataset as load; load({!r}, require_images=False{})"


def measure(title: str, *arguments: str | Path) -> None:
    """Run Python with some arguments, and print what that cost."""
    start = time.perf_counter()
    quiet = subprocess.DEVNULL
    process = subprocess.Popen([sys.executable, *arguments], stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{title}: the command failed: {arguments}")
    wall, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    print(f"{title}: {wall:.1f} s ({cpu:.1f} s of CPU), {usage.ru_maxrss / 1024:.0f} MB")


def write_video(path: Path, frames: int) -> None:
    """Write a clip of 128x96 blotches that drift sideways."""
    import cv2

    scene = cv2.resize(np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8), (128, 96))
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 25, (128, 96))
    for frame in range(frames):
        writer.write(np.roll(scene, frame, axis=1))
    writer.release()


def write_coco(path: Path, images: int) -> None:
    """Write annotations like COCO's: 80 classes, and polygons of 28 corners on average."""
    random = np.random.default_rng(0)
    entries = [
        {"id": i, "file_name": f"{i:012d}.jpg", "width": 640, "height": 480} for i in range(images)
    ]
    head = {"images": entries, "categories": [{"id": i, "name": f"c{i}"} for i in range(80)]}
    with path.open("w") as file:
        file.write(json.dumps(head)[:-1] + ', "annotations": [')
        for index in range(round(images * _BOXES_PER_IMAGE)):
            box = random.uniform(4, 230, 4)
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


def main() -> None:
    """Run the benchmark that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["video", "coco"])
    parser.add_argument("--frames", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--images", type=int, default=118_000)
    options, model = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        if options.job == "coco":
            write_coco(file := Path(folder, "instances_train2017.json"), options.images)
            print(f"{options.images} images, {file.stat().st_size / 2**20:.0f} MB")
            measure("With masks", "-c", _READ.format(str(file), ""))
            measure("Boxes only", "-c", _READ.format(str(file), ", masks=False"))
            return
        for frames in options.frames:
            write_video(clip := Path(folder, f"{frames}.mp4"), frames)
            rest = "--threshold", "0", "--out", Path(folder, f"out{frames}")
            measure(f"{frames} frames", "-m", "ilod", "predict", *model, clip, *rest)


if __name__ == "__main__":
    main()
