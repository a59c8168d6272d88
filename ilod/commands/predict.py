"""`ilod predict`: detections in images and videos, as JSON and drawn."""

import logging
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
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
from ..report.drawing import draw, draw_shapes
from ..utils.console import track
from ..utils.files import encode, listing
from ..utils.ownership import PREDICTIONS, OwnFiles, earlier_drawings
from .inputs import find_files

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
    """Where each drawing goes. Whatever would be lost is refused before anything is written."""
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


class _Job:
    def __init__(
        self, detector: Detector, targets: dict[Path, Path], outputs: OwnFiles, drawn_from: float
    ) -> None:
        self.detector, self.targets, self.drawn_from = detector, targets, drawn_from
        self.outputs = outputs

    def entries(self, files: dict[Path, Path]) -> Generator[Entry, None, None]:
        for is_video, group in groupby(files, _is_video):
            for file, entry in (self.videos if is_video else self.pictures)(list(group)):
                yield {"file": files[file].as_posix()} | entry

    def pictures(self, files: list[Path]) -> Iterator[tuple[Path, Entry]]:
        with ThreadPoolExecutor(4) as pool:
            for chunk in _chunks(track(files, "Images")):
                pixels, entries = {}, {}
                for file, reading in [(file, pool.submit(read_image, file)) for file in chunk]:
                    try:
                        pixels[file] = reading.result()
                    except InputError as error:
                        entries[file] = _failure(error)
                found = self.detector(list(pixels.values()))
                entries |= dict(zip(pixels, map(self._describe, found), strict=True))
                if self.targets:
                    list(pool.map(self._save, map(self._draw, pixels.values(), found), pixels))
                yield from ((file, entries[file]) for file in chunk)

    def videos(self, files: list[Path]) -> Iterator[tuple[Path, Entry]]:
        for file in files:
            try:
                video = Video(file)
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
                for frame, found in zip(frames, self.detector(frames), strict=True):
                    if self.targets:
                        write(np.asarray(self._draw(frame, found)))
                    yield self._describe(found)

    def _save(self, drawing: Image.Image, file: Path) -> None:
        with self.outputs.writing(self.targets[file]) as temporary:
            drawing.save(temporary, quality=90)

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
