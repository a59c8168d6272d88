"""A fingerprint of what a method computes, which comments, docstrings and layout do not change."""

import ast
import dis
import hashlib
import inspect
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

__all__ = ["code_digest"]

_OWN_CODE = "ilod.methods", "ilod.losses"
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def code_digest(method: type) -> str:
    """Hash a method's classes, and the functions and constants that they refer to.

    It follows references into the method's own package, into ilod's methods and losses, and into
    any code that is not installed as a library. The live objects are read, so a method from a
    notebook needs no source file.

    Returns:
        Twelve hexadecimal digits.
    """
    parts = _CodeReader(method.__module__.partition(".")[0]).read(method)
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:12]


class _CodeReader:
    def __init__(self, package: str) -> None:
        self.package = package
        self.visited: set[int] = set()

    def read(self, value: Any) -> Iterator[str]:
        """Yield strings that describe a constant, a function or a class, and nothing for others."""
        if value is None or isinstance(value, bool | int | float | str | bytes):
            yield repr(value)
        elif isinstance(value, set | frozenset):
            yield from sorted(part for item in value for part in self.read(item))
        elif isinstance(value, property):
            yield from self.read(value.fget)
        elif isinstance(value, staticmethod | classmethod):
            yield from self.read(value.__func__)
        elif isinstance(value, FunctionType) and id(value) in self.visited:
            yield value.__qualname__
        elif isinstance(value, tuple) or (id(value) not in self.visited):
            self.visited.add(id(value))
            if isinstance(value, list | tuple):
                yield from (part for item in value for part in self.read(item))
            elif isinstance(value, dict):
                for key, item in value.items():
                    if parts := [] if isinstance(item, type) else list(self.read(item)):
                        yield from (*self.read(key), *parts)  # A registry of classes says nothing.
            elif isinstance(value, type) and self._follows(value.__module__):
                for name, member in vars(value).items():
                    if not name.startswith("__") or isinstance(member, FunctionType):
                        yield from (name, *self.read(member))
                yield from self.read(value.__bases__)
            elif callable(value) and isinstance(function := inspect.unwrap(value), FunctionType):
                yield from self._function(function)

    def _function(self, function: FunctionType) -> Iterator[str]:
        if not self._follows(function.__module__ or ""):
            return
        instructions = list(_instructions(function.__code__))
        yield _source(function) or repr(instructions)
        yield from self.read((function.__defaults__, *(function.__kwdefaults__ or {}).values()))
        yield from self.read(tuple(inspect.getclosurevars(function).nonlocals.values()))
        value = None
        for operation, name in instructions:
            if operation == "LOAD_GLOBAL":
                value = function.__globals__.get(name)
            elif isinstance(value, ModuleType) and operation in ("LOAD_ATTR", "LOAD_METHOD"):
                value = vars(value).get(name) if self._follows(value.__name__) else None
            else:
                value = None
            if value is not None:
                yield from self.read(value)

    def _follows(self, module: str) -> bool:
        package = module.partition(".")[0]
        if package in ("ilod", "torch", "detectron2") or package in sys.stdlib_module_names:
            return module.startswith(_OWN_CODE) or module == "builtins" == self.package
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        return package == self.package or not file.startswith(_LIBRARIES)


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    for instruction in dis.get_instructions(code):
        if isinstance(value := instruction.argval, CodeType):
            yield from _instructions(value)
        elif instruction.opname != "NOP":
            is_set = isinstance(value, frozenset)  # Its order differs between processes.
            yield instruction.opname, sorted(map(repr, value)) if is_set else value


def _source(function: FunctionType) -> str | None:
    """Return the source without docstrings and annotations, which outlasts a Python upgrade."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            node.body, node.returns = node.body[ast.get_docstring(node) is not None :], None
        elif isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(tree)
