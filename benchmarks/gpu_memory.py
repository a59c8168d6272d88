#!/usr/bin/env python
"""Trace the GPU memory of the default recipes on a simulated card, which needs no GPU.

The real code runs on `device="cuda"`, and each allocation goes through a model of PyTorch's caching
allocator (tests/simulated_gpu). The card has `--gigabytes`, of which `--overhead` are set aside for
the CUDA context and cuDNN's workspaces. The cache of images is taken to be full, and the host to be
the bottleneck, so that graphs are captured wherever there is room. Nothing large is computed.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN
from detectron2.structures import Boxes, Instances

from ilod.checkpoint.model_files import find_model
from ilod.commands.recipes import for_adding
from ilod.config.keys import changed
from ilod.config.loading import SHIPPED, load_config
from ilod.data.images import resized_shape
from ilod.data.loaders import image_cache_bytes
from ilod.engine.solver import build_optimizer
from ilod.engine.update import Update
from ilod.modeling.kernels import select_kernels
from ilod.modeling.meta_arch import build_incremental
from ilod.report.terminal import print_table
from ilod.utils.gpu_memory import IMAGE_CACHES
from simulated_gpu import GB, SimulatedGPU

ZOO = {"FPN": "faster_rcnn_R_50_FPN_3x", "C4": "faster_rcnn_R_50_C4_3x"}
# The commonest shape of a photograph often enough to be captured, then the largest canvases.
ASPECTS = [(3, 4)] * 3 + [(9, 16), (16, 9)]


class FullCache:
    """Stands in for a loader's cache of images, once it has reached its budget."""

    def __init__(self, cfg: CfgNode) -> None:
        self.images = [torch.empty(int(image_cache_bytes(cfg)), dtype=torch.uint8, device="cuda")]
        IMAGE_CACHES.add(self)

    def release(self) -> bool:
        held, self.images = bool(self.images), []
        return held


def batch(count: int, aspect: tuple[int, int], short: int, long: int) -> list[dict]:
    """`count` blank images, as a loader would resize them, with 20 objects each."""
    shape = resized_shape(100 * aspect[0], 100 * aspect[1], short, long)
    boxes, classes = Boxes(torch.tensor([[10.0, 10, 90, 90]] * 20)), torch.zeros(20).long()
    image = torch.zeros(3, *shape, dtype=torch.uint8, device="cuda")
    instances = Instances(shape, gt_boxes=boxes, gt_classes=classes)
    return [{"image": image.clone(), "instances": instances} for _ in range(count)]


def train(cfg: CfgNode) -> str:
    model = build_incremental(cfg)
    update, cache = Update(model, build_optimizer(cfg, model), 10.0), FullCache(cfg)
    sizes = max(cfg.INPUT.MIN_SIZE_TRAIN), cfg.INPUT.MAX_SIZE_TRAIN
    for aspect in ASPECTS:
        update(batch(cfg.SOLVER.IMS_PER_BATCH, aspect, *sizes))
    return f"{cfg.SOLVER.IMS_PER_BATCH}{'' if cache.images else ', without the cache'}"


def detect(cfg: CfgNode) -> str:
    model = build_incremental(changed(cfg, {"ILOD.METHOD": "finetune"})).eval()
    sizes = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
    for aspect in ASPECTS[:-1]:
        model(batch(cfg.ILOD.TEST_BATCH, aspect, *sizes))
    return str(min(cfg.ILOD.TEST_BATCH, model.detection_batch))


def teacher(cfg: CfgNode, classes: int, path: Path) -> str:
    """Save a detector with random weights, and return the file's name."""
    model = GeneralizedRCNN(changed(cfg, {"MODEL.ROI_HEADS.NUM_CLASSES": classes}))
    torch.save({"model": model.state_dict()}, path)
    return str(path)


def recipes(scratch: Path) -> dict[str, Callable[[], CfgNode]]:
    """For each case, a function that makes its config for the GPU that is present."""

    def protocol() -> CfgNode:
        cfg = load_config(SHIPPED / "voc/15+5.yaml")
        weights = teacher(cfg, 15, scratch / "voc.pth")
        return changed(cfg, {"MODEL.WEIGHTS": weights, "MODEL.ROI_HEADS.NUM_CLASSES": 20})

    def adding(name: str) -> CfgNode:
        from detectron2 import model_zoo

        config = f"COCO-Detection/{name}.yaml"
        weights = teacher(model_zoo.get_config(config), 80, scratch / "zoo.pth")
        cfg = for_adding(find_model(weights, config).cfg, [])
        return changed(cfg, {"MODEL.ROI_HEADS.NUM_CLASSES": 83})

    zoo = {f"add to the zoo's {kind}": lambda x=name: adding(x) for kind, name in ZOO.items()}
    return {"configs/voc/15+5.yaml": protocol, **zoo}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=8)
    parser.add_argument("--overhead", type=float, default=1, metavar="GB")
    args = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, make_config in recipes(Path(scratch)).items():
            for precision, capability in ("bf16", (8, 0)), ("fp32", (7, 5)):
                for work in train, detect:
                    select_kernels.cache_clear()
                    sizes = args.gigabytes * GB, args.overhead * GB
                    with SimulatedGPU(*sizes, capability, arithmetic=False) as gpu:
                        try:
                            size = work(make_config())
                        except torch.OutOfMemoryError:
                            size = "does not fit"
                    peaks = gpu.allocators[0].peak_allocated, gpu.allocators[0].peak_reserved
                    memory = (f"{x / GB:.1f}" for x in peaks)
                    rows.append([name, precision, work.__name__, size, *memory, gpu.captures])
    header = ["case", "precision", "task", "batch", "allocated GB", "reserved GB", "graphs"]
    print_table(f"Peak memory on a simulated card of {args.gigabytes:g} GB", header, rows)
    sys.exit(any("does not fit" in row for row in rows))


if __name__ == "__main__":
    main()
