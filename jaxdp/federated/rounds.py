"""Synchronous rounds: FedSGD and FedAvg (McMahan et al. 2017), under each protection."""

import collections
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from numpy.typing import ArrayLike

from jaxdp.accounting.guarantee import Guarantee
from jaxdp.devices.mesh import padded_rows, row_axes, shard_parameters, split_rows
from jaxdp.federated import encoding, local, secure_sum
from jaxdp.federated.settings import Federation
from jaxdp.federated.terms import Terms
from jaxdp.gradients.analysis import Loss
from jaxdp.gradients.chunking import working_elements
from jaxdp.sampling.clients import Clients
from jaxdp.transforms.chacha import KEY_WORDS
from jaxdp.transforms.keys import Key, host_generator, is_seeded, sampling_key, secured
from jaxdp.transforms.noise import add_gaussian_noise

_ROWS_AT_ONCE = 4096

Listener = Callable[[int, Any], None]


class Round(NamedTuple):
    """A round as the simulator knows it. Only `params` is covered by a guarantee."""

    number: int
    params: Any
    total: Any  # the sum that the server saw, or None if the round was aborted
    rows: dict[int, np.ndarray]  # what each client that reported had trained on


class Federated(NamedTuple):
    params: Any
    guarantee: Guarantee | None


