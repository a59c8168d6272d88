"""Detectors and batches small enough for a step to take a few milliseconds, and probes."""

import traceback

import torch
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling import GeneralizedRCNN, build_model
from detectron2.modeling.proposal_generator import rpn as stock_rpn
from detectron2.modeling.roi_heads import roi_heads as stock_heads
from detectron2.structures import Boxes, Instances
from torch.utils._python_dispatch import TorchDispatchMode

import ilod.registration  # noqa: F401
from ilod.config.components import without_unused_keys
from ilod.config.keys import changed
from ilod.config.loading import SHIPPED, load_config

SETTINGS = {
    "MODEL.DEVICE": "cpu",
    "MODEL.WEIGHTS": "",
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 8,
    "MODEL.FPN.OUT_CHANNELS": 16,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 32,
    "MODEL.RPN.BATCH_SIZE_PER_IMAGE": 32,
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 200,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 200,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 40,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 30,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
    "MODEL.ROI_HEADS.NUM_CLASSES": 3,
    "INPUT.MIN_SIZE_TRAIN": (64,),
    "INPUT.MIN_SIZE_TEST": 64,
    "INPUT.MAX_SIZE_TRAIN": 96,
    "INPUT.MAX_SIZE_TEST": 96,
    "DATALOADER.NUM_WORKERS": 0,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.BASE_LR": 0.001,
    "SOLVER.WARMUP_ITERS": 2,
    "SOLVER.MAX_ITER": 4,
    "SOLVER.STEPS": (),
    "ILOD.METHOD": "faster_ilod",
    "ILOD.PRECISION": "fp32",
    "ILOD.SOLVER.CLIP_NORM": 5.0,
    "ILOD.DISTILL.ROI_CANDIDATES": 12,
    "ILOD.DISTILL.ROI_SAMPLES": 6,
}
DETECTORS = {
    "c4": ("r50_c4", {"MODEL.ANCHOR_GENERATOR.SIZES": [[16, 32, 64]]}),
    "fpn": ("r50_fpn", {"MODEL.ANCHOR_GENERATOR.SIZES": [[12], [24], [48], [96], [192]]}),
    "vit": (
        "frozen",
        {"MODEL.VIT.NAME": "test_vit", "MODEL.VIT.BLOCKS": [0, 2], "MODEL.VIT.NECK_CHANNELS": 16}
        | {"MODEL.ROI_BOX_HEAD.CONV_DIM": 8},
    ),
    "fpn18": ("r18_fpn", {"MODEL.RESNETS.RES2_OUT_CHANNELS": 64}),
}


def config(kind="c4", values=()):
    name, own = DETECTORS[kind]
    return changed(load_config(SHIPPED / f"detectors/{name}.yaml"), SETTINGS | own | dict(values))


def stock(cfg, seed=0):
    """A stock detector whose weights and statistics are as uneven as trained ones."""
    torch.manual_seed(seed)
    model = GeneralizedRCNN(cfg)
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, FrozenBatchNorm2d | torch.nn.BatchNorm2d):
                module.weight.uniform_(0.4, 0.9)
                module.bias.normal_(0, 0.1)
                module.running_mean.normal_(0, 0.1)
                module.running_var.uniform_(0.7, 1.5)
        for name, weight in model.named_parameters():
            if "objectness" in name or "cls_score" in name or "bbox_pred" in name:
                weight.normal_(0, 0.1)
            elif name.endswith("bias") or "anchor_deltas" in name:
                weight.add_(0.02 * torch.randn_like(weight))
    return model


def checkpoint(folder, cfg, seed=0):
    """Save a stock detector, and return the file's name."""
    path = folder / f"stock{seed}.pth"
    torch.save({"model": stock(cfg, seed).state_dict()}, path)
    return str(path)


