"""Turns a reader of one host's rows into a reader of the global batch, split over the mesh."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxdp.devices.mesh import padded_rows, refuse_explicit_axes, row_axes
from jaxdp.errors import InputError
from jaxdp.sampling.rows import is_key


def over_mesh(read: Callable[[np.ndarray, int], Any]) -> Callable[[np.ndarray, int], Any]:
    """Guarantee: each drawn example is in one row of the global batch, and only the hosts of that
    row read it.
    """
    refuse_explicit_axes()
    if not row_axes():
        if jax.process_count() > 1:
            raise InputError(
                "With several processes and no mesh, each would train on the same examples, and "
                "count them again. "
                "Call jax.set_mesh(jaxdp.make_mesh()) first."
            )
        return read
    sharding = NamedSharding(jax.sharding.get_mesh(), PartitionSpec(row_axes()))
    parts = padded_rows(1)

    def read_share(indices: np.ndarray, rows: int) -> Any:
        rows += -rows % parts
        places = sharding.addressable_devices_indices_map((rows,)).values()
        own = np.unique([np.arange(rows)[place] for place in places])

        def spread(column: Any) -> Any:
            if not hasattr(column, "shape"):
                return column
            if is_key(column):
                words = spread(np.asarray(jax.random.key_data(column)))
                return jax.random.wrap_key_data(words, impl=jax.random.key_impl(column))
            return jax.make_array_from_process_local_data(
                sharding, column, (rows, *column.shape[1:])
            )

        return jax.tree.map(spread, read(indices[own[own < len(indices)]], len(own)))

    return read_share
