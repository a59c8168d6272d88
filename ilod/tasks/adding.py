"""`ilod add`: teach a trained detector the classes of a data set, and measure what it forgot."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..config_files import import_user_code, override
from ..console import say
from ..data.protocol import relabel
from ..detector import Detector
from ..engine.locks import locked
from ..engine.publish import publish
from ..errors import InputError
from ..methods import get_method
from ..model_files import find_model
from .judging import judge, read_check
from .lesson import prepare_lesson
from .recipes import for_adding
from .review import review
from .training import as_settings, lesson_stage, outcome, require_own_folder

__all__ = ["add"]

logger = logging.getLogger(__name__)


def add(
    model: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    config: str | Path | None = None,
    class_names: str | Path | Sequence[str] | None = None,
    classes: Sequence[str] | None = None,
    method: str | None = None,
    rename: Mapping[str, str] | None = None,
    check: Sequence[str | Path] = (),
    val: str | Path | None = None,
    iters: int | None = None,
    seed: int | None = None,
    resume: bool = False,
    settings: Sequence[Any] = (),
) -> dict[str, Any]:
    """Write the grown model to the folder `out`, and return its results, "retention" among them."""
    settings = as_settings(
        settings, {"SOLVER.MAX_ITER": iters, "SEED": seed, "ILOD.METHOD": method}
    )
    import_user_code(settings)
    files = find_model(model, config, class_names)
    if any(Path(out).expanduser().resolve() == path.resolve().parent for path in files.paths):
        raise InputError(f"{out} holds the model that is to be extended. Choose another folder.")
    out, cfg = require_own_folder(out), for_adding(files.cfg, settings)
    if get_method(cfg.ILOD.METHOD).joint:
        raise InputError(f"{cfg.ILOD.METHOD} needs the old data too. With that, use `ilod train`.")

    checks = {str(path): read_check(path, rename or {}) for path in check}
    lesson = prepare_lesson(
        data,
        old_classes=files.class_names,
        classes=classes,
        val=val,
        rename=rename,
        withheld=[record for dataset in checks.values() for record in dataset.records],
        seed=cfg.SEED,
    )
    lesson.announce()

    deployed = files.cfg.clone()
    override(deployed, settings)
    stage = lesson_stage(f"Training ({cfg.ILOD.METHOD})", cfg, lesson, out, deployed=deployed)
    old = Detector(cfg, files.class_names)

    def prepare() -> None:
        lesson.save_split(stage.folder.split)
        for note in review(old, lesson, out / "old_model.jpg"):
            logger.warning("%s", note)
        say(f"The old model's detections are in {out / 'old_model.jpg'}")

    sets = {"validation": lesson.val} | {
        name: relabel(x, lesson.class_names) for name, x in checks.items()
    }
    with locked(out):
        stage.train(resume, prepare)
        return publish(
            out, outcome(stage, cfg.ILOD.METHOD) | judge(old, stage.detector(), sets, out)
        )
