"""A federated run on a data set: its learning curve, its guarantee, and the words that its first round gave away."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from jaxdp import attacks
from jaxdp.accounting.guarantee import Guarantee
from jaxdp.data.dataset import Dataset
from jaxdp.errors import InputError
from jaxdp.federated.asynchronous import AsynchronousSimulation
from jaxdp.federated.rounds import Round, Simulation
from jaxdp.federated.settings import Federation, Network
from jaxdp.models.lstm import LSTM
from jaxdp.models.model import Model
from jaxdp.models.tokenizer import MARKS
from jaxdp.plan.ledger import Ledger, of_like_steps
from jaxdp.sampling.clients import Clients, partition
from jaxdp.training.assembly import build_model, estimates_scale, with_scale
from jaxdp.training.evaluation import evaluate
from jaxdp.training.optimizers import build_optimizer
from jaxdp.training.settings import Settings
from jaxdp.transforms.keys import Stream, host_generator, stream_key

_EVALUATIONS = 10
_RATE = 0.03  # the server's, with Adam


class Recovery(NamedTuple):
    """An attack's guesses of words, against those that were fed to the model."""

    adversary: str
    fed: int
    guessed: int
    recovered: int


class Trained(NamedTuple):
    settings: dict[str, Any]
    model: Model
    params: Any
    curve: list[dict[str, float]]
    guarantee: Guarantee | None
    traffic: dict[str, Any]
    recoveries: list[Recovery]  # measured against the training data, so not private
    ledger: Ledger | None


