"""Secret keys for noise and sampling, held as two uint32 words so that they serialise."""

import enum
import numbers
import secrets
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxdp.devices.hosts import agreed
from jaxdp.errors import InputError

Key: TypeAlias = jax.Array | np.ndarray | int


class Stream(enum.IntEnum):
    """Uses of one key that must be independent. Values are far from any that `split` folds in."""

    NOISE = 0xD9000001
    SAMPLING = 0xD9000002
    MODEL = 0xD9000003
    SHUFFLE = 0xD9000004
    HOST = 0xD9000005
    USERS = 0xD9000006
    CLIENTS = 0xD9000007
    STATISTICS = 0xD9000008
    VIEWS = 0xD9000009
    SEARCH = 0xD900000A
    FAKES = 0xD900000B


def stream_key(key: Key | None, stream: Stream) -> jax.Array:
    """The key of `stream`, derived from a JAX key or a seed, or else from the first process's operating system."""
    if key is None:
        if _is_tracing():
            raise InputError(
                "A key drawn under jit, vmap or scan would be reused by every call. "
                "Call init outside the transformation, or pass a fresh secret key= into it."
            )
        return jnp.asarray(agreed(np.frombuffer(secrets.token_bytes(8), np.uint32)))
    if isinstance(key, numbers.Integral):
        if not 0 <= int(key) < 2**64:
            raise InputError(f"The seed {key} is out of range. Use a whole number from 0 to 2**64 - 1.")
        # jax.random.key would keep only the low 32 bits.
        key = jax.random.wrap_key_data(np.array(divmod(int(key), 2**32), np.uint32), impl="threefry2x32")
    elif jnp.issubdtype(jnp.asarray(key).dtype, jnp.integer) and jnp.ndim(key) == 0:
        key = jax.random.key(key)
    return jax.random.bits(jax.random.fold_in(key, np.uint32(stream)), (2,), jnp.uint32)


def sampling_key(key: Key | None) -> tuple[int, ...]:
    """The sampling stream's key, as the plain numbers that a sampler holds."""
    return tuple(stream_key(key, Stream.SAMPLING).tolist())


def host_generator(key: Key | None, stream: Stream = Stream.HOST) -> np.random.Generator:
    return np.random.default_rng(stream_key(key, stream).tolist())


def client_keys(key: Key | None, count: int) -> list[jax.Array]:
    root = jax.random.wrap_key_data(stream_key(key, Stream.CLIENTS), impl="threefry2x32")
    return list(jax.random.split(root, count))


def _is_tracing() -> bool:
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(current != get_opaque_trace_state())
