"""One training: its trainer, solver, checkpoints, hooks and processes."""

from .. import registration  # noqa: F401
