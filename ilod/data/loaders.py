"""Loaders that yield Detectron2's usual batches, with each picture already on the device."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, build_detection_train_loader
from detectron2.data.samplers import InferenceSampler, TrainingSampler
from detectron2.structures import Boxes, BoxMode, Instances, Keypoints
from detectron2.utils import comm
from torch import Tensor

from ..errors import InputError
from ..utils.devices import require_device
from .identity import content_hash
from .images import ImageStore, resize, resized_shape
from .masks import box_mask
from .protocol import is_ordinary
from .readers.dataset import Record
from .readers.images import image_size

__all__ = [
    "DetectionLoader",
    "TrainLoader",
    "build_train_loader",
    "detection_batches",
    "image_cache_bytes",
    "registered_records",
    "xyxy",
]

_CPU_BATCH_PIXELS = 400_000  # Larger batches fall out of a CPU's caches, and gain nothing.


def registered_records(names: Sequence[str]) -> list[Record]:
    """The records of some registered data sets, once it is sure that their pictures exist."""
    if unknown := [name for name in names if name not in DatasetCatalog]:
        raise InputError(
            f"No data set {unknown[0]!r} is registered. ILOD.IMPORTS can name a file that does so."
        )
    records = [record for name in names for record in DatasetCatalog.get(name)]
    if missing := [x["file_name"] for x in records if not Path(x["file_name"]).is_file()]:
        raise InputError(f"{missing[0]}: no such picture ({len(missing)} are missing in all).")
    return [record if record.get("height") else _with_size(record) for record in records]


def _with_size(record: Record) -> Record:
    width, height = image_size(record["file_name"])
    return record | {"height": height, "width": width}


def xyxy(annotations: Sequence[dict]) -> np.ndarray:
    """The (M, 4) boxes of annotations in any of Detectron2's modes."""
    boxes = [
        BoxMode.convert(list(x["bbox"]), x["bbox_mode"], BoxMode.XYXY_ABS) for x in annotations
    ]
    return np.array(boxes, dtype=np.float64).reshape(-1, 4)


def build_train_loader(cfg: CfgNode) -> Iterable[list[dict]]:
    """Ours, or Detectron2's where the config asks for something that only that one does."""
    if cfg.DATASETS.PROPOSAL_FILES_TRAIN:
        raise InputError(
            "DATASETS.PROPOSAL_FILES_TRAIN is read only for a protocol. Otherwise, put the "
            "proposals in the data set's records."
        )
    records = registered_records(cfg.DATASETS.TRAIN)
    if cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
        records = [x for x in records if any(map(is_ordinary, x.get("annotations", ())))]
    if not records:
        raise InputError(
            f"DATASETS.TRAIN {list(cfg.DATASETS.TRAIN)} has no labelled pictures. A trainer takes "
            "one step's split, such as voc_2007_trainval_15+5_step1; train_net.py runs a protocol."
        )
    if cfg.INPUT.CROP.ENABLED or cfg.DATALOADER.SAMPLER_TRAIN != "TrainingSampler":
        return build_detection_train_loader(cfg, dataset=records)
    return TrainLoader(cfg, records)


def image_cache_bytes(cfg: CfgNode) -> float:
    """The budget for cached images: ILOD.CACHE_GB, and a quarter of a GPU's free memory at most."""
    device, budget = torch.device(require_device(cfg.MODEL.DEVICE)), cfg.ILOD.CACHE_GB * 2**30
    return min(budget, torch.cuda.mem_get_info(device)[0] / 4) if device.type == "cuda" else budget


def _store(
    cfg: CfgNode, records: Sequence[Record], largest: tuple[int, int], budget: float = 0
) -> ImageStore:
    return ImageStore(
        records,
        device=torch.device(cfg.MODEL.DEVICE),
        image_format=cfg.INPUT.FORMAT,
        largest=largest,
        threads=cfg.DATALOADER.NUM_WORKERS,
        budget=budget,
    )


