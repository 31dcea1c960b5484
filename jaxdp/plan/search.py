"""A search over settings, whose own privacy cost is accounted."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from jaxdp.accounting import budget
from jaxdp.accounting.guarantee import TUNING, Guarantee
from jaxdp.accounting.selection import RunCount
from jaxdp.errors import InputError, require_positive, spelt
from jaxdp.plan.design import Design
from jaxdp.plan.ledger import Ledger, of_design
from jaxdp.plan.plan import Plan
from jaxdp.transforms.keys import Key, Stream, host_generator, secured

Result = TypeVar("Result")
Attempt: TypeAlias = Callable[[int, float, int | None], tuple[float, Result]]

_MOST_DESIGNS = 16
_PLAN_ARGUMENTS = set(inspect.signature(Plan).parameters)


class Search:
    """Calibrates each candidate's noise, so that releasing the best run spends `epsilon`.

    `plans` has one for each candidate, at any noise multiplier.
    """

    def __init__(
        self, plans: Sequence[Plan], epsilon: float, runs: RunCount, key: Key | None
    ) -> None:
        require_positive(epsilon=epsilon)
        designs = [plan.spec.design for plan in plans]
        if len({(plan.num_examples, plan.unit, plan.delta, plan.sampling) for plan in plans}) != 1:
            raise InputError(
                "A search needs candidates that agree on num_examples, unit, delta and sampling."
            )
        if len(set(designs)) > _MOST_DESIGNS:
            raise InputError(
                f"Too many batch sizes and lengths to calibrate. Use at most {_MOST_DESIGNS} pairs."
            )
        self.runs, self._key, self._designs = runs, key, designs
        self._random = host_generator(secured(key, plans[0].secure), Stream.SEARCH)
        target, delta = f"{spelt('epsilon')}={epsilon} for a search", plans[0].delta

        def spent(noises: Mapping[Design, float], drawn: Sequence[Design]) -> float:
            curves = {design: design.trade_off(noise) for design, noise in noises.items()}
            return runs.epsilon([curves[design] for design in drawn], delta)

        def alone(design: Design) -> float:
            return budget.least_noise(
                lambda noise: spent({design: noise}, [design]) / epsilon, target
            )

        noises = {design: alone(design) for design in set(designs)}
        # Each meets the target alone, and their mixture may miss it by a hair.
        while (total := spent(noises, designs)) > epsilon:
            noises = {
                design: noise * max(total / epsilon, 1.001) for design, noise in noises.items()
            }
        self.epsilon, self.noise_multipliers = total, [noises[design] for design in designs]

    def best(self, attempt: Attempt[Result]) -> tuple[int, float, Result]:
        """The best run's candidate, score and result.

        `attempt` takes a candidate's index, its noise and a seed.
        """

        def run() -> tuple[int, float, Result]:
            index = int(self._random.integers(len(self.noise_multipliers)))
            seed = int(self._random.integers(2**63))
            return index, *attempt(
                index, self.noise_multipliers[index], None if self._key is None else seed
            )

        # The runs are alike in law, so the first of equals is a fair pick.
        found = (run() for _ in range(self.runs.draw(self._random)))
        return max(found, key=lambda one: -math.inf if math.isnan(one[1]) else one[1])

    def ledger(self, best: Ledger) -> Ledger:
        pairs = zip(self._designs, self.noise_multipliers, strict=True)
        law = {
            "kind": "search",
            "distribution": self.runs.distribution,
            "mean_runs": self.runs.mean,
        }
        return law | {
            "candidates": [of_design(one, noise, one.steps) for one, noise in pairs],
            "best": best,
        }

    def covering(self, best: Guarantee) -> Guarantee:
        """The search's guarantee, from that of its best run."""
        public = tuple(
            "tuning outside this search" if item == TUNING else item for item in best.not_covered
        )
        return dataclasses.replace(
            best,
            epsilon=self.epsilon,
            accountant="selection",
            not_covered=(*public, "anyone who learns how long the search took"),
            holds_against="anyone who sees the best run's noisy updates, and no other run",
            search=(self.runs.distribution, self.runs.mean),
        )


class Tuned(NamedTuple):
    candidate: Mapping[str, Any]
    score: float
    state: Any
    guarantee: Guarantee


def tune(
    train: Callable[[Plan, Mapping[str, Any]], tuple[float, Any]],
    candidates: Sequence[Mapping[str, Any]],
    *,
    epsilon: float,
    mean_runs: float = 10,
    distribution: str = "geometric",
    key: Key | None = None,
    **settings: Any,
) -> Tuned:
    """Trains on random candidates a random number of times, and returns the best run, all within
    `epsilon`.

    The result has `.candidate`, `.score`, `.state` and `.guarantee`.

    Guarantee: it holds if the other runs stay secret, with their number and the time that they
    take, and no run learns from another.

    Args:
        train: `train(plan, candidate)` gives a score, higher for better, and a state that holds the
            optimizer's. Take the score from held-out rows: they are not covered.
        candidates: dicts. An entry that names an argument of `Plan` goes to it, and the rest are
            yours.
        epsilon: for the whole search.
        mean_runs: the expected number of runs.
        distribution: of that number. "logarithmic" needs less noise than "geometric", but more
            often runs once.
        key: as for `Plan`.
        settings: the arguments of `Plan` that all candidates share.

    Returns:
        The best run.

    Example:
        >>> def train(plan, candidate):
        ...     optimizer = optax.chain(plan.aggregate(), optax.sgd(candidate["rate"]))
        ...     step = jaxdp.make_step(lambda w, x: jnp.square(w - x), optimizer)
        ...     state = jnp.zeros(()), optimizer.init(0.0)
        ...     state = jaxdp.fit(step, state, plan.batches(np.ones(100)))
        ...     return -abs(float(state[0]) - 1), state
        >>> run = dict(num_examples=100, batch_size=100, steps=1, max_norm=1)
        >>> candidates = [{"rate": 0.1}, {"rate": 1.0}]
        >>> best = jaxdp.tune(train, candidates, epsilon=3, mean_runs=1.5, **run)
        >>> best.guarantee.epsilon <= 3
        True
    """
    if not candidates or any(
        {"noise_multiplier", "key", "epsilon"} & {*one, *settings} for one in candidates
    ):
        raise InputError(
            "Give one or more candidates, with no noise_multiplier, epsilon or key: the "
            "search sets them."
        )
    own = [
        {name: value for name, value in one.items() if name in _PLAN_ARGUMENTS}
        for one in candidates
    ]
    makers = [functools.partial(Plan, **settings | arguments) for arguments in own]
    search = Search(
        [make(noise_multiplier=1) for make in makers],
        epsilon,
        RunCount(mean_runs, distribution),
        key,
    )

    def attempt(index: int, noise: float, seed: int | None) -> tuple[float, tuple[Any, Guarantee]]:
        plan = makers[index](noise_multiplier=noise, key=seed)
        score, state = train(plan, candidates[index])
        return float(score), (state, plan.guarantee(state))

    index, score, (state, guarantee) = search.best(attempt)
    return Tuned(candidates[index], score, state, search.covering(guarantee))