class Simulation:
    """A federated run whose settings have all been checked. `count` and `dealt` are as for `Terms`."""

    def __init__(
        self,
        loss: Loss,
        params: Any,
        clients: Clients,
        settings: Federation,
        key: Key | None = None,
        count: int | None = None,
        dealt: bool = False,
    ) -> None:
        self._count = count or len(clients)
        self.settings = settings = settings.resolve(self._count)
        key = secured(key, settings.secure)
        self._params, self._clients, self._key, self._random = params, clients, key, host_generator(key)
        self._length = optax.tree.size(params)
        self.terms = Terms(settings, clients.sizes, self._length, sampling_key(key), is_seeded(key), count, dealt)
        self._pace = local.choose_pace(loss, params, clients.example())
        given = loss, settings, self.terms.noise_multiplier, local.Pace.VECTORISED if row_axes() else self._pace
        total, messages = local.make_sum(*given), local.make_messages(*given)

        def add(sum_: Any, params: Any, *chunk: Any) -> Any:
            return shard_parameters(optax.tree.add(sum_, total(params, *split_rows(chunk))))

        self._add = jax.jit(add, donate_argnums=0)
        self._messages = jax.jit(lambda params, *chunk: messages(params, *split_rows(chunk)))
        self._zeros = jax.jit(local.zeros)
        self._rows = settings.width(int(clients.sizes.max()))

    def rounds(self, optimizer: optax.GradientTransformation, listener: Listener | None = None) -> Iterator[Round]:
        """`listener(client, message)` gets each message of the first round that the server can read."""
        settings, params = self.settings, shard_parameters(self._params)
        noise = self.terms.noise_multiplier * float(settings.max_norm or 0)
        mean = optax.scale(1 / self.terms.divisor)
        if settings.protection == "central":
            mean = optax.chain(add_gaussian_noise(noise, self._key, secure=settings.secure), mean)
        server = optax.chain(mean, optimizer)
        state = server.init(params)

        @jax.jit
        def apply(params: Any, state: Any, total: Any) -> tuple[Any, Any]:
            updates, state = server.update(total, state, params)
            return optax.apply_updates(params, updates), state

        for number in range(1, settings.rounds + 1):
            cohort = self.terms.sampler.indices(number - 1)
            survived = self._survivors(len(cohort))
            steps = range(settings.local_steps)
            drawn = {
                c: [self._clients.draw(c, self._rows, self._random) for _ in steps] for c in cohort[survived].tolist()
            }
            if settings.is_masked:
                total = self._secure_sum(params, drawn, survived)
            else:
                total = self._open_sum(params, drawn, listener if number == 1 else None)
            if total is not None:
                params, state = apply(params, state, total)
            yield Round(number, params, total, {client: np.concatenate(rows) for client, rows in drawn.items()})

    def _survivors(self, size: int) -> np.ndarray:
        if self.settings.is_masked:  # a set number, so that a tolerance can be met exactly
            return self._random.permutation(size) >= int(size * self.settings.dropout + 1e-9)
        # A coin each, so that one client's presence does not change another's.
        return self._random.random(size) >= self.settings.dropout

    def _open_sum(self, params: Any, drawn: dict[int, Any], listener: Listener | None) -> Any:
        total = self._zeros(params)
        if listener:
            for client, message in zip(drawn, self._each_message(params, drawn), strict=True):
                listener(client, message)
                total = jax.tree.map(np.add, total, message)
            return total
        for _, chunk in self._chunks(drawn, summed=True):
            # Waiting here lets one chunk be read while the last is computed, and no more.
            total = self._add(*jax.block_until_ready((total, params)), *chunk)
        return total

    def _secure_sum(self, params: Any, drawn: dict[int, Any], survived: np.ndarray) -> Any:
        layout, max_norm, random = self.terms.layout(len(survived)), float(self.settings.max_norm or 0), self._random
        code: encoding.Noised | encoding.FixedPoint = encoding.FixedPoint(max_norm, layout.bits, layout.size)
        if self.settings.is_private:
            code = encoding.Noised(max_norm, self.terms.grid, random)
        cohort, total = secure_sum.Cohort(layout, random), np.zeros(self._length, np.uint32)
        for place, message in zip(np.flatnonzero(survived).tolist(), self._each_message(params, drawn), strict=True):
            flat = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(message)], dtype=float)
            total += cohort.mask(place, code.encode(flat, random))
        if (revealed := cohort.reveal(survived)) is None:
            return None
        unravel = ravel_pytree(self._zeros(params))[1]
        return unravel(jnp.asarray(code.decode(secure_sum.unmask(total, survived, revealed, layout)), jnp.float32))

    def _each_message(self, params: Any, drawn: dict[int, Any]) -> Iterator[Any]:
        for count, chunk in self._chunks(drawn, summed=False):
            leaves, structure = jax.tree.flatten(jax.device_get(self._messages(params, *chunk)))
            yield from (jax.tree.unflatten(structure, [leaf[place] for leaf in leaves]) for place in range(count))

    def _chunks(self, drawn: dict[int, Any], summed: bool) -> Iterator[tuple[int, tuple[Any, ...]]]:
        """A few clients at a time, in one shape, so that memory does not grow even with the cohort."""
        most, expected, clients = self._most_at_once(summed), int(self.settings.cohort_size or 0), list(drawn.values())
        size = min(self.settings.chunk_size or -(-expected // -(-expected // most)), self._count)
        size = max(size, padded_rows(1))  # a client for each device, at least
        for start in range(0, len(clients), size):
            part = clients[start : start + size]
            shape = padded_rows(size), self.settings.local_steps, self._rows
            batches, masks = self._clients.read([rows for steps in part for rows in steps], shape)
            keys = self._random.integers(2**32, size=(size, self.settings.local_steps, KEY_WORDS), dtype=np.uint32)
            yield len(part), (batches, masks, np.pad(keys, [(0, len(masks) - size), (0, 0), (0, 0)]))

    def _most_at_once(self, summed: bool) -> int:
        most = _ROWS_AT_ONCE // (self._rows * self.settings.local_steps)
        if not (summed and (local.is_factored(self.settings) or self._pace == local.Pace.LOOPED)):
            most = 1 if self._pace == local.Pace.ALONE else min(most, working_elements() // (2 * self._length))
        return max(1, most)


def federate(
    loss: Loss,
    params: Any,
    data: Any,
    users: ArrayLike,
    optimizer: optax.GradientTransformation,
    *,
    key: Key | None = None,
    **settings: Any,
) -> Federated:
    """Simulates federated training in rounds.

    Args:
        loss: of one example, as for `per_example_grad`.
        params: the first global model.
        data: a pytree of arrays, with one row per example.
        users: each row's client.
        optimizer: the server's. It gets the mean of the clients' updates, in place of a gradient.
        key: for a repeatable run. The guarantee fails against whoever knows it.
        settings: `protection`, `epsilon`, `rounds`, `cohort_size`, `local_steps`, `secure` and the other
            settings of a round, named as the flags of `jaxdp federate` are.

    Returns:
        The last `params`, and their `guarantee` if the protection gives one.

    Example:
        >>> loss = lambda w, x: jnp.square(w - x) / 2
        >>> data, users = np.full(8, 3.0, np.float32), np.arange(8)
        >>> run = dict(protection="none", rounds=1, cohort_size=8)
        >>> float(jaxdp.federate(loss, jnp.zeros(()), data, users, optax.sgd(1.0), **run).params)
        3.0
    """
    simulation = Simulation(loss, params, Clients(data, users), Federation(**settings), key)
    (last,) = collections.deque(simulation.rounds(optimizer), maxlen=1)
    return Federated(last.params, simulation.terms.guarantee_after(last.number))
