"""Private training at the price of ordinary training, on any JAX model.

Names load on first use, so that the gradient engine and the transforms need only jax and optax,
and the command line's help needs neither.
"""

import ast
import importlib
from pathlib import Path
from typing import Any

__version__ = "0.1.0"

# Each public name's module, from the imports in __init__.pyi.
_MODULES = {
    alias.name: str(statement.module)
    for statement in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, ast.ImportFrom)
    for alias in statement.names
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'jaxdp' has no attribute '{name}'")
    if _MODULES[name] == __name__:  # a subpackage
        return importlib.import_module(f"{__name__}.{name}")
    globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
