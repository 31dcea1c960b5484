"""Secure aggregation (Bonawitz et al. 2017), with masks between neighbours on a random ring (Bell
et al. 2020).

Each client adds a mask of its own, and one that cancels for each neighbour. The server learns the
survivors' own masks and the dropped clients' keys, never both for one client, and so only the sum.
"""

import hashlib
import math
from typing import NamedTuple

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats

from jaxdp.federated import shamir

_MOST_HOLDERS = 128  # of shares, so that a client's traffic does not grow with the cohort
_RING_FAILURE = 2.0**-40


class Layout(NamedTuple):
    """The public terms of a round.

    Clients are numbered in a random order, which is their place on the ring.
    """

    size: int
    length: int
    bits: int
    threshold: int  # with fewer survivors, the round is aborted
    colluders: int = 0

    @property
    def holders(self) -> int:
        return min(self.size, _MOST_HOLDERS)

    @property
    def shares_needed(self) -> int:
        return min(self.threshold, self.holders // 2 + 1)

    @property
    def bytes_sent(self) -> int:
        """By a client that also holds shares: its public key, its shares, its vector, and the
        shares it reveals.
        """
        return (
            32
            + shamir.SHARE_BYTES * (2 * self.holders + self.size)
            + math.ceil(self.length * self.bits / 8)
        )

    @property
    def failure(self) -> float:
        """The chance that the server can learn more than the sum: the ring is cut, or colluders
        hold enough shares.
        """
        cut = _RING_FAILURE if self._reach < self.size // 2 else 0.0
        return cut + float(
            stats.hypergeom.sf(self.shares_needed - 1, self.size, self.colluders, self.holders)
        )

    def neighbours(self, client: int) -> set[int]:
        reach = self._reach
        return {(client + step) % self.size for step in range(-reach, reach + 1)} - {client}

    @property
    def _reach(self) -> int:
        """It takes two gaps this wide to cut the honest survivors in two."""
        gone = max(1 - (self.threshold - self.colluders) / self.size, 0.1)
        return min(
            math.ceil(math.log(self.size / math.sqrt(_RING_FAILURE)) / -math.log(gone)),
            self.size // 2,
        )


class Revealed(NamedTuple):
    """All that the server learns besides the masked vectors."""

    public_keys: list[X25519PublicKey]
    holders: np.ndarray
    shares: np.ndarray  # of each survivor's own mask, and each dropped client's key


class Cohort:
    """The clients' side of a round, with their secrets."""

    def __init__(self, layout: Layout, random: np.random.Generator) -> None:
        self._layout = layout
        self._secrets = random.integers(2**16, size=(layout.size, 2, 16), dtype=np.uint16)
        self._keys = [
            X25519PrivateKey.from_private_bytes(key.tobytes()) for key, _ in self._secrets
        ]
        self._public_keys = [key.public_key() for key in self._keys]
        self._shares = shamir.split(self._secrets, layout.holders, layout.shares_needed, random)

    def mask(self, client: int, values: np.ndarray) -> np.ndarray:
        """What a client sends for its integers."""
        layout, key = self._layout, self._keys[client]
        masked = values.astype(np.uint32) + _expand(self._secrets[client, 1].tobytes(), layout)
        return _wrap(
            masked + _pairwise(client, key, layout.neighbours(client), self._public_keys, layout),
            layout,
        )

    def reveal(self, survived: np.ndarray) -> Revealed | None:
        """None if too few survived: the clients then keep their shares, and the round is
        aborted.
        """
        layout = self._layout
        holders = np.flatnonzero(survived[: layout.holders])[: layout.shares_needed]
        if survived.sum() < layout.threshold or len(holders) < layout.shares_needed:
            return None
        return Revealed(
            self._public_keys,
            holders,
            self._shares[holders][:, range(layout.size), survived.astype(int)],
        )


def unmask(
    total: np.ndarray, survived: np.ndarray, revealed: Revealed, layout: Layout
) -> np.ndarray:
    """The server's side: from the sum of the masked vectors to that of the integers, as signed
    numbers.
    """
    total = total.astype(np.uint32)
    for client, secret in enumerate(shamir.combine(revealed.holders, revealed.shares)):
        if survived[client]:
            total -= _expand(secret.tobytes(), layout)
        else:  # its masks would have cancelled its neighbours'
            key = X25519PrivateKey.from_private_bytes(secret.tobytes())
            waiting = {other for other in layout.neighbours(client) if survived[other]}
            total += _pairwise(client, key, waiting, revealed.public_keys, layout)
    half = 2 ** (layout.bits - 1)
    return _wrap(total + np.uint32(half), layout).astype(np.int64) - half


def _pairwise(
    client: int,
    key: X25519PrivateKey,
    others: set[int],
    public_keys: list[X25519PublicKey],
    layout: Layout,
) -> np.ndarray:
    total = np.zeros(layout.length, np.uint32)
    for other in others:
        combine = np.add if client < other else np.subtract
        combine(total, _expand(key.exchange(public_keys[other]), layout), out=total)
    return total


def _expand(secret: bytes, layout: Layout) -> np.ndarray:
    stream = Cipher(
        algorithms.AES(hashlib.sha256(secret).digest()), modes.CTR(bytes(16))
    ).encryptor()
    return np.frombuffer(stream.update(bytes(4 * layout.length)), np.uint32)


def _wrap(values: np.ndarray, layout: Layout) -> np.ndarray:
    return values & np.uint32(2**layout.bits - 1)
