"""Loaders that yield Detectron2's usual batches, with each image already on the device."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, build_detection_train_loader
from detectron2.data.samplers import InferenceSampler, RepeatFactorTrainingSampler, TrainingSampler
from detectron2.structures import Boxes, BoxMode, Instances, Keypoints
from detectron2.utils import comm
from torch import Tensor

from ..errors import InputError
from ..utils.bulk import gc_paused
from ..utils.devices import require_device
from .catalog import get_records
from .identity import content_hash
from .images import ImageStore, resize, resized_shape
from .masks import box_mask
from .protocol import is_ordinary
from .readers.dataset import Record
from .readers.images import image_size
from .repeats import repeats

__all__ = [
    "DetectionLoader",
    "TrainLoader",
    "build_train_loader",
    "detection_batches",
    "image_cache_bytes",
    "registered_records",
    "xyxy",
]

_XYXY = BoxMode.XYXY_ABS
_CPU_BATCH_PIXELS = 400_000  # For each thread. Larger batches fall out of a CPU's caches.


@gc_paused()
def registered_records(names: Sequence[str], masks: bool = True) -> list[Record]:
    """Return the records of some registered datasets, each with its height and width.

    Args:
        names: in DatasetCatalog.
        masks: if False, segmentations may be left out, which is faster.

    Raises:
        InputError: if a name is not registered, or an image does not exist.
    """
    if unknown := [name for name in names if name not in DatasetCatalog]:
        raise InputError(
            f"No dataset {unknown[0]!r} is registered. ILOD.IMPORTS can name a file that does so."
        )
    records = [record for name in names for record in get_records(name, masks)]
    if missing := [x["file_name"] for x in records if not os.path.isfile(x["file_name"])]:
        raise InputError(f"{missing[0]}: no such image ({len(missing)} are missing in all).")
    for index, record in enumerate(records):
        if not record.get("height"):
            width, height = image_size(record["file_name"])
            records[index] = record | {"height": height, "width": width}
    return records


def xyxy(annotations: Sequence[dict]) -> np.ndarray:
    """Return the (M, 4) float64 XYXY boxes of M annotations in any of Detectron2's box modes."""
    boxes = [BoxMode.convert(list(x["bbox"]), x["bbox_mode"], _XYXY) for x in annotations]
    return np.array(boxes, dtype=np.float64).reshape(-1, 4)


def build_train_loader(cfg: CfgNode) -> Iterable[list[dict]]:
    """Build an endless loader of DATASETS.TRAIN.

    Returns:
        A `TrainLoader`, or Detectron2's loader if the config asks for crops or another sampler.
    """
    if cfg.DATASETS.PROPOSAL_FILES_TRAIN:
        raise InputError(
            "DATASETS.PROPOSAL_FILES_TRAIN is read only for a protocol. Otherwise, put the "
            "proposals in the dataset's records."
        )
    records = registered_records(cfg.DATASETS.TRAIN, cfg.MODEL.MASK_ON)
    if cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS:
        records = [x for x in records if any(map(is_ordinary, x.get("annotations", ())))]
    if not records:
        raise InputError(
            f"DATASETS.TRAIN {list(cfg.DATASETS.TRAIN)} has no labelled images. A trainer takes "
            "one step's split, such as voc_2007_trainval_15+5_step1; train_net.py runs a protocol."
        )
    if cfg.INPUT.CROP.ENABLED or cfg.DATALOADER.SAMPLER_TRAIN != "TrainingSampler":
        return build_detection_train_loader(cfg, dataset=records)
    return TrainLoader(cfg, records)


def image_cache_bytes(cfg: CfgNode) -> float:
    """Return the cache's budget: ILOD.CACHE_GB, but at most a quarter of a GPU's free memory."""
    device, budget = torch.device(require_device(cfg.MODEL.DEVICE)), cfg.ILOD.CACHE_GB * 2**30
    return min(budget, torch.cuda.mem_get_info(device)[0] / 4) if device.type == "cuda" else budget


