"""Importing this module registers ilod's model, methods and dataset splits with Detectron2."""

from detectron2.config import CfgNode
from detectron2.utils.file_io import PathManager
from iopath.common.file_io import g_pathmgr

from . import methods  # noqa: F401
from .config.defaults import add_ilod_keys
from .data.catalog import register_builtin_splits
from .modeling import meta_arch, vit  # noqa: F401

__all__ = ["add_ilod_config"]

# iopath 0.1.9 otherwise logs a traceback about its telemetry when the first file is opened.
for manager in PathManager, g_pathmgr:
    manager.set_logging(False)
register_builtin_splits()


def add_ilod_config(cfg: CfgNode) -> None:
    """Add ilod's keys to a Detectron2 config, with those of every registered method and module.

    The built-in splits are registered again too, so that they follow DETECTRON2_DATASETS.
    """
    add_ilod_keys(cfg)
    register_builtin_splits()
