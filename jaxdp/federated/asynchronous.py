"""The asynchronous algorithm of van Dijk and Nguyen (arXiv 2303.04676, Algorithm 1), on a seeded
event clock.
"""

import collections
import enum
import functools
import heapq
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from numpy.typing import ArrayLike

from jaxdp.data.limits import check_size
from jaxdp.errors import InputError, require_positive, spelt
from jaxdp.federated.ledgers import Ledgers
from jaxdp.federated.rounds import Federated
from jaxdp.federated.settings import CLIPPINGS, Federation, Network
from jaxdp.gradients.analysis import Loss
from jaxdp.gradients.differentiate import per_example_grad
from jaxdp.sampling.clients import Clients
from jaxdp.sampling.samplers import FixedSizeSampler
from jaxdp.transforms.keys import Key, client_keys, host_generator, is_seeded, sampling_key, secured

_OF_ROUNDS_ONLY = ("cohort_size", "local_steps", "client_learning_rate", "dropout", "chunk_size")


class _Event(enum.IntEnum):
    """In the order in which they happen at one instant."""

    FINISH = enum.auto()
    UPDATE = enum.auto()
    MODEL = enum.auto()
    BEGIN = enum.auto()


class _Model(NamedTuple):
    version: int  # of the broadcast that it comes from
    params: Any


class Moment(NamedTuple):
    """The server's model at a broadcast, or at the end."""

    time: float
    params: Any


class AsynchronousSimulation:
    """`federate_asynchronously`, for a caller who wants to watch it.

    Args:
        loss, params, clients, settings, key: as for `Simulation`.
        network: the delays, the losses and the slow clients.
        clipping: whether each "example" is clipped, or the whole "batch".

    Attributes:
        ledgers: has the `guarantee()`, and the messages that each client has `sent`.
        traffic: counts what became of those messages.

    Example:
        >>> clients = Clients(np.full(8, 3.0, np.float32), users=np.arange(8) // 4)
        >>> loss = lambda w, x: jnp.square(w - x) / 2
        >>> settings = Federation("none", rounds=3)
        >>> run = AsynchronousSimulation(loss, 0.0, clients, settings, Network())
        >>> moments = list(run.moments(learning_rate=0.1))
        >>> run.traffic["applied"]
        6
    """

    def __init__(
        self,
        loss: Loss,
        params: Any,
        clients: Clients,
        settings: Federation,
        network: Network,
        clipping: str = "example",
        key: Key | None = None,
    ) -> None:
        _check(settings, clipping)
        check_size(
            f"A model for each of {len(clients):,} clients",
            8 * len(clients) * optax.tree.size(params),
            fix="Use fewer clients",
        )
        self.settings = settings = settings.resolve(len(clients))
        key = secured(key, settings.secure)
        self.ledgers = Ledgers(settings, clients.sizes, is_seeded(key))
        self.traffic = collections.Counter[str]()
        self._clients = clients
        self._network = network
        self._params = params
        self._random = host_generator(key)
        self._rows, keys = settings.width(int(clients.sizes.max())), client_keys(key, len(clients))

        aggregate = functools.partial(
            settings.build_protection().over_examples,
            self.ledgers.noise_multiplier,
            clipping=clipping,
        )
        self._states = [aggregate(key).init(params) for key in keys]
        self._samplers = [
            FixedSizeSampler(size, min(size, settings.batch_size), sampling_key(key))
            for size, key in zip(clients.sizes.tolist(), keys, strict=True)
        ]
        self._gradient = jax.jit(
            lambda params, state, batch, mask: aggregate(None).update(
                per_example_grad(loss)(params, batch, mask=mask), state
            )
        )
        self._queue: list[tuple[float, _Event, int, int, Any]] = []
        self._serials = itertools.count()

    def moments(self, learning_rate: float) -> Iterator[Moment]:
        """Runs until every budget is spent and every message has arrived or been lost."""
        require_positive(learning_rate=learning_rate)
        network, count, ledgers = self._network, len(self._clients), self.ledgers
        descend = jax.jit(
            lambda params, gradient: optax.tree.add_scale(params, -learning_rate, gradient)
        )
        paces = np.where(
            self._random.permutation(count) < round(network.stragglers * count), network.slowdown, 1
        )
        server, seen, now = _Model(0, self._params), set(), 0.0
        working, arrived = [server] * count, [server] * count
        for client in range(count):
            self._schedule(0.0, _Event.BEGIN, client)
        while self._queue:
            now, event, _, client, content = heapq.heappop(self._queue)
            if event is _Event.BEGIN and ledgers.sent[client] < ledgers.allowed[client]:
                # The interrupt: a new global model replaces the client's own, but only between
                # batches.
                working[client] = max(
                    working[client], arrived[client], key=lambda model: model.version
                )
                self._schedule(
                    now + paces[client] * self._random.uniform(0.5, 1.5), _Event.FINISH, client
                )
            elif event is _Event.FINISH:
                (version, params), number = working[client], int(ledgers.sent[client])
                rows = self._clients.rows(client)[self._samplers[client].indices(number)]
                batch = self._clients.read([rows], (self._rows,))
                gradient, self._states[client] = self._gradient(
                    params, self._states[client], *batch
                )
                working[client] = _Model(version, descend(params, gradient))
                ledgers.sent[client] += 1
                self.traffic["lost"] += not self._send(
                    now, _Event.UPDATE, client, (number, version, gradient)
                )
                self._schedule(now, _Event.BEGIN, client)
            elif event is _Event.MODEL:
                arrived[client] = max(arrived[client], content, key=lambda model: model.version)
            elif event is _Event.UPDATE:
                number, version, gradient = content
                is_stale = (
                    network.max_staleness is not None
                    and server.version - version > network.max_staleness
                )
                fate = (
                    "duplicate" if (client, number) in seen else "stale" if is_stale else "applied"
                )
                seen.add((client, number))
                self.traffic[fate] += 1
                if fate == "applied":
                    server = server._replace(params=descend(server.params, gradient))
                    if self.traffic[fate] % (network.broadcast_every or count) == 0:
                        server = server._replace(version=server.version + 1)
                        for receiver in range(count):
                            self._send(now, _Event.MODEL, receiver, server)
                        yield Moment(now, jax.block_until_ready(server.params))
        yield Moment(now, server.params)

    def _send(self, now: float, event: _Event, client: int, content: Any) -> bool:
        network, random = self._network, self._random
        copies = (
            0
            if random.random() < network.message_loss
            else 1 + (random.random() < network.duplication)
        )
        for _ in range(copies):
            self._schedule(now + random.exponential(network.latency), event, client, content)
        return copies > 0

    def _schedule(self, time: float, event: _Event, client: int, content: Any = None) -> None:
        heapq.heappush(self._queue, (time, event, next(self._serials), client, content))