def student(folder, kind="c4", values=(), classes=5):
    """A student with `classes` classes, whose teacher has three."""
    cfg = config(kind, values)
    grown = {"MODEL.WEIGHTS": checkpoint(folder, cfg), "MODEL.ROI_HEADS.NUM_CLASSES": classes}
    return build_model(changed(cfg, grown))


def batch(sizes=((96, 128), (80, 100)), counts=(3, 2), classes=(3, 5), seed=0):
    """Detectron2's list of dicts, for noise images with `counts` boxes."""
    generator = torch.Generator().manual_seed(seed)
    items = []
    for (height, width), count in zip(sizes, counts, strict=True):
        corner, extent = torch.rand(2, count, 2, generator=generator) * torch.tensor(
            [width, height]
        )
        instances = Instances(
            (height, width),
            gt_boxes=Boxes(torch.cat([corner * 0.4, corner * 0.4 + extent * 0.45 + 10], 1)),
            gt_classes=torch.randint(*classes, (count,), generator=generator),
        )
        image = torch.randint(256, (3, height, width), generator=generator, dtype=torch.uint8)
        items.append({"image": image, "instances": instances})
    return items


def protocol_file(folder, scenes, values=()):
    """A config file that runs a 3+1+1 protocol on the drawn scenes."""
    protocol = {
        "ILOD.PROTOCOL.DATASET": str(scenes),
        "ILOD.PROTOCOL.INCREMENTS": [3, 1, 1],
        "OUTPUT_DIR": str(folder / "out" / "seed{seed}" / "{method}"),
    }
    path = folder / "protocol.yaml"
    cfg = config("c4", protocol | dict(values))
    path.write_text(changed(without_unused_keys(cfg), {"ILOD": cfg.ILOD}).dump())
    return str(path)


def same_state(first, second):
    return first.keys() == second.keys() and all(
        torch.equal(x, second[k]) for k, x in first.items()
    )


def snapshot(model):
    return {key: value.clone() for key, value in model.state_dict().items()}


def replay_samples(monkeypatch, samples, proposal_counts, slots):
    """Make Detectron2 draw our samples. It still labels them itself, and we check the labels."""

    def replay(drawn, renumber):
        images = iter(range(len(drawn.indices)))

        def subsample(labels, count, fraction, background):
            i = next(images)
            index = renumber(i, drawn.indices[i])
            positive = index[drawn.positive[i]]
            negative = index[drawn.valid[i] & ~drawn.positive[i]]
            foreground = (labels != background) & (labels != -1)
            assert foreground[positive].all()
            assert (labels[negative] == background).all()
            assert len(positive) == min(int(count * fraction), foreground.sum())
            assert len(negative) == min(count - len(positive), (labels == background).sum())
            return positive, negative

        return subsample

    def without_padding(image, index):  # Labelled boxes follow the proposals.
        return torch.where(index >= slots, index - slots + proposal_counts[image], index)

    monkeypatch.setattr(stock_rpn, "subsample_labels", replay(samples.anchors, lambda _, x: x))
    monkeypatch.setattr(stock_heads, "subsample_labels", replay(samples.regions, without_padding))


class Syncs(TorchDispatchMode):
    """Lists the operators that a GPU's host would wait for, outside NMS."""

    WAITING = frozenset(
        {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero", "bincount"}
        | {"_unique2", "unique_dim", "unique_consecutive", "repeat_interleave", "lift_fresh"}
    )

    def __init__(self):
        super().__init__()
        self.found, self.total = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        masked = name.startswith("index") and any(
            isinstance(x, torch.Tensor) and x.dtype == torch.bool
            for x in (args[1] if isinstance(args[1], list) else ())
        )
        self.total += 1
        if name in self.WAITING or masked:
            frames = traceback.extract_stack()
            if not any(frame.name in ("plain_nms", "collate") for frame in frames):
                self.found.append(f"{name} at {frames[-2].filename}:{frames[-2].lineno}")
        return func(*args, **(kwargs or {}))
