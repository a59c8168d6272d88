"""`ilod predict`: detections in images and videos, as JSON and drawn, or as a dataset."""

import logging
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import batched, compress, count, groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.structures import Instances
from PIL import Image

from ..config.honoured import MEASURING_THRESHOLD
from ..config.keys import changed
from ..config.loading import import_user_code
from ..data import IMAGE_SUFFIXES, read_image
from ..data.masks import encode_mask
from ..data.video import VIDEO_SUFFIXES, Video, is_video
from ..data.writers import WRITERS, CocoWriter, DatasetWriter
from ..errors import InputError
from ..evaluation.precision_recall import threshold_array
from ..evaluation.retention import CONFIDENT
from ..predictor import Detector
from ..report.drawing import draw_instances
from ..utils.console import say, track
from ..utils.files import listing
from ..utils.ownership import PREDICTIONS, OwnFiles, earlier_drawings
from .datasets import find_files

__all__ = ["predict", "stream_predictions"]

logger = logging.getLogger(__name__)

Entry = dict[str, Any]

_CHUNK = 8
_SCORE_KEY = "MODEL.ROI_HEADS.SCORE_THRESH_TEST"


def predict(
    model: str | Path,
    paths: Sequence[str | Path],
    out: str | Path | None = None,
    *,
    config: str | Path | None = None,
    class_names: str | Path | Sequence[str] | None = None,
    format: str = "json",
    threshold: float | str | None = None,
    coco_ids: str | Path | None = None,
    settings: Sequence[Any] = (),
) -> list[Entry]:
    """Detect objects in images and videos.

    Args:
        model: a model folder, or a Detectron2 checkpoint together with `config` and `class_names`.
        paths: images, videos, or folders of them.
        out: a folder for what `format` says. Only files that ilod wrote are replaced in it.
        config: a checkpoint's config file or model-zoo name.
        class_names: a checkpoint's class names in order, as a list or a file of one a line.
        format: "json" for predictions.json and drawn images, which keep the inputs' relative
            paths. "coco", "yolo" or "voc" for a dataset of the images, labelled by the model.
        threshold: the lowest score to list, draw or label, or "auto" for each class's own stored
            threshold. By default a dataset takes those if there are any, and otherwise 0.5. With
            "json", the entries then follow the model's config, and the drawings start at 0.5.
        coco_ids: for "coco", an annotation file whose image and category ids to use.
        settings: config keys and their values in turn.

    Returns:
        An entry for each image and video frame, with its "file" and "detections". A file that
        cannot be read to its end adds an entry with an "error".
    """
    options: dict[str, Any] = {"config": config, "class_names": class_names, "settings": settings}
    options |= {"format": format, "threshold": threshold, "coco_ids": coco_ids}
    return list(stream_predictions(model, paths, out, **options))


def stream_predictions(
    model: str | Path,
    paths: Sequence[str | Path],
    out: str | Path | None = None,
    *,
    config: str | Path | None = None,
    class_names: str | Path | Sequence[str] | None = None,
    format: str = "json",
    threshold: float | str | None = None,
    coco_ids: str | Path | None = None,
    settings: Sequence[Any] = (),
) -> Generator[Entry, None, None]:
    """Do as `predict` does, in memory that does not grow with the number of frames.

    Yields:
        The entries, as they are made. A file that lists them is replaced only after the last.
    """
    _require_options(out, format, threshold, coco_ids)
    import_user_code(settings)
    files, outputs = find_files(paths, (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)), OwnFiles()
    folder = None if out is None else Path(out).expanduser()
    targets = _targets(files, folder, outputs) if folder and format == "json" else {}
    detector = Detector.open(model, config, class_names, settings)
    thresholds = _thresholds(detector, threshold, format, model)
    if thresholds is not None:  # COCO's results are for computing AP, which needs low scores too.
        lowest = min(*thresholds.tolist(), MEASURING_THRESHOLD if format == "coco" else 1.0)
        detector = Detector(changed(detector.cfg, {_SCORE_KEY: lowest}), detector.class_names)

    writer = (
        WRITERS[format](folder, files, detector.class_names) if folder and not targets else None
    )
    if coco_ids is not None and isinstance(writer, CocoWriter):
        writer.use_ids_of(Path(coco_ids).expanduser())
    with ExitStack() as stack:
        add = None
        if writer:
            stack.enter_context(writer.writing())
        elif folder:
            write = stack.enter_context(outputs.writing_text(folder / PREDICTIONS))
            add = stack.enter_context(listing(write))
        job = _Job(detector, thresholds, targets, outputs, writer)
        for entry in stack.enter_context(closing(job.entries(files))):
            if add:
                add(entry)
            yield entry


def _require_options(
    out: str | Path | None, format: str, threshold: float | str | None, coco_ids: str | Path | None
) -> None:
    if format not in ("json", *WRITERS):
        raise InputError(f"There is no format {format!r}. Use json, {', '.join(WRITERS)}.")
    if format != "json" and out is None:
        raise InputError(f"A {format} dataset needs a folder to be written to. Give --out.")
    if coco_ids is not None and format != "coco":
        raise InputError("--coco-ids is for --format coco.")
    if threshold not in (None, "auto") and (
        isinstance(threshold, str) or not 0 <= (threshold or 0) <= 1
    ):
        raise InputError(f"The threshold is {threshold!r}. Give a score from 0 to 1, or auto.")


