"""`ilod demo`: a base detector learns two more shapes, by fine-tuning and by distillation."""

from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog

from ...config.loading import SHIPPED, load_config
from ...evaluation.detections import Detections, GroundTruth
from ...experiment.run import run
from ...report.drawing import contact_sheet
from ...report.images import draw_detections, save_image
from ...report.page import write_report
from ...utils.console import say
from ...utils.ownership import OwnFiles, mark_output_folder
from .scenes import CLASSES, draw_scenes

__all__ = ["run_demo"]

METHODS = {"finetune": "fine-tuning", "faster_ilod": "Faster ILOD", "completion": "completion"}
SCENES = {"trainval": 400, "test": 100}


def run_demo(out: Path, settings: list[Any]) -> tuple[list[dict[str, Any]], list[Path]]:
    """Train the demo's models on drawn scenes.

    Args:
        out: the folder for the scenes, the models and the report.
        settings: config keys and their values in turn.

    Returns:
        Each method's results, and the paths of forgetting.png and report.html.
    """
    say(
        f"A detector of {', '.join(CLASSES[:3])} will learn {' and '.join(CLASSES[3:])}, from "
        "scenes in which only those two are labelled."
    )
    draw_scenes(out / "scenes", SCENES)
    mark_output_folder(out / "scenes")
    pairs = [
        "ILOD.PROTOCOL.DATASET",
        str(out.absolute() / "scenes"),
        "ILOD.PROTOCOL.CLASSES",
        CLASSES,
    ]
    pairs += ["OUTPUT_DIR", str(out / "{method}"), *settings]
    runs = [
        run(load_config(SHIPPED / "small/demo.yaml", [*pairs, "ILOD.METHOD", method]), resume=True)
        for method in METHODS
    ]
    page = OwnFiles().free_name(out / "report.html")
    write_report([Path(results["file"]) for results in runs], page)
    return runs, [_save_comparison(out, runs[0]["steps"][1]["dataset"]), page]


def _save_comparison(out: Path, dataset: str) -> Path:
    """The first test scenes that mix old and new shapes, as each model sees them."""
    records = DatasetCatalog.get(dataset)
    truth = GroundTruth.of(records)
    steps = ["base/step0", *(f"{method}/step1" for method in METHODS)]
    models = [Detections.load(out / step / "detections.npz") for step in steps]
    mixed = [
        i
        for i in range(len(records))
        if 2 <= (truth.classes[truth.image == i] < 3).sum() < (truth.image == i).sum()
    ]
    rows = [[draw_detections(records, i, x, CLASSES, side=420) for x in models] for i in mixed[:3]]
    titles = ["Before", *(f"After {name}" for name in METHODS.values())]
    return save_image(contact_sheet(rows, titles), out / "forgetting.png")
