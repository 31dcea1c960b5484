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
from jaxdp.federated import local, secure_sum
from jaxdp.federated.cohorts import Cohorts
from jaxdp.federated.protections.masked import SecureAggregation
from jaxdp.federated.round_plan import RoundPlan
from jaxdp.federated.settings import Federation
from jaxdp.gradients.analysis import Loss
from jaxdp.gradients.chunking import working_elements
from jaxdp.sampling.clients import Clients
from jaxdp.transforms.chacha import KEY_WORDS
from jaxdp.transforms.keys import Key, host_generator, is_seeded, sampling_key, secured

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
    """`federate`, for a caller who wants to watch each round.

    Args:
        loss, params, key: as for `federate`.
        clients: the data, grouped by user.
        settings: the protection and the rounds.
        count: a noisy number of clients, for Poisson sampling. By default it is the true one.
        dealt: whether coins dealt the clients their rows, so that ε is for one row.

    Attributes:
        settings: with the defaults filled in.
        plan: has the `noise_multiplier`, the `cohorts`, and the `guarantee_after(rounds)`.

    Example:
        >>> clients = Clients(np.full(8, 3.0, np.float32), users=np.arange(8))
        >>> loss = lambda w, x: jnp.square(w - x) / 2
        >>> run = Simulation(loss, jnp.zeros(()), clients, Federation("none", rounds=2))
        >>> [float(found.params) for found in run.rounds(optax.sgd(0.5))]
        [1.5, 2.25]
    """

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
        self._params = params
        self._clients = clients
        self._key = key
        self._random = host_generator(key)
        self._length = optax.tree.size(params)
        assert settings.cohort_size
        cohorts = Cohorts(
            sizes=clients.sizes,
            count=self._count,
            cohort_size=int(settings.cohort_size),
            takes_turns=settings.sampling != "poisson",
            is_dealt=dealt,
            rounds=settings.rounds,
            local_steps=settings.local_steps,
            batch_size=settings.batch_size,
            num_weights=self._length,
        )
        self.plan = RoundPlan(settings, cohorts, is_seeded(key))
        self._sampler = cohorts.sampler(sampling_key(key))
        self._loop = local.choose_loop(loss, params, clients.example())
        given = (
            loss,
            settings,
            self.plan.noise_multiplier,
            local.ClientLoop.VECTORISED if row_axes() else self._loop,
        )
        total, messages = local.make_sum(*given), local.make_messages(*given)

        def add(sum_: Any, params: Any, *chunk: Any) -> Any:
            return shard_parameters(optax.tree.add(sum_, total(params, *split_rows(chunk))))

        self._add = jax.jit(add, donate_argnums=0)
        self._messages = jax.jit(lambda params, *chunk: messages(params, *split_rows(chunk)))
        self._zeros = jax.jit(local.zeros)
        self._rows = settings.width(int(clients.sizes.max()))

    def rounds(
        self, optimizer: optax.GradientTransformation, listener: Listener | None = None
    ) -> Iterator[Round]:
        """`listener(client, message)` gets each message of the first round that the server can
        read.
        """
        settings = self.settings
        params = shard_parameters(self._params)
        protection = self.plan.protection
        noise = protection.at_server(self.plan.noise_multiplier, self._key)
        server = optax.chain(noise, optax.scale(1 / self.plan.cohorts.mean_size), optimizer)
        state = server.init(params)

        @jax.jit
        def apply(params: Any, state: Any, total: Any) -> tuple[Any, Any]:
            updates, state = server.update(total, state, params)
            return optax.apply_updates(params, updates), state

        for number in range(1, settings.rounds + 1):
            cohort = self._sampler.indices(number - 1)
            survived = self._survivors(len(cohort))
            steps = range(settings.local_steps)
            drawn = {
                c: [self._clients.draw(c, self._rows, self._random) for _ in steps]
                for c in cohort[survived].tolist()
            }
            if isinstance(protection, SecureAggregation):
                total = self._secure_sum(protection, params, drawn, survived)
            else:
                total = self._open_sum(params, drawn, listener if number == 1 else None)
            if total is not None:
                params, state = apply(params, state, total)
            yield Round(
                number,
                params,
                total,
                {client: np.concatenate(rows) for client, rows in drawn.items()},
            )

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

    def _secure_sum(
        self,
        protection: SecureAggregation,
        params: Any,
        drawn: dict[int, Any],
        survived: np.ndarray,
    ) -> Any:
        layout, random = protection.layout(self.plan.cohorts, len(survived)), self._random
        code = protection.encoding(
            self.plan.cohorts, len(survived), self.plan.noise_multiplier, random
        )
        cohort, total = secure_sum.Cohort(layout, random), np.zeros(self._length, np.uint32)
        for place, message in zip(
            np.flatnonzero(survived).tolist(), self._each_message(params, drawn), strict=True
        ):
            flat = np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(message)], dtype=float)
            total += cohort.mask(place, code.encode(flat, random))
        if (revealed := cohort.reveal(survived)) is None:
            return None
        unravel = ravel_pytree(self._zeros(params))[1]
        return unravel(
            jnp.asarray(
                code.decode(secure_sum.unmask(total, survived, revealed, layout)), jnp.float32
            )
        )

    def _each_message(self, params: Any, drawn: dict[int, Any]) -> Iterator[Any]:
        for count, chunk in self._chunks(drawn, summed=False):
            leaves, structure = jax.tree.flatten(jax.device_get(self._messages(params, *chunk)))
            yield from (
                jax.tree.unflatten(structure, [leaf[place] for leaf in leaves])
                for place in range(count)
            )

    def _chunks(self, drawn: dict[int, Any], summed: bool) -> Iterator[tuple[int, tuple[Any, ...]]]:
        """A few clients at a time, in one shape, so that memory does not grow even with the
        cohort.
        """
        most = self._most_at_once(summed)
        expected = self.plan.cohorts.cohort_size
        clients = list(drawn.values())
        size = min(self.settings.chunk_size or -(-expected // -(-expected // most)), self._count)
        size = max(size, padded_rows(1))  # a client for each device, at least
        for start in range(0, len(clients), size):
            part = clients[start : start + size]
            shape = padded_rows(size), self.settings.local_steps, self._rows
            batches, masks = self._clients.read([rows for steps in part for rows in steps], shape)
            keys = self._random.integers(
                2**32, size=(size, self.settings.local_steps, KEY_WORDS), dtype=np.uint32
            )
            yield (
                len(part),
                (batches, masks, np.pad(keys, [(0, len(masks) - size), (0, 0), (0, 0)])),
            )

    def _most_at_once(self, summed: bool) -> int:
        most = _ROWS_AT_ONCE // (self._rows * self.settings.local_steps)
        if not (
            summed and (local.is_factored(self.settings) or self._loop == local.ClientLoop.LOOPED)
        ):
            most = (
                1
                if self._loop == local.ClientLoop.ALONE
                else min(most, working_elements() // (2 * self._length))
            )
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
        settings: `protection`, `epsilon`, `rounds`, `cohort_size`, `local_steps`, `secure` and the
            other settings of a round, named as the flags of `jaxdp federate` are.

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
    return Federated(last.params, simulation.plan.guarantee_after(last.number))
