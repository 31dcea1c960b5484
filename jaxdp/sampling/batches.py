"""Reads chosen examples into a batch of a fixed size, padded with zeros and masked."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.data.disk import DiskColumn
from jaxdp.errors import InputError
from jaxdp.gradients.provenance import host_marks
from jaxdp.sampling.containers import as_pytree
from jaxdp.sampling.rows import gather, is_key
from jaxdp.sampling.shares import over_mesh

Batch: TypeAlias = tuple[Any, Any]  # the examples, and the mask of the real ones
Reader: TypeAlias = Callable[[np.ndarray, int], Any]  # from indices and a number of rows


@dataclasses.dataclass(frozen=True)
class Marks:
    """What a plan knows a batch's arrays by. It is no array, so it stays on the host."""

    words: np.ndarray


def open_reader(data: Any, num_examples: int) -> Reader:
    """A reader of `data`: a pytree of arrays with one row per example, or an indexable source."""
    return open_data(data, num_examples)[0]


def open_data(data: Any, num_examples: int | None, marked: bool = False) -> tuple[Reader, int]:
    """`open_reader`, with the data's length. Without `num_examples`, any length will do.

    A `marked` reader gives the batch's `Marks` after its mask.
    """
    data = as_pytree(data)
    columns = _as_columns(data, num_examples)
    if columns is not None:
        lengths = {len(column) for column in jax.tree.leaves(columns)}
        read = functools.partial(_read_columns, columns)
    elif (
        hasattr(data, "__len__")
        and hasattr(data, "__getitem__")
        and not isinstance(data, Mapping | str)
    ):
        lengths = {len(data)}
        read = functools.partial(_read_records, data)
    else:
        raise InputError(
            f"Cannot sample from a {type(data).__name__}: an iterator or loader has its own "
            "order, which the "
            "accounting does not cover. "
            "Pass arrays, or a source of single examples with __len__ and __getitem__."
        )
    found = " and ".join(f"{length:,}" for length in sorted(lengths))
    if num_examples is None and (len(lengths) > 1 or lengths == {0}):
        raise InputError(
            f"The data has {found} rows. "
            "Give one or more examples, with a row for each in every array."
        )
    if num_examples is not None and lengths != {num_examples}:
        if columns is None and isinstance(data, tuple):
            raise InputError(
                f"The data is a tuple of {found} items. Make each column an array, with np.asarray."
            )
        raise InputError(
            f"The data has {found} rows, not {num_examples:,}. "
            "Set num_examples to the data's length."
        )

    def read_masked(indices: np.ndarray, rows: int) -> tuple[Any, ...]:
        batch, mask = read(indices, rows), np.arange(rows) < len(indices)
        # A host of several holds only its own rows, which mark nothing.
        return (
            (batch, mask, Marks(host_marks(batch if jax.process_count() == 1 else ())))
            if marked
            else (batch, mask)
        )

    return over_mesh(read_masked), lengths.pop()


def _as_columns(data: Any, num_examples: int | None) -> Any:
    """`data` as a pytree of host arrays, or None if it is not made of columns."""
    if (
        num_examples is None
        and isinstance(data, list)
        and data
        and isinstance(data[0], np.ndarray | jax.Array)
    ):
        raise InputError(
            "A list of arrays could be examples or columns. "
            "Stack examples, or give columns as a tuple."
        )
    if isinstance(data, Iterator) or (isinstance(data, list) and num_examples in (None, len(data))):
        return None
    leaves = jax.tree.leaves(data, is_leaf=_is_number_list)
    if not leaves or not all(
        isinstance(x, np.ndarray | jax.Array | list | DiskColumn) and np.ndim(x) for x in leaves
    ):
        return None
    return jax.tree.map(
        lambda x: x if is_key(x) or isinstance(x, DiskColumn) else np.asarray(x),
        data,
        is_leaf=_is_number_list,
    )


def _is_number_list(node: Any) -> bool:
    """A list of numbers, however nested, is one array and not a pytree of scalars."""
    return (
        isinstance(node, list) and bool(node) and (np.isscalar(node[0]) or _is_number_list(node[0]))
    )


def _read_columns(columns: Any, indices: np.ndarray, rows: int) -> Any:
    padded = np.zeros(rows, int)
    padded[: len(indices)] = indices

    def read(column: Any) -> Any:
        if isinstance(column, DiskColumn):
            return np.pad(
                column[indices], [(0, rows - len(indices))] + [(0, 0)] * (column.ndim - 1)
            )
        if is_key(column):
            words = read(np.asarray(jax.random.key_data(column)))
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(column))
        batch = gather(column, padded)
        batch[len(indices) :] = np.zeros((), column.dtype)
        return batch

    return jax.tree.map(read, columns)


def _read_records(source: Any, indices: np.ndarray, rows: int) -> Any:
    # An empty batch still needs the shapes, so it reads one record and keeps none of it.
    wanted = indices.tolist() or [0]
    records = (
        source.__getitems__(wanted)
        if hasattr(source, "__getitems__")
        else [source[index] for index in wanted]
    )
    try:
        columns = jax.tree.map(
            lambda *xs: (jnp.stack if is_key(xs[0]) else np.stack)(xs),
            *as_pytree(tuple(records)),
            is_leaf=_is_number_list,
        )
    except ValueError as error:
        raise InputError(
            f"The examples differ in shape or structure ({error}). Pad them to one shape."
        ) from error
    return _read_columns(columns, np.arange(len(indices)), rows)
