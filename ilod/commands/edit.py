"""`ilod edit`: remove, merge and rename a detector's classes, with no training."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..checkpoint.manifest import Manifest
from ..checkpoint.model_files import ModelFiles, find_model
from ..checkpoint.model_folder import ModelFolder, history, thresholds_of
from ..checkpoint.weights import read_checkpoint
from ..config.keys import changed
from ..config.loading import import_user_code, override
from ..data.seen import seen_by
from ..editing.classes import ClassEdit
from ..editing.weights import edit_prototypes, edit_weights
from ..engine.checkpointer import save_checkpoint
from ..errors import InputError
from ..experiment.history import inherit, model_id, with_classes
from ..experiment.locks import locked
from ..experiment.results import Results
from ..methods.prototypes import Prototypes
from ..predictor import Detector
from ..utils.files import write_bytes

__all__ = ["edit"]

logger = logging.getLogger(__name__)


def edit(
    model: str | Path,
    out: str | Path,
    *,
    remove: Sequence[str] = (),
    merge: Mapping[str, Sequence[str]] | None = None,
    rename: Mapping[str, str] | None = None,
    config: str | Path | None = None,
    class_names: str | Path | Sequence[str] | None = None,
    settings: Sequence[Any] = (),
) -> dict[str, Any]:
    """Make a model folder with other classes. The edits all name the classes as they are now.

    Args:
        model: a model folder, or a Detectron2 checkpoint together with `config` and `class_names`.
        out: the model folder to create. It must be new or empty.
        remove: the classes to take out. Their objects become background.
        merge: the classes to join, by the name of the result, such as {"pet": ["cat", "dog"]}.
        rename: new names by present ones, such as {"automobile": "car"}.
        config: a checkpoint's config file or model-zoo name.
        class_names: a checkpoint's class names in order, as a list or a file of one a line.
        settings: config keys and values in turn, which the new folder's config takes.

    Returns:
        The "folder", its "class_names", and the "moves": each former class's "name" and "index",
        with its "new_name" and "new_index", which are None if it was removed.
    """
    if any(isinstance(names, str) for names in (remove, *(merge or {}).values())):
        raise InputError('Give lists of names, as in remove=["a"] or merge={"c": ["a", "b"]}.')
    import_user_code(settings)
    files, folder = find_model(model, config, class_names), ModelFolder(Path(out).expanduser())
    change = ClassEdit.of(files.class_names, remove, merge or {}, rename or {})
    override(files.cfg, settings, "edit")
    _require_empty(folder.path)

    weights = files.cfg.MODEL.WEIGHTS
    state, prototypes = read_checkpoint(weights)["model"], Prototypes.of(weights)
    cfg = changed(files.cfg, {"MODEL.DEVICE": "cpu", "ILOD.PRECISION": "fp32"})
    detector = Detector(cfg, files.class_names).model  # This also checks that the weights fit.
    if change.changes_weights:
        state |= edit_weights(detector, prototypes, change)
    manifest = Manifest(
        class_names=change.after,
        steps=change.steps(history(weights, files.class_names)),
        thresholds=change.thresholds(thresholds_of(weights, files.class_names)),
    )
    seen = seen_by(weights)
    with locked(folder.path):
        _require_empty(folder.path)
        save_checkpoint(folder.weights, {"model": state})
        if prototypes and (prototypes := edit_prototypes(prototypes, change)):
            prototypes.save(folder.prototypes)
        seen.save(folder)
        _hand_on(files, folder, change, manifest)
        folder.describe(files.cfg, manifest.class_names, manifest.steps, manifest.thresholds)

    moves = [
        {"name": name, "index": index}
        | {"new_name": None if new is None else change.after[new], "new_index": new}
        for index, (name, new) in enumerate(zip(change.before, change.new_indices, strict=True))
    ]
    return {"folder": str(folder.path), "class_names": change.after, "moves": moves}


def _require_empty(folder: Path) -> None:
    if folder.is_file() or any(folder.glob("[!.]*")):
        raise InputError(f"{folder} already holds other files. Choose a new or empty folder.")


def _hand_on(files: ModelFiles, folder: ModelFolder, change: ClassEdit, manifest: Manifest) -> None:
    """Give the new folder what still holds of the original's scores and of its method's memory."""
    if (original := ModelFolder.of(files.cfg.MODEL.WEIGHTS)) is None:
        return
    if original.method_memory.is_file() and change.changes_weights:
        message = "%s is left behind, as only its method knows how it depends on the classes."
        logger.warning(message, original.method_memory)
    elif original.method_memory.is_file():
        write_bytes(folder.method_memory, original.method_memory.read_bytes())
    lineage, earlier = inherit(original.path)
    stored = dict(
        zip(change.before, original.class_names, strict=True)
    )  # --class-names may differ.
    names = {stored[name]: new for name, new in change.kept.items()}
    Results(
        method=manifest.steps[-1]["method"],
        seed=manifest.steps[-1].get("seed"),
        class_names=change.after,
        steps=[],
        lineage=[*lineage, model_id(folder.weights)],
        history=[with_classes(step, names, manifest) for step in earlier],
    ).save(folder.path / "results.json")
