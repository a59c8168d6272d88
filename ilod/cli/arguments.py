"""The `ilod` command's arguments."""

import csv
import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path

from .. import __version__
from ..commands.paper.published import EXPERIMENTS

__all__ = ["parse"]

_DATA = "a VOC, COCO or YOLO dataset: its folder, JSON file or data.yaml"
_MODEL = "a model folder, a Detectron2 checkpoint (with --config), or a model-zoo name"


def parse(argv: list[str]) -> Namespace:
    """Parse a command line into the `command`'s name and the arguments of its function."""
    parser = ArgumentParser(
        prog="ilod", description="Teach a Detectron2 detector new classes without forgetting."
    )
    parser.add_argument("--version", action="version", version=f"ilod {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, define) in _COMMANDS.items():
        define(commands.add_parser(name, help=summary, description=summary))
    if not argv or argv[0] not in _COMMANDS:
        return parser.parse_args(argv or ["--help"])
    # Only a parser without subcommands lets options stand among the KEY VALUE pairs.
    parser = commands.choices[argv[0]]
    arguments = parser.parse_intermixed_args(argv[1:], Namespace(command=argv[0]))
    if argv[0] == "predict":  # Its paths end where the first config key stands.
        words = arguments.paths + arguments.settings
        end = next((i for i, word in enumerate(words) if _is_key(word)), len(words))
        arguments.paths, arguments.settings = words[:end], words[end:]
        if not arguments.paths:
            parser.error("give a PATH before the KEY VALUE pairs")
    return arguments


def _is_key(word: str) -> bool:
    """Return whether a word is spelt as a config key, and is not a file such as IMG_1.JPG."""
    from ..data import IMAGE_SUFFIXES
    from ..data.video import VIDEO_SUFFIXES

    is_file = word.lower().endswith((*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)) or os.path.exists(word)
    return not is_file and re.fullmatch(r"[A-Z_]+(\.[A-Z0-9_]+)*", word) is not None


def _names(text: str) -> list[str]:
    """Parse names as a line of CSV, so that a name with a comma can be quoted."""
    names = [name.strip() for name in next(csv.reader([text], skipinitialspace=True), [])]
    if not any(names):
        raise ArgumentTypeError("give class names, such as cat,dog")
    return list(filter(None, names))


def _renames(text: str) -> list[tuple[str, str]]:
    items = _names(text) if all("=" in item for item in _names(text)) else [text]
    pairs = [(item[0] + item[1:].partition("=")[0], item[1:].partition("=")[2]) for item in items]
    if not all(new.strip() for _, new in pairs):
        raise ArgumentTypeError(f"{text!r} is not of the form name=other")
    return pairs


def _merge(text: str) -> tuple[str, list[str]]:
    members, _, name = text.rpartition("=")
    if not (members and name.strip()):
        raise ArgumentTypeError(f"{text!r} is not of the form a,b=c")
    return name.strip(), _names(members)


def _threshold(text: str) -> float | str:
    try:
        return text if text == "auto" else float(text)
    except ValueError:
        raise ArgumentTypeError("give a score from 0 to 1, or auto") from None


def _count(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError("must be at least 1")
    return int(text)


def _level(text: str) -> float:
    """Parse 90, 90% or 0.9 as a percentage."""
    value = float(text.removesuffix("%"))
    percent = 100 * value if value <= 1 and not text.endswith("%") else value
    if not 0 <= percent <= 100 or (1 < value < 2 and not text.endswith("%")):
        raise ArgumentTypeError("give a percentage such as 90, or a share such as 0.9")
    return percent


def _model(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    _model_files(parser)


def _model_files(parser: ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a checkpoint's config, or its zoo name")
    parser.add_argument("--class-names", metavar="FILE", help="a checkpoint's classes, one a line")


def _settings(parser: ArgumentParser) -> None:
    parser.add_argument(
        "settings", nargs="*", default=[], metavar="KEY VALUE", help="config keys to change"
    )


def _rename(parser: ArgumentParser, whose: str = "data") -> None:
    text = f"call the {whose}'s class A by the name B; may be repeated"
    parser.add_argument("--rename", type=_renames, action="extend", metavar="A=B", help=text)


def _json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, and nothing else")


def _processes(parser: ArgumentParser) -> None:
    option = parser.add_argument_group("several processes; torchrun works too").add_argument
    option("--num-gpus", type=_count, default=1, metavar="N", help="processes on each machine")
    option("--num-machines", type=_count, default=1, metavar="N")
    option("--machine-rank", type=int, default=0, metavar="R")
    option("--dist-url", default="auto", metavar="URL", help="tcp://FIRST_MACHINE:PORT")


def _training(parser: ArgumentParser) -> None:
    option = parser.add_argument
    option("data", metavar="DATA", help=_DATA)
    option("--out", required=True, metavar="DIR", help="the model folder to make")
    option("--classes", type=_names, metavar="A,B", help="use only these classes' labels")
    option("--val", metavar="DATA", help="validate on this (default: DATA's split, or part of it)")
    option("--iters", type=_count, metavar="N", help="iterations (default: by the amount of data)")
    option("--seed", type=int, metavar="N", help="default: 0")
    option("--resume", action="store_true", help="go on with an interrupted training")
    text = "exit with 3 if the AP50 of the classes that are taught is lower, as 60 or 0.6"
    option("--min-ap", type=_level, metavar="X", help=text)
    _processes(parser)
    _settings(parser)


def _demo(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("output/demo"), metavar="DIR")
    _settings(parser)


def _inspect(parser: ArgumentParser) -> None:
    text = f"{_DATA}; or a model folder, or a checkpoint with --config"
    parser.add_argument("path", metavar="DATA|MODEL", help=text)
    parser.add_argument("--split", metavar="S", help="default: trainval, or the training split")
    text = "also count what goes unlabelled if only these classes are labelled"
    parser.add_argument("--new", type=_names, metavar="A,B", help=text)
    text = "estimate the unlabelled old objects with this detector"
    parser.add_argument("--model", metavar="MODEL", help=text)
    _model_files(parser)
    _json(parser)


def _analyze(parser: ArgumentParser) -> None:
    option = parser.add_argument
    option("data", metavar="DATA", help=f"{_DATA}; the old classes must be labelled too")
    option("--new", type=_names, metavar="A,B", help="the step's classes (default: by the models)")
    option("--old", type=_names, metavar="A,B", help="default: those of --before, or all others")
    option("--before", metavar="MODEL", help="the step's teacher, for its anchors and recall")
    option("--after", metavar="MODEL", help="the model folder that the step made, for its recall")
    _model_files(parser)
    option("--split", metavar="S", help="for anchors (default: trainval, or the training split)")
    option("--val-split", metavar="S", help="for recall (default: the validation split)")
    option("--image", "--picture", metavar="NAME", help="the image to draw (default: typical)")
    option("--limit", type=_count, metavar="N", help="use this many images of each split")
    option("--out", default="output/analysis", metavar="DIR", help="for the image and the JSON")
    _json(parser)
    _settings(parser)


def _paper(parser: ArgumentParser) -> None:
    parser.add_argument("name", choices=EXPERIMENTS)
    parser.add_argument("--out", type=Path, default=Path("output/paper"), metavar="DIR")
    _settings(parser)


def _train(parser: ArgumentParser) -> None:
    _training(parser)
    text = "frozen (the default) is built on DINOv2; small and base are stock ResNet detectors"
    parser.add_argument("--preset", choices=["frozen", "small", "base"], help=text)


def _add(parser: ArgumentParser) -> None:
    _model(parser)
    _training(parser)
    _rename(parser)
    option = parser.add_argument
    text = "old images to train on as well, labelled or not; may be repeated"
    option("--replay", action="append", default=[], metavar="PATH", help=text)
    text = "DATA has no unlabelled object of these classes (default: those that have a box)"
    option("--complete", type=_names, action="extend", default=[], metavar="A,B", help=text)
    text = "only some objects of these classes are labelled in DATA"
    option("--partial", type=_names, action="extend", default=[], metavar="A,B", help=text)
    option("--method", metavar="M", help="completion (default), faster_ilod, mma, ilod or finetune")
    text = "more images to measure forgetting on, labelled or not; may be repeated"
    option("--check", action="append", default=[], metavar="PATH", help=text)
    text = "exit with 3 if less than this share of the previous detections is kept, as 90 or 0.9"
    option("--min-retention", type=_level, metavar="X", help=text)


def _edit(parser: ArgumentParser) -> None:
    _model(parser)
    option = parser.add_argument
    option("--out", required=True, metavar="DIR", help="the model folder to make")
    text = "take these classes out"
    option("--remove", type=_names, action="extend", default=[], metavar="A,B", help=text)
    text = "join the classes A and B as C; may be repeated"
    option("--merge", type=_merge, action="append", default=[], metavar="A,B=C", help=text)
    _rename(parser, "model")
    _json(parser)
    _settings(parser)


def _eval(parser: ArgumentParser) -> None:
    _model(parser)
    parser.add_argument("data", metavar="DATA", help=_DATA)
    parser.add_argument("--split", metavar="S", help="default: the validation split")
    text = "how AP is computed: by pycocotools, or by the 11 points of VOC 2007"
    parser.add_argument("--ap-rule", choices=["coco", "voc"], help=text)
    text = "store each class's best-F1 threshold on these images in the model folder"
    parser.add_argument("--save-thresholds", action="store_true", help=text)
    _processes(parser)
    _rename(parser)
    _json(parser)
    _settings(parser)


def _predict(parser: ArgumentParser) -> None:
    _model(parser)
    option = parser.add_argument
    option("paths", nargs="+", metavar="PATH", help="images, videos, or folders of them")
    option("--out", metavar="DIR", help="the folder to write to (default: predictions)")
    text = "json (default) for drawn images and predictions.json, or a dataset to correct"
    option("--format", choices=["json", "coco", "yolo", "voc"], default="json", help=text)
    text = "the lowest score to keep, or auto for each class's stored threshold"
    option("--threshold", type=_threshold, metavar="X|auto", help=text)
    text = "with --format coco, use this annotation file's image and category ids"
    option("--coco-ids", metavar="FILE", help=text)
    _json(parser)
    _settings(parser)


def _report(parser: ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="folders of results")
    text = "the file to write: .html, .csv, .md or .tex"
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help=text)


def _export(parser: ArgumentParser) -> None:
    _model(parser)
    parser.add_argument("--format", choices=["onnx", "torchscript"], required=True)
    parser.add_argument("--out", required=True, metavar="FILE")
    _settings(parser)


_COMMANDS: dict[str, tuple[str, Callable[[ArgumentParser], None]]] = {
    "demo": ("See forgetting, and its cure, on drawn scenes.", _demo),
    "inspect": (
        "List a dataset's classes and problems, or a model's classes and history.",
        _inspect,
    ),
    "train": ("Train a first detector.", _train),
    "add": ("Teach a detector the classes of a dataset.", _add),
    "edit": ("Remove, merge and rename a detector's classes, with no training.", _edit),
    "eval": ("Measure a detector's AP, precision and recall on a dataset.", _eval),
    "predict": ("Detect in images and videos.", _predict),
    "report": ("Make a page or a table of one run or several.", _report),
    "export": ("Write a detector as an ONNX or TorchScript file.", _export),
    "run": ("Run a config's protocol, as train_net.py does.", lambda _: None),
    "analyze": ("Measure what a step's missing labels do to the RPN.", _analyze),
    "paper": ("Run a table or figure of the paper, beside its published figures.", _paper),
}