class _Transform:
    """Resizes a record's image to `shape`, and perhaps flips it along x (`axis` 0) or y (1)."""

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

    def item(self, image: Tensor, topk: int) -> dict:
        """Return the model's input without ground truth, with `topk` of any fixed proposals."""
        record = self.record
        item = {k: v for k, v in record.items() if not k.startswith(("annotations", "proposal_"))}
        item["identity"] = content_hash(record["file_name"])
        if topk and "proposal_boxes" in record:
            given = np.asarray(record["proposal_boxes"], dtype=np.float64).reshape(-1, 4)
            boxes = Boxes(self.boxes(BoxMode.convert(given, record["proposal_bbox_mode"], _XYXY)))
            best = boxes[boxes.nonempty()][:topk]
            item["proposals"] = Instances(self.shape, proposal_boxes=best)
        item["mirrored"] = self.axis == 0
        return item | {"image": self.flip(resize(image, self.shape))}


class TrainLoader:
    """Yields endless batches of dicts for a model, resized and flipped as the INPUT keys say.

    Beside Detectron2's usual fields, a dict has the image's "identity", its "crowd_boxes" and, for
    a mask model, the "box_masks" of its objects.

    Args:
        cfg: the training's config.
        records: dataset dicts.

    Attributes:
        start: the index of the first batch. A batch depends only on the seed and on its index, so
            setting this resumes a training.
    """

    def __init__(self, cfg: CfgNode, records: Sequence[Record]) -> None:
        self.input, self.start = cfg.INPUT, 0
        self.topk = cfg.MODEL.LOAD_PROPOSALS * cfg.DATASETS.PRECOMPUTED_PROPOSAL_TOPK_TRAIN
        self.mask_on = cfg.MODEL.MASK_ON
        self.num_keypoints = cfg.MODEL.KEYPOINT_ON * cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS
        for record in records if self.num_keypoints else ():
            counts = {len(box.get("keypoints") or ()) / 3 for box in record.get("annotations", ())}
            if other := counts - {0, self.num_keypoints}:
                raise InputError(
                    f"{record['file_name']} has an object with {other.pop():g} keypoints, "
                    f"but the model has {self.num_keypoints}."
                )
        self.batch_size, rest = divmod(cfg.SOLVER.IMS_PER_BATCH, comm.get_world_size())
        if rest or self.batch_size < 1:
            raise InputError("SOLVER.IMS_PER_BATCH must be a multiple of the number of processes.")
        self.seed = cfg.SEED if cfg.SEED >= 0 else comm.shared_random_seed()
        grouped = cfg.DATALOADER.ASPECT_RATIO_GROUPING
        self.groups = [grouped and record["width"] > record["height"] for record in records]
        self.short_sides = np.atleast_1d(cfg.INPUT.MIN_SIZE_TRAIN).tolist()
        few, self.repeats = cfg.ILOD.FEW_IMAGES, repeats(records)
        self.scales = list(few.SCALES) if sum(self.repeats) <= few.COUNT else []
        if not all(0 < scale <= 1 for scale in few.SCALES):
            raise InputError("ILOD.FEW_IMAGES.SCALES must be above 0, and 1 at most.")
        largest = max(self.short_sides), cfg.INPUT.MAX_SIZE_TRAIN
        self.store = ImageStore(cfg, records, largest, image_cache_bytes(cfg))

    def __iter__(self) -> Iterator[list[dict]]:
        stream = self.store.stream(islice(self._batches(), self.start, None))
        for number, batch in enumerate(stream, self.start):
            random = np.random.default_rng([self.seed, comm.get_rank(), number])
            yield [self._augment(record, image, random) for record, image in batch]

    def _batches(self) -> Iterator[list[int]]:
        waiting: dict[bool, list[int]] = {}
        sampler = TrainingSampler(len(self.groups), seed=self.seed)
        if set(self.repeats) != {1}:
            sampler = RepeatFactorTrainingSampler(torch.tensor(self.repeats), seed=self.seed)
        for index in sampler:
            group = self.groups[index]
            waiting.setdefault(group, []).append(index)
            if len(waiting[group]) == self.batch_size:
                yield waiting.pop(group)

    def _augment(self, record: Record, image: Tensor, random: np.random.Generator) -> dict:
        if self.input.MIN_SIZE_TRAIN_SAMPLING == "range":
            short = random.integers(self.short_sides[0], self.short_sides[-1] + 1)
        else:
            short = random.choice(self.short_sides)
        scale = random.choice([1, *self.scales]) if self.scales else 1
        sizes = round(scale * short), round(scale * self.input.MAX_SIZE_TRAIN)
        shape = resized_shape(record["height"], record["width"], *sizes)
        annotations = record.get("annotations", ())
        # Images with keypoints are not flipped: a dataset need not say which points swap sides.
        has_points = self.num_keypoints and any(box.get("keypoints") for box in annotations)
        flips = self.input.RANDOM_FLIP != "none" and random.random() < 0.5 and not has_points
        axis = int(self.input.RANDOM_FLIP == "vertical") if flips else None
        transform = _Transform(record, shape, axis)

        original = xyxy(annotations)
        boxes = transform.boxes(original)
        visible = (boxes[:, 2:] - boxes[:, :2] > 1e-5).all(1).tolist()
        rows = [i for i, box in enumerate(annotations) if visible[i] and is_ordinary(box)]
        crowds = [i for i, box in enumerate(annotations) if visible[i] and not is_ordinary(box)]
        classes = torch.tensor([annotations[i]["category_id"] for i in rows], dtype=torch.int64)
        item = transform.item(image, self.topk)
        item["crowd_boxes"] = boxes[crowds]
        item["instances"] = Instances(shape, gt_boxes=Boxes(boxes[rows]), gt_classes=classes)
        if self.mask_on and rows:
            masks = [box_mask(annotations[i], original[i]) for i in rows]
            item["box_masks"] = transform.flip(torch.stack(masks))
        if has_points:
            absent = [0] * 3 * self.num_keypoints
            points = torch.tensor([annotations[i].get("keypoints") or absent for i in rows]).float()
            factors = torch.tensor([*transform.scale, 1], dtype=torch.float32)
            item["instances"].gt_keypoints = Keypoints(
                points.view(-1, self.num_keypoints, 3) * factors
            )
        return item


