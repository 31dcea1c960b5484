"""Reads chosen examples into a batch of a fixed size, padded with zeros and masked."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxdp.errors import InputError

Batch: TypeAlias = tuple[Any, np.ndarray]  # the examples, and the mask of the real ones
Reader: TypeAlias = Callable[[np.ndarray, int], Batch]  # from indices and a number of rows


def open_reader(data: Any, num_examples: int) -> Reader:
    """A reader of `data`: a pytree of arrays with one row per example, or an indexable source."""
    leaves = jax.tree.leaves(data) if not _is_record_list(data, num_examples) else []
    if leaves and all(isinstance(leaf, np.ndarray | jax.Array) and leaf.ndim > 0 for leaf in leaves):
        lengths = {len(leaf) for leaf in leaves}
        read = functools.partial(_read_columns, jax.tree.map(_on_host, data))
    elif hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, Mapping | str):
        lengths = {len(data)}
        read = functools.partial(_read_records, data)
    else:
        raise InputError(
            f"Cannot sample from a {type(data).__name__}: an iterator or loader has its own order, which the "
            "accounting does not cover. Pass arrays, or a source of single examples with __len__ and __getitem__."
        )
    if lengths != {num_examples}:
        found = " and ".join(f"{length:,}" for length in sorted(lengths))
        raise InputError(f"The data has {found} rows, not {num_examples:,}. Set num_examples to the data's length.")
    return lambda indices, rows: (read(indices, rows), np.arange(rows) < len(indices))


def _is_record_list(data: Any, num_examples: int) -> bool:
    return isinstance(data, list) and len(data) == num_examples


def _is_key(array: Any) -> bool:
    return isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _on_host(array: Any) -> Any:
    return array if _is_key(array) else np.asarray(array)


def _read_columns(columns: Any, indices: np.ndarray, rows: int) -> Any:
    def read(column: Any) -> Any:
        if _is_key(column):
            words = read(np.asarray(jax.random.key_data(column)))
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(column))
        batch = np.zeros((rows, *column.shape[1:]), column.dtype)
        batch[: len(indices)] = column[indices]
        return batch

    return jax.tree.map(read, columns)


def _read_records(source: Any, indices: np.ndarray, rows: int) -> Any:
    # An empty batch still needs the shapes, so it reads one record and keeps none of it.
    records = [source[index] for index in indices.tolist() or [0]]
    try:
        columns = jax.tree.map(lambda *values: np.stack(values), *records)
    except ValueError as error:
        raise InputError(f"The examples differ in shape or structure ({error}). Pad them to one shape.") from error
    return _read_columns(columns, np.arange(len(indices)), rows)
