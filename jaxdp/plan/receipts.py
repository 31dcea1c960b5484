"""What each update leaves in the optimizer's state, for the plan to check on the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.devices.mesh import replicated
from jaxdp.gradients.per_example import PerExampleGrads, count_unmasked, provenance_of
from jaxdp.gradients.provenance import MARKED_ARRAYS, digest, glance, scramble
from jaxdp.transforms.noise import NoiseState


class Usage(NamedTuple):
    """What went into a clipped sum, as uint32 words."""

    rows: jax.Array
    digest: jax.Array
    marks: jax.Array
    shares_batch: jax.Array
    shared_shapes: jax.Array

    def plus(self, other: "Usage") -> "Usage":
        total: Usage = jax.tree.map(jnp.add, self, other)
        return total._replace(shared_shapes=jnp.maximum(self.shared_shapes, other.shared_shapes))


class Receipt(NamedTuple):
    """Of a state's last update.

    Totals cover its earlier ones, which the host does not see if they ran in a `scan`.
    """

    key: Any  # the checksum of the plan's key
    serial: Any  # tells apart the plans of one seed
    stream: Any  # names the noise's key
    position: Any  # how many draws of that noise have been made
    shared_shapes: Any
    updates: Any  # this and the next four are totals
    total_rows: Any
    digest: Any
    repeats: Any  # of one batch, in successive updates
    shared_batches: Any
    marks: Any


_SCALARS = len(Receipt._fields) - 1
WORDS = _SCALARS + 2 * MARKED_ARRAYS + 1


def usage(grads: PerExampleGrads, total: Any) -> Usage:
    """`total` is their clipped sum.

    The digest tells it from other sums, since the norms follow all of it.
    """
    source, rows = provenance_of(grads), count_unmasked(grads).astype(jnp.uint32)
    found = digest([grads.norm_bounds()]) + scramble(glance(total) + rows) + source.weights
    found += source.marks.sum(dtype=jnp.uint32)
    words = (
        count_unmasked(grads) - source.public_rows,
        found,
        source.marks,
        source.shares_batch,
        source.shared_shapes,
    )
    return Usage(*(jnp.asarray(word).astype(jnp.uint32) for word in words))


def blank(serial: int) -> jax.Array:
    return jnp.asarray(np.array([0, serial, *[0] * (WORDS - 2)], np.uint32))


@jax.jit
def _following(words: jax.Array, used: Usage, noise: NoiseState, key: jax.Array) -> jax.Array:
    stream = scramble(scramble(noise.key[0]) + noise.key[1])
    last = _unpacked(words)
    serial, last = last.serial, _unpacked(jnp.where(last.stream == stream, words, 0))
    is_repeat = (used.marks.ravel() == last.marks).all() & used.marks.any()
    totals = last.updates + 1, last.total_rows + used.rows, scramble(last.digest) + used.digest
    faults = last.repeats + is_repeat, last.shared_batches + used.shares_batch
    scalars = key, serial, stream, noise.count, used.shared_shapes, *totals, *faults
    body = jnp.concatenate(
        [jnp.stack([word.astype(jnp.uint32) for word in scalars]), used.marks.ravel()]
    )
    return jnp.append(body, ~body.sum(dtype=jnp.uint32))


def following(words: jax.Array | None, used: Usage, noise: NoiseState, key: jax.Array) -> jax.Array:
    """The receipt after `words`, for an update that left the noise at `noise`.

    A state of format 1 has none.
    """
    return replicated(_following(blank(0) if words is None else words, used, noise, key))


def read(words: Sequence[int]) -> Receipt | None:
    """None if no update wrote these words."""
    is_whole = len(words) == WORDS and sum(words) % 2**32 == 2**32 - 1
    return _unpacked(tuple(words)) if is_whole else None


def serial_of(words: Sequence[int]) -> int:
    """Of a receipt, or of a blank."""
    return int(_unpacked(words).serial)


def _unpacked(words: Any) -> Receipt:
    return Receipt(*(words[place] for place in range(_SCALARS)), words[_SCALARS : WORDS - 1])  # type: ignore[call-arg]
