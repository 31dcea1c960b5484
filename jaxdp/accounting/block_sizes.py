"""Block sizes, as the shuffle and its accountant both read them."""

from typing import Any

import jax

from jaxdp.errors import InputError, require_count


def spread_block_sizes(block_sizes: Any, tensors: Any) -> Any:
    """One block size for each leaf of `tensors`, from one for all or one for each subtree."""
    for size in jax.tree.leaves(block_sizes):
        require_count(1, block_size=size)
    try:
        return jax.tree.map(int, jax.tree.broadcast(block_sizes, tensors))
    except ValueError as error:
        raise InputError(
            "block_sizes is not shaped like the parameters. Give one int, or one for each."
        ) from error
