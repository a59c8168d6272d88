"""`ilod predict`: detections in images and videos, as JSON and drawn."""

import logging
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.structures import Instances
from PIL import Image

from ..config.loading import import_user_code
from ..data import IMAGE_SUFFIXES, read_image
from ..data.masks import encode_mask
from ..data.video import VIDEO_SUFFIXES, Video
from ..errors import InputError
from ..evaluation.retention import CONFIDENT
from ..predictor import Detector
from ..report.drawing import draw_instances
from ..utils.console import track
from ..utils.files import encode, listing
from ..utils.ownership import PREDICTIONS, OwnFiles, earlier_drawings
from .datasets import find_files

__all__ = ["predict", "stream_predictions"]

logger = logging.getLogger(__name__)

Entry = dict[str, Any]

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
) -> list[Entry]:
    """Detect objects in images and videos.

    Args:
        model: a model folder, or a Detectron2 checkpoint together with `config` and `class_names`.
        paths: images, videos, or folders of them.
        out: a folder for predictions.json and the drawn images, which keep the inputs' relative
            paths. Only files that ilod wrote are replaced in it.
        config: a checkpoint's config file or model-zoo name.
        class_names: a checkpoint's class names in order, as a list or a file of one a line.
        threshold: the lowest score to list and draw. By default the entries follow the model's
            own, and the drawings show scores from 0.5.
        settings: config keys and their values in turn.

    Returns:
        An entry for each image and video frame, with its "file" and "detections". A file that
        cannot be read to its end adds an entry with an "error".
    """
    options: dict[str, Any] = {"config": config, "class_names": class_names, "settings": settings}
    return list(stream_predictions(model, paths, out, threshold=threshold, **options))


def stream_predictions(
    model: str | Path,
    paths: Sequence[str | Path],
    out: str | Path | None = None,
    *,
    config: str | Path | None = None,
    class_names: str | Path | Sequence[str] | None = None,
    threshold: float | None = None,
    settings: Sequence[Any] = (),
) -> Generator[Entry, None, None]:
    """Do as `predict` does, in memory that does not grow with the number of frames.

    Yields:
        The entries, as they are made. predictions.json is replaced only after the last of them.
    """
    import_user_code(settings)
    files, outputs = find_files(paths, (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)), OwnFiles()
    folder = None if out is None else Path(out).expanduser()
    targets = {} if folder is None else _targets(files, folder, outputs)
    if threshold is not None:
        settings = [*settings, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", threshold]
    detector = Detector.open(model, config, class_names, settings)
    job = _Job(detector, targets, outputs, CONFIDENT if threshold is None else threshold)
    with closing(job.entries(files)) as entries:
        if folder is None:
            yield from entries
            return
        with (
            outputs.writing(folder / PREDICTIONS) as temporary,
            temporary.open("wb") as file,
            listing(lambda text: file.write(encode(text))) as add,
        ):
            for entry in entries:
                add(entry)
                yield entry


def _is_video(file: Path) -> bool:
    return file.suffix.lower() in VIDEO_SUFFIXES


def _targets(files: dict[Path, Path], out: Path, outputs: OwnFiles) -> dict[Path, Path]:
    """Choose a path for each drawing. Raise at once if one would replace a user's file."""
    taken, targets = {file.resolve() for file in files}, {}
    for file, name in files.items():
        needs_mp4 = _is_video(file) and file.suffix.lower() != ".mp4"
        targets[file] = target = out / (f"{name}.mp4" if needs_mp4 else name)
        if target.resolve() in taken:  # By an input, or by another input's drawing.
            raise InputError(f"{target} would be written over. Choose another folder for --out.")
        taken.add(target.resolve())
    earlier = earlier_drawings(out)  # These pass if, once drawn, they turn out to be the same.
    written = [*targets.values(), out / PREDICTIONS]
    outputs.require_replaceable(path for path in written if str(path) not in earlier)
    return targets


def _chunks(items: Iterable) -> Iterator[list]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, _CHUNK)), [])


def _failure(error: InputError) -> Entry:
    logger.warning("%s", error)
    return {"detections": [], "error": str(error)}


@dataclass
class _Job:
    """Detects in files, and draws the detections in those that have a target."""

    detector: Detector
    targets: dict[Path, Path]
    outputs: OwnFiles
    min_drawn_score: float

    def entries(self, files: dict[Path, Path]) -> Generator[Entry, None, None]:
        for is_video, group in groupby(files, _is_video):
            for file, entry in (self._videos if is_video else self._images)(list(group)):
                yield {"file": files[file].as_posix()} | entry

    def _images(self, files: list[Path]) -> Iterator[tuple[Path, Entry]]:
        with ThreadPoolExecutor(4) as pool:
            for chunk in _chunks(track(files, "Images")):
                images, entries = {}, {}
                for file, reading in [(file, pool.submit(read_image, file)) for file in chunk]:
                    try:
                        images[file] = reading.result()
                    except InputError as error:
                        entries[file] = _failure(error)
                instances = self.detector(list(images.values()))
                entries |= dict(zip(images, map(self._describe, instances), strict=True))
                if self.targets:
                    list(pool.map(self._save, map(self._draw, images.values(), instances), images))
                yield from ((file, entries[file]) for file in chunk)

    def _videos(self, files: list[Path]) -> Iterator[tuple[Path, Entry]]:
        for file in files:
            try:
                video = Video.open(file)
            except InputError as error:
                yield file, _failure(error)
                continue
            for index, entry in enumerate(self._frames(video)):
                yield file, {"frame": index} | entry
            try:
                video.require_whole()
            except InputError as error:
                yield file, _failure(error)

    def _frames(self, video: Video) -> Iterator[Entry]:
        with ExitStack() as stack:
            if self.targets:
                temporary = stack.enter_context(self.outputs.writing(self.targets[video.path]))
                write = stack.enter_context(video.copy_to(temporary))
            for frames in _chunks(track(video, video.path.name)):
                for frame, instances in zip(frames, self.detector(frames), strict=True):
                    if self.targets:
                        write(np.asarray(self._draw(frame, instances)))
                    yield self._describe(instances)

    def _save(self, drawing: Image.Image, file: Path) -> None:
        with self.outputs.writing(self.targets[file]) as temporary:
            drawing.save(temporary, quality=90)

    def _describe(self, instances: Instances) -> Entry:
        detections = []
        for row, box in enumerate(instances.pred_boxes.tensor.tolist()):
            detection = {
                "class": self.detector.class_names[instances.pred_classes[row]],
                "score": round(instances.scores[row].item(), 5),
                "box": [round(x, 2) for x in box],
            }
            if instances.has("pred_masks"):
                detection["mask"] = encode_mask(instances.pred_masks[row].numpy())
            if instances.has("pred_keypoints"):
                keypoints = instances.pred_keypoints[row].double()
                detection["keypoints"] = keypoints.round(decimals=3).tolist()
            detections.append(detection)
        return {"detections": detections}

    def _draw(self, pixels: np.ndarray, instances: Instances) -> Image.Image:
        shown = instances[instances.scores >= self.min_drawn_score]
        return draw_instances(pixels, shown, self.detector.class_names)
