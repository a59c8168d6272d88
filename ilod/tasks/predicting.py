"""`ilod predict`: detections in pictures and videos, as JSON and drawn."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.structures import Instances
from PIL import Image

from ..console import track
from ..data import IMAGE_SUFFIXES, read_image
from ..data.masks import encode_mask
from ..detector import Detector
from ..errors import InputError
from ..evaluation.retention import CONFIDENT
from ..files import write_json
from ..report.drawing import draw, draw_shapes
from ..report.pictures import save_picture
from .inputs import find_files
from .video import VIDEO_SUFFIXES, Video

__all__ = ["predict"]

logger = logging.getLogger(__name__)

_LISTING = "predictions.json"
_CHUNK = 8


def predict(
    model: str | Path,
    paths: Sequence[str | Path],
    out: str | Path | None = None,
    *,
    config: str | Path | None = None,
    class_names: str | Path | Sequence[str] | None = None,
    threshold: float | None = None,
    settings: Sequence[Any] = (),
) -> list[dict[str, Any]]:
    """An entry for each picture and video frame; that of an unreadable file has an "error".

    With `out`, the entries and the drawn pictures are saved there, under the inputs' relative
    paths. Without a `threshold`, entries follow the model's own and pictures show scores from 0.5.
    """
    files = find_files(paths, (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES))
    folder = None if out is None else Path(out).expanduser()
    targets = {} if folder is None else _targets(files, folder, paths)
    files = {file: files[file] for file in targets} or files
    if threshold is not None:
        settings = [*settings, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", threshold]
    detector = Detector.open(model, config, class_names, settings)
    if folder is not None:
        write_json(folder / _LISTING, [])  # Marks the folder as ours, should this be interrupted.
    job = _Job(detector, targets, CONFIDENT if threshold is None else threshold)

    videos = [file for file in files if file.suffix.lower() in VIDEO_SUFFIXES]
    by_file = job.pictures([file for file in files if file.suffix.lower() not in VIDEO_SUFFIXES])
    by_file |= {file: job.video(file) for file in videos}
    entries = [{"file": name.as_posix()} | x for file, name in files.items() for x in by_file[file]]
    if folder is not None:
        write_json(folder / _LISTING, entries)
    return entries


def _targets(files: dict[Path, Path], out: Path, paths: Sequence[str | Path]) -> dict[Path, Path]:
    """Where each drawing goes. Only the drawings of an earlier run are ever replaced."""
    is_ours, home = (out / _LISTING).is_file(), out.resolve()
    if is_ours and not any(Path(path).resolve().is_relative_to(home) for path in paths):
        files = {
            file: name for file, name in files.items() if not file.resolve().is_relative_to(home)
        }
    inputs, targets = {file.resolve() for file in files}, {}
    for file, name in files.items():
        needs_mp4 = file.suffix.lower() in VIDEO_SUFFIXES and file.suffix.lower() != ".mp4"
        targets[file] = target = out / (f"{name}.mp4" if needs_mp4 else name)
        if target.resolve() in inputs or (target.exists() and not is_ours):
            raise InputError(f"{target} would be written over. Choose another folder for --out.")
    return targets


def _chunks(items: Iterable) -> Iterator[list]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, _CHUNK)), [])


def _failure(error: InputError) -> list[dict[str, Any]]:
    logger.warning("%s", error)
    return [{"detections": [], "error": str(error)}]


class _Job:
    def __init__(self, detector: Detector, targets: dict[Path, Path], drawn_from: float) -> None:
        self.detector, self.targets, self.drawn_from = detector, targets, drawn_from

    def pictures(self, files: list[Path]) -> dict[Path, list[dict[str, Any]]]:
        entries = {}
        with ThreadPoolExecutor(4) as pool:
            for chunk in _chunks(track(files, "Pictures") if files else ()):
                pixels = {}
                for file, reading in [(file, pool.submit(read_image, file)) for file in chunk]:
                    try:
                        pixels[file] = reading.result()
                    except InputError as error:
                        entries[file] = _failure(error)
                found = self.detector(list(pixels.values()))
                entries |= {
                    file: [self._describe(x)] for file, x in zip(pixels, found, strict=True)
                }
                if self.targets:
                    drawn = map(self._draw, pixels.values(), found)
                    list(pool.map(save_picture, drawn, map(self.targets.__getitem__, pixels)))
        return entries

    def video(self, file: Path) -> list[dict[str, Any]]:
        try:
            video = Video(file)
        except InputError as error:
            return _failure(error)
        entries: list[dict[str, Any]] = []
        with video.copy_to(self.targets.get(file)) as write:
            for frames in _chunks(track(video, file.name)):
                for frame, found in zip(frames, self.detector(frames), strict=True):
                    entries.append({"frame": len(entries)} | self._describe(found))
                    if write is not None:
                        write(np.asarray(self._draw(frame, found)))
        return entries

    def _describe(self, found: Instances) -> dict[str, Any]:
        columns = (
            found.pred_classes.tolist(),
            found.scores.tolist(),
            found.pred_boxes.tensor.tolist(),
        )
        detections = [
            {
                "class": self.detector.class_names[index],
                "score": round(score, 5),
                "box": [round(x, 2) for x in box],
            }
            for index, score, box in zip(*columns, strict=True)
        ]
        for row, detection in enumerate(detections):
            if found.has("pred_masks"):
                detection["mask"] = encode_mask(found.pred_masks[row].numpy())
            if found.has("pred_keypoints"):
                detection["keypoints"] = (
                    found.pred_keypoints[row].double().round(decimals=3).tolist()
                )
        return {"detections": detections}

    def _draw(self, pixels: np.ndarray, found: Instances) -> Image.Image:
        found = found[found.scores >= self.drawn_from]
        columns = (x.numpy() for x in (found.pred_boxes.tensor, found.pred_classes, found.scores))
        shapes = {
            x: found.get(f"pred_{x}").numpy()
            for x in ("masks", "keypoints")
            if found.has(f"pred_{x}")
        }
        pixels = draw_shapes(pixels, found.pred_classes.numpy(), **shapes) if shapes else pixels
        return draw(pixels, *columns, class_names=self.detector.class_names)
