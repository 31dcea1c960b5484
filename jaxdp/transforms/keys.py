"""Secret keys for noise and sampling, held as uint32 words so that they serialise: two, or eight if
secure.
"""

import dataclasses
import enum
import hmac
import numbers
import secrets
from collections.abc import Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxdp.devices.hosts import agreed
from jaxdp.errors import InputError, spelt
from jaxdp.transforms.chacha import KEY_WORDS
from jaxdp.transforms.gaussian import subkey

_OF_STREAMS = 3  # a purpose for `subkey`


@dataclasses.dataclass(frozen=True)
class Secret:
    """256 bits from the operating system.

    A run that keeps them can be resumed, and nobody can guess them.
    """

    material: bytes = dataclasses.field(repr=False)

    @classmethod
    def new(cls) -> "Secret":
        return cls(_fresh_words(KEY_WORDS).tobytes())


@dataclasses.dataclass(frozen=True, eq=False)
class Secure:
    """Marks a key, or the lack of one, whose noise and samples must come from ChaCha."""

    source: "Key | None"


Key: TypeAlias = jax.Array | np.ndarray | int | Secret | Secure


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
    STUDY = 0xD900000C
    CENSUS = 0xD9000020
    EVALUATION = 0xD9000021


def secured(key: Key | None, secure: bool) -> Key | None:
    return Secure(key) if secure and not isinstance(key, Secure) else key


def is_seeded(key: Key | None) -> bool:
    """Whether the user chose it."""
    return (
        is_seeded(key.source)
        if isinstance(key, Secure)
        else not (key is None or isinstance(key, Secret))
    )


def stream_key(key: Key | None, stream: Stream) -> jax.Array:
    """Two words for `stream`, derived from a JAX key or a seed, or else from the first process's
    operating system.
    """
    if key is None:
        return jnp.asarray(_fresh_words(2))
    if isinstance(key, Secure):
        return stream_key(key.source, stream)
    if isinstance(key, Secret):
        return jnp.asarray(_derived(key, stream)[:2])
    if _is_whole(key):
        return subkey(jnp.asarray(key), np.uint32(stream), _OF_STREAMS)[:2]
    if isinstance(key, numbers.Integral):
        if not 0 <= int(key) < 2**64:
            raise InputError(
                f"{spelt('seed')}={key} is out of range. Use a whole number from 0 to 2**64 - 1."
            )
        # jax.random.key would keep only the low 32 bits.
        key = jax.random.wrap_key_data(
            np.array(divmod(int(key), 2**32), np.uint32), impl="threefry2x32"
        )
    elif jnp.issubdtype(jnp.asarray(key).dtype, jnp.integer) and jnp.ndim(key) == 0:
        key = jax.random.key(key)
    return jax.random.bits(jax.random.fold_in(key, np.uint32(stream)), (2,), jnp.uint32)


def guarded_key(key: Key | None, stream: Stream) -> jax.Array:
    """For a stream that the guarantee rests on: eight words if the key is secure."""
    if not isinstance(key, Secure):
        return stream_key(key, stream)
    if key.source is None or isinstance(key.source, Secret):
        return jnp.asarray(_derived(key.source or Secret.new(), stream))
    if _is_whole(key.source):
        return subkey(jnp.asarray(key.source), np.uint32(stream), _OF_STREAMS)
    # A seed has no more secrecy to give.
    return jnp.resize(stream_key(key.source, stream), (KEY_WORDS,))


def sampling_key(key: Key | None) -> tuple[int, ...]:
    """The sampling stream's key, as the plain numbers that a sampler holds."""
    return tuple(guarded_key(key, Stream.SAMPLING).tolist())


def host_generator(key: Key | None, stream: Stream = Stream.HOST) -> np.random.Generator:
    words = guarded_key(key, stream).tolist()
    return np.random.default_rng(words) if len(words) == 2 else generator_at(words, 0)


def generator_at(words: Sequence[int], position: int) -> np.random.Generator:
    """A counter-based generator's stream at `position`, which overlaps no other position's."""
    if len(words) == 2:
        return np.random.Generator(
            np.random.Philox(key=np.array(words, np.uint64), counter=[0, 0, 0, position])
        )
    import randomgen  # not on a bare accelerator image, where the transforms must import

    key = int.from_bytes(np.array(words, "<u4").tobytes(), "little")
    # It counts in words.
    return np.random.Generator(randomgen.ChaCha(key=key, counter=position << 68, rounds=20))


def client_keys(key: Key | None, count: int) -> list[Key | None]:
    random = host_generator(key, Stream.CLIENTS)
    return [
        secured(Secret(random.bytes(4 * KEY_WORDS)), isinstance(key, Secure)) for _ in range(count)
    ]


def _is_whole(key: Key) -> bool:
    """Whether it is eight words, all of which a secure stream keeps."""
    return (
        isinstance(key, jax.Array | np.ndarray)
        and key.shape == (KEY_WORDS,)
        and key.dtype == np.uint32
    )


def _derived(secret: Secret, stream: Stream) -> np.ndarray:
    return np.frombuffer(hmac.digest(secret.material, stream.to_bytes(4), "sha256"), "<u4")


def _fresh_words(count: int) -> np.ndarray:
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        is_tracing = current != get_opaque_trace_state()
    if is_tracing:
        raise InputError(
            "A key drawn under jit, vmap or scan would be reused by every call. "
            "Call init outside the transformation, or pass a fresh secret key= into it."
        )
    return agreed(np.frombuffer(secrets.token_bytes(4 * count), np.uint32))
