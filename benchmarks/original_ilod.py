#!/usr/bin/env python
"""Section 6.6: the original ILOD's detection time, proposals included, beside Faster ILOD's.

Both take one decoded image at a time. The recall of EdgeBoxes is measured too.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.measure import Runner, side_by_side
from ilod.cli.guard import plain_errors
from ilod.commands.datasets import load_for_testing
from ilod.commands.paper.published import DETECTION_MS
from ilod.config.keys import changed
from ilod.config.loading import load_config
from ilod.data.protocol import spread
from ilod.data.readers.images import read_image
from ilod.evaluation.recall import proposal_recall
from ilod.experiment.plan import FAST_RCNN
from ilod.predictor import Detector
from ilod.report.terminal import print_table
from ilod.utils.console import setup_logging, track


def measure(args: argparse.Namespace) -> dict[str, Any]:
    dataset = load_for_testing(args.data, args.split, {})
    if args.model:
        faster = Detector.open(args.model, settings=args.set)
    else:  # Near-equal scores would all pass the usual threshold, and flood the last NMS.
        cfg = load_config(args.config_file, ["MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.5, *args.set])
        faster = Detector(cfg, dataset.class_names)
    original = Detector(changed(faster.cfg, FAST_RCNN | {"MODEL.WEIGHTS": ""}), faster.class_names)
    weights = faster.model.state_dict()
    original.model.load_state_dict({key: weights[key] for key in original.model.state_dict()})

    records = spread(dataset.records, args.images)
    propose, count = original.edge_boxes, original.cfg.DATASETS.PRECOMPUTED_PROPOSAL_TOPK_TEST
    boxes = [propose(read_image(x["file_name"])).boxes[:count] for x in track(records, "Proposing")]
    images = [read_image(x["file_name"]) for x in spread(records, args.timed)]
    runs: list[Runner] = [
        propose,
        lambda pixels: original([pixels]),
        lambda pixels: faster([pixels]),
    ]
    # A GPU records a graph for each shape of image, and a CPU needs one call.
    on_cpu = faster.cfg.MODEL.DEVICE == "cpu"
    side_by_side(runs, images, 1 if on_cpu else 2 * len(images), 1)
    times = side_by_side(runs, images, len(images), args.rounds)
    return {
        "title": f"{propose}, {sum(map(len, boxes)) / len(boxes):.0f} an image",
        "images": len(records),
        "recall": proposal_recall(records, boxes),
        "device": faster.cfg.MODEL.DEVICE,
        "ms": times,
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    option = parser.add_argument
    option("data", metavar="DATA")
    option("--split", metavar="S", help="default: the validation split")
    option("--model", metavar="DIR", help="a trained Faster R-CNN, whose weights both then run")
    option("--config-file", default="configs/recipes/paper.yaml", help="else this, heads untrained")
    option("--images", "--pictures", type=int, default=500, metavar="N", help="for the recall")
    option("--timed", type=int, default=20, metavar="N", help="images to time")
    option("--rounds", type=int, default=3, metavar="N")
    option("--set", nargs="+", default=[], metavar="KEY VALUE", help="config keys to change")
    args = parser.parse_args(argv)
    if min(args.images, args.timed, args.rounds) < 1:
        parser.error("--images, --timed and --rounds must be at least 1")
    setup_logging()
    with plain_errors():
        measured = measure(args)
    print_table(
        f"Recall in %, on {measured['images']} images: {measured['title']}",
        list(measured["recall"]),
        [list(measured["recall"].values())],
    )
    proposals, original, faster = measured["ms"]
    print_table(
        f"Milliseconds an image; ours on {measured['device']}, the paper's on a Tesla V100",
        ["", "EdgeBoxes alone", "original ILOD", "Faster ILOD", "ratio"],
        [
            ["ours", proposals, original, faster, original / faster],
            ["paper", None, *DETECTION_MS, DETECTION_MS[0] / DETECTION_MS[1]],
        ],
    )


if __name__ == "__main__":
    main()
