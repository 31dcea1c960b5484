"""Loads a package's public names on first use, from the imports in its `__init__.pyi`.

So the gradient engine and the transforms need only jax and optax, and `--help` needs neither.
"""

import ast
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any


def from_stub(
    package: str, file: str
) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """Returns the package's `__getattr__`, `__dir__` and `__all__`."""
    modules = {
        alias.name: str(statement.module)
        for statement in ast.parse(Path(file).with_suffix(".pyi").read_bytes()).body
        if isinstance(statement, ast.ImportFrom)
        for alias in statement.names
    }

    def load(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module '{package}' has no attribute '{name}'")
        if modules[name] == package:  # a subpackage
            return importlib.import_module(f"{package}.{name}")
        return getattr(importlib.import_module(modules[name]), name)

    return load, lambda: sorted(modules), sorted(modules)
