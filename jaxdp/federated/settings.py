"""The settings of a federated run."""

import dataclasses
import math
from typing import Any

from jaxdp.errors import InputError, require_count, require_non_negative, require_positive

_NOISE = ("epsilon", "delta", "noise_multiplier", "max_norm")
_MASKS = ("max_norm", "bits", "tolerated_dropout", "collusion")
# Each protection, and the settings that it reads.
PROTECTIONS = {
    "none": (),
    "secure_aggregation": _MASKS,
    "central": (*_NOISE, "sampling"),
    "distributed": _NOISE + _MASKS,
    "local_example": _NOISE,
    "local_user": _NOISE,
}
_OPTIONAL = frozenset(name for names in PROTECTIONS.values() for name in names)
CLIPPINGS = ("example", "batch")
MOST_ROUNDS, MOST_MASKED = 10**6, 10_000


@dataclasses.dataclass(frozen=True)
class Federation:
    """Whatever is None takes its default in `resolve`."""

    protection: str = "central"
    rounds: int = 40
    cohort_size: int | None = None
    local_steps: int = 1
    batch_size: int = 32
    client_learning_rate: float = 0.1
    dropout: float = 0.0
    chunk_size: int | None = None
    epsilon: float | None = None
    delta: float | None = None
    noise_multiplier: float | None = None
    max_norm: float | None = None
    sampling: str | None = None
    bits: int | None = None
    tolerated_dropout: float | None = None
    collusion: float | None = None
    secure: bool = True

    def __post_init__(self) -> None:
        if self.protection not in PROTECTIONS:
            raise InputError(f"protection={self.protection} is unknown. Use one of: {', '.join(PROTECTIONS)}.")
        given = {name: value for name, value in vars(self).items() if value is not None}
        for name in sorted(_OPTIONAL.intersection(given) - set(PROTECTIONS[self.protection])):
            raise InputError(f"{name}={given[name]} has no effect with protection={self.protection}. Drop one of them.")
        if "epsilon" in given and "noise_multiplier" in given:
            raise InputError(f"epsilon={self.epsilon} and noise_multiplier={self.noise_multiplier} clash. Give one.")
        if self.sampling not in (None, "poisson", "shuffle"):
            raise InputError(
                f"sampling={self.sampling} is not for clients, who could tell from a set number of places "
                "who else was called. Use poisson or shuffle."
            )
        counts = "rounds", "cohort_size", "local_steps", "batch_size", "chunk_size", "bits"
        require_count(1, **{name: given[name] for name in counts if name in given})
        require_positive(**{name: given[name] for name in (*_NOISE, "client_learning_rate") if name in given})
        limits = {"rounds": MOST_ROUNDS, "local_steps": 1000, "bits": 32, "dropout": 0.99}
        _require_at_most(given, limits | {"tolerated_dropout": 0.45, "collusion": 0.25})
        if self.is_masked and self.tolerated_dropout is None and self.dropout > 0.45:
            raise InputError(f"dropout={self.dropout} would abort every secure sum. Use at most 0.45.")

    @property
    def is_private(self) -> bool:
        return "epsilon" in PROTECTIONS[self.protection]

    @property
    def is_masked(self) -> bool:
        return "bits" in PROTECTIONS[self.protection]

    def resolve(self, num_clients: int) -> "Federation":
        """These settings with the defaults filled in, from public facts alone."""
        defaults: dict[str, Any] = {
            "epsilon": None if self.noise_multiplier else 3.0,
            "max_norm": 0.1,
            "sampling": "poisson",
            "bits": 16 if self.is_private else 32,
            "tolerated_dropout": self.dropout,
            "collusion": 0.0,
        }
        defaults = {name: value for name, value in defaults.items() if name in PROTECTIONS[self.protection]}
        defaults["cohort_size"] = min(math.ceil(num_clients / 4), 1000)
        chosen = dataclasses.replace(self, **{k: v for k, v in defaults.items() if getattr(self, k) is None})
        most = min(num_clients, MOST_MASKED) if self.is_masked else num_clients
        if int(chosen.cohort_size or 0) > most:
            raise InputError(
                f"cohort_size={chosen.cohort_size} is too many of {num_clients:,} clients. Use at most {most}."
            )
        if chosen.sampling == "poisson":
            return chosen
        turns = math.ceil(num_clients / int(chosen.cohort_size or 0))
        return dataclasses.replace(chosen, cohort_size=math.ceil(num_clients / turns))  # the largest that is called

    def width(self, largest_client: int) -> int:
        """The rows in a client's padded batch. Under a user's guarantee, no client's size may show in it."""
        hides_sizes = self.is_private and self.protection != "local_example"
        return self.batch_size if hides_sizes else min(self.batch_size, largest_client)


@dataclasses.dataclass(frozen=True)
class Network:
    """What the asynchronous algorithm runs on. Times are in units of a usual client's batch."""

    latency: float = 0.0  # the mean of a message's delay, which is exponential
    message_loss: float = 0.0
    duplication: float = 0.0
    stragglers: float = 0.0
    slowdown: float = 10.0
    max_staleness: int | None = None  # in broadcasts
    broadcast_every: int | None = None  # in updates applied; by default, the number of clients

    def __post_init__(self) -> None:
        _require_at_most(
            vars(self), {"latency": 1e6, "slowdown": 1e6, "message_loss": 1, "duplication": 1, "stragglers": 1}
        )
        require_positive(slowdown=self.slowdown)
        require_count(0, max_staleness=self.max_staleness or 0)
        require_count(1, broadcast_every=1 if self.broadcast_every is None else self.broadcast_every)


def _require_at_most(given: dict[str, Any], limits: dict[str, float]) -> None:
    for name in limits.keys() & given.keys():
        require_non_negative(**{name: given[name]})
        if given[name] > limits[name]:
            raise InputError(f"{name}={given[name]} is out of range. Use at most {limits[name]:,.10g}.")
