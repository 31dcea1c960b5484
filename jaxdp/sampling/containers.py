"""Turns the containers that people keep data in into pytrees of arrays, with a row an example."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from scipy import sparse

from jaxdp.data.disk import DiskColumn
from jaxdp.errors import InputError


def as_pytree(data: Any) -> Any:
    """A table or a mapping becomes a dict, and a table's column an array. The rest stays as it is.

    pandas, Arrow and Polars are known by their methods, so that none has to be installed.
    """
    return jax.tree.map(_converted, data, is_leaf=lambda node: isinstance(node, list))


def _converted(node: Any) -> Any:
    if sparse.issparse(node):
        # Only a batch's rows are ever dense.
        rows = node.tocsr()
        return DiskColumn(lambda chosen: rows[chosen].toarray(), rows.shape, rows.dtype)
    if isinstance(node, Mapping):
        return as_pytree(dict(node))
    if not (hasattr(node, "to_numpy") or hasattr(node, "__arrow_c_stream__")):
        return node
    # On the type, because a pandas Series answers to the labels of its rows.
    if not hasattr(type(node), "columns"):
        return _numbers("A column", node)
    names = list(node.column_names if hasattr(type(node), "column_names") else node.columns)
    if len(set(names)) < len(names):
        raise InputError("The table has two columns of one name. Rename one.")
    return {name: _numbers(f"The column {name!r}", node[name]) for name in names}


def _numbers(source: str, column: Any) -> np.ndarray:
    values = np.asarray(column)
    # A cell may hold a list, such as a row's tokens.
    if values.dtype == object and len({np.shape(cell) for cell in values}) == 1:
        values = np.array(values.tolist())
    if values.dtype.kind not in "biufc":
        raise InputError(
            f"{source} holds more than numbers, or lists of several lengths. "
            "Encode it as numbers of one shape, or drop it."
        )
    return values