class _View:
    """A record's picture at another size, and perhaps flipped along x (`axis` 0) or y (1)."""

    def __init__(self, record: Record, shape: tuple[int, int], axis: int | None = None) -> None:
        self.record, self.shape, self.axis = record, shape, axis
        self.extent = np.array(shape[::-1])
        self.scale = self.extent / (record["width"], record["height"])

    def flip(self, maps: Tensor) -> Tensor:
        return maps if self.axis is None else maps.flip(-1 - self.axis)

    def boxes(self, boxes: np.ndarray) -> Tensor:
        corners = boxes.reshape(-1, 2, 2) * self.scale
        if self.axis is not None:
            corners[..., self.axis] = self.extent[self.axis] - corners[..., self.axis]
        return torch.from_numpy(np.sort(corners, 1).clip(0, self.extent).reshape(-1, 4)).float()

    def item(self, picture: Tensor, proposals: int) -> dict:
        """The dict for a model, less the labels, with so many of any precomputed proposals."""
        record = self.record
        item = {k: v for k, v in record.items() if not k.startswith(("annotations", "proposal_"))}
        item["identity"] = content_hash(record["file_name"])
        if proposals and "proposal_boxes" in record:
            given = np.asarray(record["proposal_boxes"], dtype=np.float64).reshape(-1, 4)
            boxes = Boxes(
                self.boxes(BoxMode.convert(given, record["proposal_bbox_mode"], BoxMode.XYXY_ABS))
            )
            item["proposals"] = Instances(
                self.shape, proposal_boxes=boxes[boxes.nonempty()][:proposals]
            )
        return item | {"image": self.flip(resize(picture, self.shape))}


class TrainLoader:
    """Endless batches, resized and flipped by the INPUT keys.

    Batch number i depends on the seed and on i alone, so setting `start` resumes the stream.
    """

    def __init__(self, cfg: CfgNode, records: Sequence[Record]) -> None:
        self.input, self.start = cfg.INPUT, 0
        self.proposals = cfg.MODEL.LOAD_PROPOSALS * cfg.DATASETS.PRECOMPUTED_PROPOSAL_TOPK_TRAIN
        self.masks = cfg.MODEL.MASK_ON
        self.keypoints = cfg.MODEL.KEYPOINT_ON * cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS
        for record in records if self.keypoints else ():
            counts = {len(box.get("keypoints") or ()) / 3 for box in record.get("annotations", ())}
            if other := counts - {0, self.keypoints}:
                raise InputError(
                    f"{record['file_name']} has an object with {other.pop():g} keypoints, "
                    f"but the model has {self.keypoints}."
                )
        self.size, rest = divmod(cfg.SOLVER.IMS_PER_BATCH, comm.get_world_size())
        if rest or self.size < 1:
            raise InputError("SOLVER.IMS_PER_BATCH must be a multiple of the number of processes.")
        self.seed = cfg.SEED if cfg.SEED >= 0 else comm.shared_random_seed()
        grouped = cfg.DATALOADER.ASPECT_RATIO_GROUPING
        self.groups = [grouped and record["width"] > record["height"] for record in records]
        self.sides = np.atleast_1d(cfg.INPUT.MIN_SIZE_TRAIN).tolist()
        largest = max(self.sides), cfg.INPUT.MAX_SIZE_TRAIN
        self.store = _store(cfg, records, largest, image_cache_bytes(cfg))

    def __iter__(self) -> Iterator[list[dict]]:
        stream = self.store.stream(islice(self._batches(), self.start, None))
        for number, batch in enumerate(stream, self.start):
            random = np.random.default_rng([self.seed, comm.get_rank(), number])
            yield [self._augment(record, picture, random) for record, picture in batch]

    def _batches(self) -> Iterator[list[int]]:
        waiting: dict[bool, list[int]] = {}
        for index in TrainingSampler(len(self.groups), seed=self.seed):
            group = self.groups[index]
            waiting.setdefault(group, []).append(index)
            if len(waiting[group]) == self.size:
                yield waiting.pop(group)

    def _augment(self, record: Record, picture: Tensor, random: np.random.Generator) -> dict:
        if self.input.MIN_SIZE_TRAIN_SAMPLING == "range":
            short = random.integers(self.sides[0], self.sides[-1] + 1)
        else:
            short = random.choice(self.sides)
        shape = resized_shape(
            record["height"], record["width"], int(short), self.input.MAX_SIZE_TRAIN
        )
        annotations = record.get("annotations", ())
        # A mirrored left hand is a right hand, and a data set need not say which points pair up.
        posed = self.keypoints and any(box.get("keypoints") for box in annotations)
        flips = self.input.RANDOM_FLIP != "none" and random.random() < 0.5 and not posed
        view = _View(record, shape, int(self.input.RANDOM_FLIP == "vertical") if flips else None)

        original = xyxy(annotations)
        boxes = view.boxes(original)
        visible = (boxes[:, 2:] - boxes[:, :2] > 1e-5).all(1).tolist()
        rows = [i for i, box in enumerate(annotations) if visible[i] and is_ordinary(box)]
        crowds = [i for i, box in enumerate(annotations) if visible[i] and not is_ordinary(box)]
        classes = torch.tensor([annotations[i]["category_id"] for i in rows], dtype=torch.int64)
        item = view.item(picture, self.proposals)
        item["crowd_boxes"] = boxes[crowds]
        item["instances"] = Instances(shape, gt_boxes=Boxes(boxes[rows]), gt_classes=classes)
        if self.masks and rows:
            masks = [box_mask(annotations[i], original[i]) for i in rows]
            item["box_masks"] = view.flip(torch.stack(masks))
        if posed:
            absent = [0] * 3 * self.keypoints
            points = torch.tensor([annotations[i].get("keypoints") or absent for i in rows]).float()
            scale = torch.tensor([*view.scale, 1], dtype=torch.float32)
            item["instances"].gt_keypoints = Keypoints(points.view(-1, self.keypoints, 3) * scale)
        return item