def make_clients(dataset: Dataset, num_clients: int | None, dirichlet: float | None, seed: int | None) -> Clients:
    """The data's own users, or else made-up ones."""
    if dataset.users is not None:
        if num_clients is not None or dirichlet is not None:
            raise InputError("The data's users are the clients. Drop --num_clients and --dirichlet, or --users.")
        return Clients(dataset.train, dataset.users)
    count = min(max(len(dataset.train.labels) // 4, 1), 1000) if num_clients is None else num_clients
    return Clients(dataset.train, partition(dataset.train.labels, count, dirichlet, host_generator(seed, Stream.USERS)))


class Study:
    """A run whose settings have all been checked. With a `network`, its clients are asynchronous."""

    def __init__(
        self,
        dataset: Dataset,
        clients: Clients,
        server: Settings,
        federation: Federation,
        seed: int | None,
        network: Network | None = None,
        clipping: str = "example",
    ) -> None:
        if server.is_pretrained:
            raise InputError(f"model={server.model} is too large to simulate clients of. Use model=lstm or gpt.")
        if server.model == "scatternet":
            raise InputError("model=scatternet needs statistics of all the rows, which no client has. Use model=cnn.")
        if server.optimizer == "sgd" and server.learning_rate is None:
            raise InputError("optimizer=sgd has no default rate on a server. Give learning_rate=RATE.")
        if federation.is_private and estimates_scale(dataset):
            raise InputError(
                'No client knows the label\'s scale. Give its bounds with schema=FILE, as {"price": [0, 500]}.'
            )
        rate = server.learning_rate or (_RATE if network is None else _descent_rate(federation, len(clients)))
        name = server.model or ("lstm" if dataset.is_text else "linear")
        self._server = dataclasses.replace(server, model=name, optimizer=server.optimizer or "adam", learning_rate=rate)
        self._dataset, self._count = dataset, len(clients)
        self._model = with_scale(build_model(self._server, dataset), dataset)
        key = jax.random.wrap_key_data(stream_key(seed, Stream.MODEL), impl="threefry2x32")
        self._initial = self._model.init(key, jax.numpy.asarray(dataset.train.inputs[:1]))
        given = self._model.loss, self._initial, clients, federation
        self._simulation = (
            AsynchronousSimulation(*given, network, clipping, seed) if network else Simulation(*given, seed)
        )
        shown = ("model", "learning_rate") if network else ("model", "learning_rate", "optimizer", "schedule")
        self._settings = {name: getattr(self._server, name) for name in shown} | vars(self._simulation.settings)
        self._settings |= vars(network) | {"clipping": clipping, "cohort_size": None} if network else {}

    def run(self, advance: Callable[[float], None] = lambda _: None) -> Trained:
        self._curve, self._recoveries = [self._point(0, self._initial)], list[Recovery]()
        simulation, done, params = self._simulation, 0.0, self._initial
        stages = self._rounds(simulation) if isinstance(simulation, Simulation) else self._moments(simulation)
        for share, when, params in stages:
            if math.floor(_EVALUATIONS * share) > math.floor(_EVALUATIONS * done):
                self._curve.append(self._point(when, params))
            advance(share - done)
            done = share
        if isinstance(simulation, Simulation):
            guarantee = simulation.terms.guarantee_after(simulation.settings.rounds)
            ledger = simulation.terms.ledger(guarantee) if guarantee else None
            traffic: dict[str, Any] = {
                "bytes_per_message": simulation.terms.bytes_sent,
                "aborted_rounds": self._aborted,
            }
        else:
            guarantee, sent = simulation.ledgers.guarantee(), simulation.ledgers.sent.tolist()
            ledger = of_like_steps(guarantee) if guarantee else None
            traffic = {"bytes_per_message": 4 * optax.tree.size(params), **simulation.traffic, "sent_by_client": sent}
        if guarantee:
            public = (*guarantee.not_covered, *self._dataset.public_facts(), *self._server.brought_in)
            public += ("how the rows were dealt to made-up clients",) * (self._dataset.users is None)
            guarantee = dataclasses.replace(guarantee, not_covered=public)
        settings = self._settings | {"num_clients": self._count}
        return Trained(settings, self._model, params, self._curve, guarantee, traffic, self._recoveries, ledger)

    def _rounds(self, simulation: Simulation) -> Iterator[tuple[float, float, Any]]:
        rounds, read, self._aborted = simulation.settings.rounds, dict[int, np.ndarray](), 0
        has_words, protection = isinstance(self._model.module, LSTM), simulation.settings.protection
        # The adversary knows the protection, and so whether what it sees has noise.
        in_models = simulation.settings.is_private or self._server.model == "tied_lstm"
        at_server = in_models and (protection != "central" or self._server.model == "tied_lstm")

        def listen(client: int, message: Any) -> None:
            read[client] = attacks.recover_words(embedding(message), noisy=at_server)

        for found in simulation.rounds(build_optimizer(self._server, rounds), listen if has_words else None):
            self._aborted += found.total is None
            if has_words and found.number == 1 and found.total is not None and found.rows:
                self._recoveries = self._attack(found, read, at_server, in_models)
            yield found.number / rounds, found.number, found.params

    def _moments(self, simulation: AsynchronousSimulation) -> Iterator[tuple[float, float, Any]]:
        ledgers = simulation.ledgers
        for moment in simulation.moments(float(self._server.learning_rate or 0)):
            yield float(ledgers.sent.sum() / (ledgers.allowed.sum() + 1)), *moment
        yield 1, *moment

    def _attack(self, first: Round, read: dict[int, np.ndarray], noisy_sum: bool, noisy_models: bool) -> list[Recovery]:
        def words(rows: np.ndarray) -> np.ndarray:
            inputs, labels = (column[rows] for column in self._dataset.train)
            counts = np.logical_or.accumulate(labels[:, ::-1] >= 0, axis=1)[:, ::-1]  # a prompt's words too
            return np.bincount(inputs[counts], minlength=self._dataset.num_classes) > 0

        def score(adversary: str, guessed: Any, fed: Any) -> Recovery:
            guessed, fed = np.asarray(guessed)[..., len(MARKS) :], fed[..., len(MARKS) :]
            return Recovery(adversary, int(fed.sum()), int(guessed.sum()), int((guessed & fed).sum()))

        fed = np.array([words(rows) for rows in first.rows.values()])
        in_sum = attacks.recover_words(embedding(first.total), noisy=noisy_sum)
        in_models = attacks.recover_words(
            np.subtract(embedding(first.params), embedding(self._initial)), noisy=noisy_models
        )
        return [
            # A server that sees only the sum can but guess everyone's words for each user.
            score("the server, of each user", [read.get(client, in_sum) for client in first.rows], fed),
            score("the server, of the cohort", in_sum, fed.any(axis=0)),
            score("a user, of the others", in_models & ~fed[0], fed[1:].any(axis=0) & ~fed[0]),
        ]

    def _point(self, when: float, params: Any) -> dict[str, float]:
        accuracy, loss = evaluate(self._model, params, self._dataset.held_out, self._dataset.num_classes)
        if not math.isfinite(loss):
            raise InputError(
                f"The model diverged. Lower learning_rate={self._server.learning_rate}, or scale the inputs."
            )
        return {"time": float(when), "accuracy": accuracy, "loss": loss}


def embedding(params: Any) -> np.ndarray:
    return np.asarray(params["Embed_0"]["embedding"])


def _descent_rate(federation: Federation, num_clients: int) -> float:
    """Each client's update is a step of its own, so more clients take shorter ones."""
    clip_norm = (federation.max_norm or 0.1) if federation.is_private else 1
    return min(0.3, 1 / num_clients) / clip_norm