def _check(settings: Federation, clipping: str) -> None:
    if not settings.build_protection().may_be_asynchronous:
        raise InputError(
            f"{spelt('protection')}={settings.protection} is for rounds. "
            "Without them, use local_example or none."
        )
    if clipping not in CLIPPINGS:
        raise InputError(
            f"{spelt('clipping')}={clipping} is unknown. Use one of: {', '.join(CLIPPINGS)}."
        )
    for name in _OF_ROUNDS_ONLY:
        if getattr(settings, name) != getattr(Federation, name):
            raise InputError(
                f"{spelt(name)}={getattr(settings, name)} has no effect on asynchronous clients. "
                "Drop it."
            )


def federate_asynchronously(
    loss: Loss,
    params: Any,
    data: Any,
    users: ArrayLike,
    learning_rate: float,
    *,
    protection: str = "local_example",
    clipping: str = "example",
    key: Key | None = None,
    **settings: Any,
) -> Federated:
    """Like `federate`, but clients do not wait for each other. Each stops when its budget is spent.

    Args:
        loss, params, data, users, key: as for `federate`.
        learning_rate: of the plain SGD that the clients and the server take.
        protection: "local_example" or "none".
        clipping: whether each "example" is clipped, or the whole "batch".
        settings: as for `federate`, where `rounds` is the most messages that a client sends. They
            may also describe the network: `latency`, `message_loss`, `duplication`, `stragglers`
            and so on.

    Returns:
        The last `params`, and their `guarantee` if the protection gives one.

    Example:
        >>> loss = lambda w, x: jnp.square(w - x) / 2
        >>> data, users = np.full(8, 3.0, np.float32), np.arange(8) // 4
        >>> run = dict(protection="none", rounds=40, key=0)
        >>> trained = jaxdp.federate_asynchronously(loss, jnp.zeros(()), data, users, 0.1, **run)
        >>> round(float(trained.params), 1)
        3.0
    """
    network = Network(**{name: settings.pop(name) for name in vars(Network()) if name in settings})
    chosen = Federation(protection, **settings)
    simulation = AsynchronousSimulation(
        loss, params, Clients(data, users), chosen, network, clipping, key
    )
    (last,) = collections.deque(simulation.moments(learning_rate), maxlen=1)
    return Federated(last.params, simulation.ledgers.guarantee())