def detection_batches(cfg: CfgNode, shapes: Mapping[int, tuple[int, int]]) -> list[list[int]]:
    """Group the keys of some resized pictures' shapes.

    On a CPU a batch has pictures of one size, so that none is padded. On a GPU it has wide or tall
    ones, which share a canvas.
    """
    on_cpu, batches = cfg.MODEL.DEVICE == "cpu", []
    kind = {i: (w > h, (h, w) if on_cpu else ()) for i, (h, w) in shapes.items()}
    for _, alike in groupby(sorted(shapes, key=lambda i: (kind[i], shapes[i])), kind.get):
        indices, size = list(alike), cfg.ILOD.TEST_BATCH
        if on_cpu:
            size = min(size, _CPU_BATCH_PIXELS // math.prod(shapes[indices[0]]))
        size = max(size, 1)
        batches += [indices[i : i + size] for i in range(0, len(indices), size)]
    return batches


class DetectionLoader:
    """One pass over this process's share of some records, resized by the INPUT keys for testing."""

    def __init__(self, cfg: CfgNode, records: Sequence[Record]) -> None:
        self.sizes = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
        self.store = _store(cfg, records, self.sizes)
        self.proposals = cfg.MODEL.LOAD_PROPOSALS * cfg.DATASETS.PRECOMPUTED_PROPOSAL_TOPK_TEST
        own = InferenceSampler(len(records))
        self.batches = detection_batches(cfg, {i: self._shape(records[i]) for i in own})

    def _shape(self, record: Record) -> tuple[int, int]:
        return resized_shape(record["height"], record["width"], *self.sizes)

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[list[dict]]:
        for batch in self.store.stream(self.batches):
            yield [_View(x, self._shape(x)).item(picture, self.proposals) for x, picture in batch]