def detection_batches(cfg: CfgNode, shapes: Mapping[int, tuple[int, int]]) -> list[list[int]]:
    """Group images into batches for inference.

    On a CPU a batch has images of one size, so that none is padded. On a GPU it has either wide or
    tall images, which are padded to one size.

    Args:
        cfg: gives the device and ILOD.TEST_BATCH.
        shapes: each image's height and width after resizing, by its index.

    Returns:
        The indices in each batch.
    """
    on_cpu, batches = cfg.MODEL.DEVICE == "cpu", []
    kind = {i: (w > h, (h, w) if on_cpu else ()) for i, (h, w) in shapes.items()}
    for _, alike in groupby(sorted(shapes, key=lambda i: (kind[i], shapes[i])), kind.get):
        indices, size = list(alike), cfg.ILOD.TEST_BATCH
        if on_cpu:
            pixels = _CPU_BATCH_PIXELS * torch.get_num_threads()
            size = min(size, pixels // math.prod(shapes[indices[0]]))
        size = max(size, 1)
        batches += [indices[i : i + size] for i in range(0, len(indices), size)]
    return batches


class DetectionLoader:
    """Passes once over this process's share of some records, resized for testing.

    Args:
        cfg: the model's config.
        records: dataset dicts. The batches do not keep their order.
    """

    def __init__(self, cfg: CfgNode, records: Sequence[Record]) -> None:
        self.sizes = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
        self.store = ImageStore(cfg, records, self.sizes)
        self.topk = cfg.MODEL.LOAD_PROPOSALS * cfg.DATASETS.PRECOMPUTED_PROPOSAL_TOPK_TEST
        indices = InferenceSampler(len(records))
        self.batches = detection_batches(cfg, {i: self._shape(records[i]) for i in indices})

    def _shape(self, record: Record) -> tuple[int, int]:
        return resized_shape(record["height"], record["width"], *self.sizes)

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[list[dict]]:
        for batch in self.store.stream(self.batches):
            yield [_Transform(x, self._shape(x)).item(image, self.topk) for x, image in batch]