def _thresholds(
    detector: Detector, threshold: float | str | None, format: str, model: str | Path
) -> np.ndarray | None:
    """Return the lowest score to list for each class, or None to follow the model's config."""
    names = detector.class_names
    if threshold is None and format == "json":
        return None
    if threshold not in (None, "auto"):
        return np.full(len(names), threshold, float)
    stored = detector.thresholds
    if threshold == "auto" and not stored:
        raise InputError(
            f"{model} has no stored thresholds. Give a number, or pick them on labelled images "
            "with `ilod eval MODEL DATA --save-thresholds`."
        )
    if not stored:
        say(f"Labelling the detections from score {CONFIDENT}, as the model has no thresholds.")
    elif missing := [name for name in names if name not in stored]:
        logger.warning("These have no threshold, and take %s: %s", CONFIDENT, ", ".join(missing))
    return threshold_array(stored, names)


def _targets(files: dict[Path, Path], out: Path, outputs: OwnFiles) -> dict[Path, Path]:
    """Choose a path for each drawing. Raise at once if one would replace a user's file."""
    taken, targets = {file.resolve() for file in files}, {}
    for file, name in files.items():
        needs_mp4 = is_video(file) and file.suffix.lower() != ".mp4"
        targets[file] = target = out / (f"{name}.mp4" if needs_mp4 else name)
        if target.resolve() in taken:  # By an input, or by another input's drawing.
            raise InputError(f"{target} would be written over. Choose another folder for --out.")
        taken.add(target.resolve())
    earlier = earlier_drawings(out)  # These pass if, once drawn, they turn out to be the same.
    written = [*targets.values(), out / PREDICTIONS]
    outputs.require_replaceable(path for path in written if str(path) not in earlier)
    return targets


def _failure(error: InputError) -> Entry:
    logger.warning("%s", error)
    return {"detections": [], "error": str(error)}


@dataclass
class _Job:
    """Detects in files. It draws in those that have a target, and gives all to any `writer`."""

    detector: Detector
    thresholds: np.ndarray | None  # For each class, the lowest score to list and draw.
    targets: dict[Path, Path]
    outputs: OwnFiles
    writer: DatasetWriter | None

    def entries(self, files: dict[Path, Path]) -> Generator[Entry, None, None]:
        for are_videos, group in groupby(files, is_video):
            for file, entry in (self._videos if are_videos else self._images)(list(group)):
                yield {"file": files[file].as_posix()} | entry

    def _images(self, files: list[Path]) -> Iterator[tuple[Path, Entry]]:
        with ThreadPoolExecutor(4) as pool:
            for chunk in batched(track(files, "Images"), _CHUNK):
                images, entries = {}, {}
                for file, reading in [(file, pool.submit(read_image, file)) for file in chunk]:
                    try:
                        images[file] = reading.result()
                    except InputError as error:
                        entries[file] = _failure(error)
                instances = self.detector(list(images.values()))
                for (file, pixels), own in zip(images.items(), instances, strict=True):
                    entries[file] = self._record(file, None, pixels, own)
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
            yield from ((file, entry) for entry in self._frames(video))
            try:
                video.require_whole()
            except InputError as error:
                yield file, _failure(error)

    def _frames(self, video: Video) -> Iterator[Entry]:
        with ExitStack() as stack:
            if self.targets:
                temporary = stack.enter_context(self.outputs.writing(self.targets[video.path]))
                write = stack.enter_context(video.copy_to(temporary))
            indices = count()
            for frames in batched(track(video, video.path.name), _CHUNK):
                for frame, instances in zip(frames, self.detector(frames), strict=True):
                    if self.targets:
                        write(np.asarray(self._draw(frame, instances)))
                    yield self._record(video.path, next(indices), frame, instances)

    def _save(self, drawing: Image.Image, file: Path) -> None:
        with self.outputs.writing(self.targets[file]) as temporary:
            drawing.save(temporary, quality=90)

    def _record(
        self, file: Path, frame: int | None, pixels: np.ndarray, instances: Instances
    ) -> Entry:
        """Return the entry of an image or a frame, and add it to the dataset if there is one."""
        detections = listed = self._describe(instances)
        if self.thresholds is not None:
            listed = list(compress(detections, self._is_sure(instances).tolist()))
        if self.writer:
            self.writer.add(file, frame, pixels, listed, detections)
        return ({} if frame is None else {"frame": frame}) | {"detections": listed}

    def _is_sure(self, instances: Instances) -> torch.Tensor:
        if self.thresholds is None:
            return instances.scores >= CONFIDENT
        return instances.scores >= torch.from_numpy(self.thresholds)[instances.pred_classes]

    def _describe(self, instances: Instances) -> list[dict[str, Any]]:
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
        return detections

    def _draw(self, pixels: np.ndarray, instances: Instances) -> Image.Image:
        shown = instances[self._is_sure(instances)]
        return draw_instances(pixels, shown, self.detector.class_names)
