"""`ilod demo`: a base detector learns two more classes, by fine-tuning and by distillation."""

from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog

from ...config.loading import SHIPPED, load_config
from ...evaluation.detections import Detections
from ...report.drawing import contact_sheet
from ...report.images import draw_detections, save_image
from ...report.page import write_report
from ...utils.console import say
from ...utils.ownership import OwnFiles, mark_output_folder
from ..run import run_and_report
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
    pairs: list[Any] = ["ILOD.PROTOCOL.DATASET", str(out.absolute() / "scenes")]
    pairs += ["ILOD.PROTOCOL.CLASSES", CLASSES, "OUTPUT_DIR", str(out / "{method}"), *settings]
    configs = [
        load_config(SHIPPED / "small/demo.yaml", [*pairs, "ILOD.METHOD", x]) for x in METHODS
    ]
    runs = [run_and_report(cfg, resume=True) for cfg in configs]
    page = OwnFiles().free_name(out / "report.html")
    write_report([Path(results["file"]) for results in runs], page)
    return runs, [_save_comparison(out, runs[0]["steps"][1]["dataset"]), page]


def _save_comparison(out: Path, dataset: str) -> Path:
    """Draw each model's detections in the first test scenes with both old and new objects."""
    records = DatasetCatalog.get(dataset)
    steps = ["base/step0", *(f"{method}/step1" for method in METHODS)]
    models = [Detections.load(out / step / "detections.npz") for step in steps]
    is_old = [[box["category_id"] < 3 for box in record["annotations"]] for record in records]
    mixed = [index for index, flags in enumerate(is_old) if 2 <= sum(flags) < len(flags)]
    rows = [[draw_detections(records, i, x, CLASSES, side=420) for x in models] for i in mixed[:3]]
    titles = ["Before", *(f"After {name}" for name in METHODS.values())]
    return save_image(contact_sheet(rows, titles), out / "forgetting.png")
