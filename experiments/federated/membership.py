"""Measured ROC curves beside the f-DP bound, with a coin deciding each canary, and what twins lose.

Each canary's gradient falls on a weight of its own, and the attacker sees every update. Where the
bound takes no credit for sampling, the attacker also knows who took part when.

python experiments/federated/membership.py --size=cpu
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from sklearn import metrics

import jaxdp
from common import experiment
from common.tables import Row
from jaxdp.federated import Clients, Federation, Simulation

CANARIES = {"smoke": 200, "cpu": 3000, "paper": 10_000}
EPSILON, EPOCHS, STEPS_AN_EPOCH = 8.0, 2, 10
RISK = 0.05 / 10  # that a sound curve leaves its band: 5% in all, for up to ten curves


class Measured(NamedTuple):
    name: str
    coins: np.ndarray
    scores: np.ndarray
    guarantee: Any
    bound: jaxdp.TradeOff


def loss(params: jax.Array, example: Any) -> jax.Array:
    return -params[example[0]] * example[1]


def canaries(coins: np.ndarray, replaces: bool, copies: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Tails is a blank, or under replacement the opposite gradient."""
    pulls = np.where(coins, 1, -int(replaces)).astype(np.float32)
    return np.tile(np.arange(len(coins)), copies), np.tile(pulls, copies)


def curve_of(guarantee: Any, group_size: int = 1) -> jaxdp.TradeOff:
    run = {
        name: getattr(guarantee, name)
        for name in ("noise_multiplier", "sampling_rate", "steps", "sampling")
    }
    return jaxdp.trade_off(**run, group_size=group_size)


def attack(models: list[Any], turns: list[Any], divisor: float, guarantee: Any) -> np.ndarray:
    """Each canary's log-likelihood ratio, up to scale."""
    sums, rate = divisor * np.diff(models, axis=0, prepend=0), guarantee.sampling_rate
    if guarantee.sampling == "shuffle":
        return np.sum(
            [
                np.isin(range(len(total)), turn) * total
                for total, turn in zip(sums, turns, strict=True)
            ],
            axis=0,
        )

    def against_blank(sums: np.ndarray) -> np.ndarray:
        return np.log1p(rate * np.expm1((sums - 0.5) / guarantee.noise_multiplier**2)).sum(axis=0)

    return against_blank(sums) - (guarantee.sampling == "fixed") * against_blank(-sums)


def central(coins: np.ndarray, sampling: str) -> Measured:
    run: dict[str, Any] = {
        "num_examples": len(coins),
        "batch_size": len(coins) // STEPS_AN_EPOCH,
        "epochs": EPOCHS,
    }
    plan = jaxdp.Plan.calibrate(epsilon=EPSILON, max_norm=1, sampling=sampling, key=0, **run)
    optimizer, params = optax.chain(plan.aggregate(), optax.sgd(1.0)), jnp.zeros(len(coins))
    step = jaxdp.make_step(loss, optimizer)
    state = (params, optimizer.init(params))
    models = []
    turns = []
    for batch, mask in plan.batches(canaries(coins, sampling == "fixed")):
        state, _ = step(state, batch, mask)
        models.append(state[0])
        turns.append(batch[0][mask])
    guarantee = plan.guarantee(state)
    scores = attack(models, turns, plan.batch_size, guarantee)
    return Measured(f"DP-SGD, {sampling}", coins, scores, guarantee, curve_of(guarantee))


def federated(coins: np.ndarray, protection: str, copies: int = 1) -> Iterator[Measured]:
    data, rounds = canaries(coins, False, copies), EPOCHS * STEPS_AN_EPOCH
    settings = Federation(
        protection,
        rounds,
        len(data[0]) // STEPS_AN_EPOCH,
        batch_size=1,
        epsilon=EPSILON,
        max_norm=1,
    )
    simulation = Simulation(
        loss, jnp.zeros(len(coins)), Clients(data, np.arange(len(data[0]))), settings, 0
    )
    models, turns = zip(
        *((found.params, list(found.rows)) for found in simulation.rounds(optax.sgd(1.0))),
        strict=True,
    )
    guarantee = simulation.plan.guarantee_after(rounds)
    seen = (
        coins,
        attack(list(models), list(turns), simulation.plan.cohorts.mean_size, guarantee),
        guarantee,
    )
    # For Skellam noise, this Gaussian curve is stricter than the one that is proved.
    if copies == 1:
        yield Measured(protection, *seen, curve_of(guarantee))
    else:
        yield Measured("twins, against a group's bound", *seen, curve_of(guarantee, copies))
        yield Measured("twins, against one user's bound", *seen, curve_of(guarantee))


def local(coins: np.ndarray) -> Measured:
    """The server reads each user's own message."""
    settings = Federation("local_user", 1, len(coins), epsilon=EPSILON, max_norm=1)
    read = np.zeros(len(coins))
    simulation = Simulation(
        loss,
        jnp.zeros(len(coins)),
        Clients(canaries(coins, True), np.arange(len(coins))),
        settings,
        0,
    )
    list(
        simulation.rounds(
            optax.sgd(1.0), lambda client, message: read.put(client, -message[client])
        )
    )
    guarantee = simulation.plan.guarantee_after(1)
    return Measured("local_user", coins, read, guarantee, curve_of(guarantee))


def compare(found: Measured, axes: Any) -> Row:
    false, true, _ = metrics.roc_curve(found.coins, found.scores)
    # Dvoretzky, Kiefer and Wolfowitz: each rate's error, at all thresholds at once.
    up, across = (
        math.sqrt(math.log(2 / RISK) / (2 * side.sum())) for side in (found.coins, ~found.coins)
    )
    band, rates = found.bound.best_tpr(np.minimum(false + across, 1)) + up, np.linspace(0, 1, 200)
    axes.plot(false, true, label="measured")
    axes.plot(rates, found.bound.best_tpr(rates), "--", label="bound")
    axes.plot(false, np.minimum(band, 1), ":", color="gray", label="its band")
    axes.set(title=found.name, xlabel="false positive rate", ylabel="true positive rate")
    return {
        "mechanism": found.name,
        **{
            name: getattr(found.guarantee, name)
            for name in ("epsilon", "delta", "unit", "neighbouring")
        },
        "tpr_at_10%": float(np.interp(0.1, false, true)),
        "bound_at_10%": float(found.bound.best_tpr(0.1)),
        "inside_band": bool((true <= band).all()),
    }


def main() -> None:
    coins = np.random.default_rng(0).random(CANARIES[experiment.SIZE.value]) < 0.5
    found = [central(coins, "shuffle")]
    if not experiment.is_smoke():
        found += [central(coins, "poisson"), central(coins, "fixed")]
        for protection in "central", "distributed":
            found += federated(coins, protection)
        found += [local(coins), *federated(coins, "central", copies=2)]
    figure = Figure(figsize=(13, 6.5), layout="constrained")
    rows = [
        compare(one, axes) for one, axes in zip(found, figure.subplots(2, 4).flat, strict=False)
    ]
    figure.axes[0].legend()
    experiment.write(
        "federated_membership", rows, panels="unit", labels=["mechanism"], bars="tpr_at_10%"
    )
    figure.savefig(Path(experiment.OUT.value) / "federated_membership_curves.png")


if __name__ == "__main__":
    experiment.start(main)
