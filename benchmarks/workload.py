"""The detectors, weights and images that the benchmarks run on."""

import argparse
import lzma
import sys
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN, build_model
from detectron2.structures import Boxes, Instances

from ilod.checkpoint.weights import count_classes, load_strictly, read_checkpoint
from ilod.commands.demo.scenes import draw_scenes
from ilod.config.keys import changed
from ilod.config.loading import SHIPPED, load_config
from ilod.data import load_dataset, read_image
from ilod.data.images import resize
from ilod.data.loaders import xyxy
from ilod.data.protocol import training_records
from ilod.engine.checkpointer import detector_state
from ilod.engine.solver import build_optimizer
from ilod.engine.update import Update

SHARED = Path(__file__).resolve().parents[2] / "shared"
OLD, ALL = 15, 20
CONFIGS = {"c4": "recipes/paper", "fpn": "detectors/r50_fpn", "small": "recipes/small"}


@dataclass(frozen=True)
class Case:
    """One row of a benchmark: a task, a detector and the size of its input."""

    task: str  # "train" or "detect"
    detector: str  # A key of CONFIGS.
    size: tuple[int, int]
    batch: int
    regions: int  # Sampled per image in training; proposals kept in detection.

    def __str__(self) -> str:
        height, width = self.size
        return (
            f"{self.task} {self.detector} {height}x{width}, {self.regions} RoIs, batch {self.batch}"
        )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that `Workload` reads."""
    parser.add_argument("--weights", type=Path, help="a ResNet-50 C4 detector of 15 VOC classes")
    parser.add_argument("--data", type=Path, help="a VOC folder to take images from")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")


class Workload:
    """Real images and trained weights: those named, else those in ../shared, else stand-ins.

    Only the C4 detector comes trained. The others are first trained here for `tuning` iterations,
    so that their proposals and scores are a detector's and not noise.
    """

    def __init__(self, args: argparse.Namespace, scratch: Path, tuning: int = 150) -> None:
        self.device, self.scratch, self.tuning = args.device, scratch, tuning
        self.data, self.weights = args.data or self._default_data(), args.weights
        dataset = load_dataset(self.data, "trainval")
        self.classes = dataset.class_names
        records = training_records(dataset, self.classes, self.classes)
        self.records = [record for record in records if record["width"] > record["height"]]
        self.teacher = cache(self._teacher)

    def _default_data(self) -> Path:
        if (archive := SHARED / "data/voc-mini.tar.gz").is_file():
            with tarfile.open(archive) as packed:
                packed.extractall(self.scratch, filter="data")
            return self.scratch / "voc-mini/VOC2007"
        print("No --data: using drawn scenes.", file=sys.stderr)
        draw_scenes(self.scratch / "scenes", {"trainval": 500})
        return self.scratch / "scenes"

    def _c4_state(self) -> dict[str, torch.Tensor]:
        if self.weights is None and (packed := SHARED / "models/voc15_r50_c4.pth.xz").is_file():
            self.weights = self.scratch / "c4.pth"
            self.weights.write_bytes(lzma.decompress(packed.read_bytes()))
        if self.weights is not None:
            return read_checkpoint(str(self.weights))["model"]
        print("No --weights: using random ones.", file=sys.stderr)
        state = GeneralizedRCNN(self._base("c4")).state_dict()
        return {key: x * 0.3 if key.endswith("norm.weight") else x for key, x in state.items()}

    def _base(self, detector: str) -> CfgNode:
        cfg = load_config(SHIPPED / f"{CONFIGS[detector]}.yaml")
        return changed(cfg, {"MODEL.DEVICE": self.device, "MODEL.ROI_HEADS.NUM_CLASSES": OLD})

    def _teacher(self, detector: str) -> str:
        """A file with the weights of a 15-class detector."""
        path = self.scratch / f"{detector}_teacher.pth"
        if detector == "c4":
            torch.save({"model": self._c4_state()}, path)
            return str(path)
        cfg = changed(
            self._base(detector), {"ILOD.SOLVER.OPTIMIZER": "adamw", "SOLVER.BASE_LR": 1e-4}
        )
        if detector == "fpn":  # Its ResNet comes from the C4 detector, which saves a download.
            state = read_checkpoint(self.teacher("c4"))["model"]
            parts = (key.partition(".") for key in state if ".res" in key or ".stem" in key)
            torch.save({name: state[f"{owner}.{name}"] for owner, _, name in parts}, path)
            cfg = changed(cfg, {"MODEL.WEIGHTS": str(path)})
        model = build_model(cfg)
        update = Update(model, build_optimizer(cfg, model), 10.0)
        for inputs in self.batches(Case("train", detector, (224, 288), 4, 0), self.tuning, 0, OLD):
            update(inputs)
        torch.save({"model": detector_state(model)}, path)
        return str(path)

    def config(self, case: Case, values: Mapping[str, Any] | None = None) -> CfgNode:
        """Return the config for a step from 15 to 20 classes, or for detection with 15."""
        training = case.task == "train"
        regions = "ROI_HEADS.BATCH_SIZE_PER_IMAGE" if training else "RPN.POST_NMS_TOPK_TEST"
        settings = {
            "MODEL.WEIGHTS": self.teacher(case.detector),
            "MODEL.ROI_HEADS.NUM_CLASSES": ALL if training else OLD,
            f"MODEL.{regions}": case.regions,
            "INPUT.MIN_SIZE_TRAIN": (case.size[0],),
            "INPUT.MIN_SIZE_TRAIN_SAMPLING": "choice",
            "INPUT.MIN_SIZE_TEST": case.size[0],
            "SOLVER.IMS_PER_BATCH": case.batch,
            "SOLVER.BASE_LR": 1e-6,
            "SOLVER.WEIGHT_DECAY": 1e-4,
            "ILOD.METHOD": "faster_ilod" if training else "finetune",
            "ILOD.SOLVER.OPTIMIZER": "sgd",
            "ILOD.SOLVER.CLIP_NORM": 0.0,
        }
        return changed(self._base(case.detector), settings | dict(values or {}))

    def batches(self, case: Case, count: int, first: int = OLD, end: int = ALL) -> list[list[dict]]:
        """Return `count` batches of uint8 images on the host, labelled `first` to `end` - 1."""
        items = (
            _item(self.records[i % len(self.records)], case.size, first, end)
            for i in range(count * case.batch)
        )
        return [list(islice(items, case.batch)) for _ in range(count)]


def _item(record: dict, size: tuple[int, int], first: int, end: int) -> dict:
    image = torch.from_numpy(read_image(record["file_name"])).permute(2, 0, 1)
    boxes = Boxes(torch.from_numpy(xyxy(record["annotations"])))
    boxes.scale(size[1] / record["width"], size[0] / record["height"])
    classes = torch.tensor([box["category_id"] for box in record["annotations"]])
    instances = Instances(size, gt_boxes=boxes, gt_classes=first + classes % (end - first))
    return {"image": resize(image, size).contiguous(), "instances": instances}


def stock_copy(cfg: CfgNode, state: dict[str, torch.Tensor]) -> GeneralizedRCNN:
    """Return a new stock model with these weights."""
    model = GeneralizedRCNN(changed(cfg, {"MODEL.ROI_HEADS.NUM_CLASSES": count_classes(state)}))
    load_strictly(model, state, "The benchmark's weights")
    return model.to(cfg.MODEL.DEVICE)
