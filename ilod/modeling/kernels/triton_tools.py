"""Letting conda-forge's Triton find its tools when the environment has not been activated."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

__all__ = ["locate_triton_tools"]

# Triton 3.6 asks for a second assembler on Blackwell cards, which conda-forge's one also serves.
_TOOLS = {
    "TRITON_PTXAS_PATH": "bin/ptxas",
    "TRITON_PTXAS_BLACKWELL_PATH": "bin/ptxas",
    "TRITON_CUOBJDUMP_PATH": "bin/cuobjdump",
    "TRITON_CUDART_PATH": "targets/*/include",
    "CC": "bin/gcc",
}


def locate_triton_tools() -> None:
    """Point Triton's environment variables, where they are unset, at the tools beside Python.

    conda-forge's Triton looks on PATH for an assembler and a C compiler, which are there only in an
    activated environment. PyPI's Triton brings its own assembler, and is left alone.
    """
    spec = find_spec("triton")
    if spec is None or (Path(spec.origin or "").parent / "backends/nvidia/bin/ptxas").exists():
        return
    for variable, pattern in _TOOLS.items():
        for prefix in sys.prefix, sys.base_prefix:
            for path in Path(prefix).glob(pattern):
                os.environ.setdefault(variable, str(path))
