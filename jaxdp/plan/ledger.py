"""A ledger is the mechanisms that ran, as plain data.

This works their guarantee out again from that alone.
"""

import dataclasses
from typing import Any, NamedTuple, TypeAlias

from jaxdp.accounting import budget, dealing, phases
from jaxdp.accounting.filter import Filter, allowance
from jaxdp.accounting.guarantee import Guarantee
from jaxdp.accounting.selection import RunCount
from jaxdp.accounting.skellam import Grid
from jaxdp.accounting.tails import FirstNoise
from jaxdp.accounting.trade_off import TradeOff
from jaxdp.accounting.whole_run import Facts, WholeRun
from jaxdp.plan.design import Design, make_design

Ledger: TypeAlias = dict[str, Any]
# What a ledger fixes of a guarantee. The rest of it is words.
ACCOUNTED = (
    *(
        "epsilon",
        "delta",
        "noise_multiplier",
        "sampling",
        "sampling_rate",
        "steps",
        "neighbouring",
        "accountant",
    ),
    *("phases", "statistics_noise", "search", "group_size", "facts", "evaluation_noise"),
)


class Recomputed(NamedTuple):
    guarantee: Guarantee
    curve: TradeOff


def of_design(design: Design, noise_multiplier: float, steps: int) -> Ledger:
    return {
        "kind": "plan",
        "design": dataclasses.asdict(design),
        "noise_multiplier": noise_multiplier,
        "steps": steps,
    }


def of_like_steps(guarantee: Guarantee) -> Ledger:
    names = "noise_multiplier", "sampling_rate", "steps", "delta", "sampling"
    return {"kind": "steps", **{name: getattr(guarantee, name) for name in names}}


def of_whole_run(whole: WholeRun, training: Ledger) -> Ledger:
    if not (whole.facts or whole.evaluation_noise):
        return training
    return {
        "kind": "run",
        **vars(whole),
        "facts": whole.facts and whole.facts._asdict(),
        "training": training,
    }


def of_first_noise(noise: FirstNoise, run: Ledger) -> Ledger:
    return {"kind": "first_noise", **noise._asdict(), "run": run}


def with_first_noise(
    ideal: Guarantee, design: Design | None, multiplier: float, noise: FirstNoise
) -> Guarantee:
    """With the δ that the noise of format 1 gives.

    A filter has no `design`, and its guarantee lists its steps.
    """
    if design:
        gaussians = design.gaussians(multiplier, ideal.steps)
    else:
        taken = ideal.phases or ((ideal.steps, ideal.sampling_rate, ideal.noise_multiplier),)
        gaussians = phases.gaussians([phases.Phase(*phase) for phase in taken], "poisson")
    return dataclasses.replace(
        ideal, delta=noise.delta(ideal.delta, ideal.epsilon, gaussians, ideal.steps)
    )


def recompute(ledger: Ledger) -> Recomputed:
    entries = {
        name: value
        for name, value in ledger.items()
        if name not in ("kind", "format_version", "unit")
    }
    found = _KINDS[ledger["kind"]](**entries)
    return (
        found
        if isinstance(found, Recomputed)
        else Recomputed(found, TradeOff(found.epsilon, found.delta))
    )


def _plan(design: dict[str, Any], noise_multiplier: float, steps: int) -> Recomputed:
    planned = make_design(**design)
    return Recomputed(planned.account(noise_multiplier, steps), planned.trade_off(noise_multiplier))


def _first_noise(run: Ledger, **noise: Any) -> Guarantee:
    ideal = recompute(run).guarantee
    design = make_design(**run["design"]) if run["kind"] == "plan" else None
    return with_first_noise(ideal, design, run.get("noise_multiplier", 0), FirstNoise(**noise))


def _steps(delta: float, **gaussian: Any) -> Recomputed:
    return Recomputed(budget.account(delta=delta, **gaussian), budget.trade_off(**gaussian))


def _weakest_client(**gaussian: Any) -> Guarantee:
    """Its (ε, δ) holds for every asynchronous client, and its curve need not."""
    return budget.account(**gaussian)


def _dealt(delta: float, sampling: str, **gaussian: Any) -> Recomputed:
    found = dealing.account(delta=delta, in_turns=sampling == "dealt_turns", **gaussian)
    return Recomputed(found, budget.trade_off(sampling="fixed", **gaussian))


def _filter(
    epsilon: float, delta: float, order: float, taken: list[Any], statistics_noise: float | None
) -> Guarantee:
    limit = Filter(order, allowance(epsilon, delta, order))
    steps = [phases.Phase(*phase) for phase in taken]
    spent = sum(
        phase.steps * limit.cost(phase.noise_multiplier, phase.sampling_rate) for phase in steps
    )
    spent += order / (2 * statistics_noise**2) if statistics_noise else 0
    return limit.guarantee(
        epsilon + max(0, spent - limit.allowance), delta, steps, statistics_noise
    )


def _search(
    distribution: str, mean_runs: float, candidates: list[Ledger], best: Ledger
) -> Guarantee:
    found, runs = recompute(best).guarantee, RunCount(mean_runs, distribution)
    curves = {
        str(candidate): recompute(candidate).curve
        for candidate in {str(one): one for one in candidates}.values()
    }
    epsilon = runs.epsilon([curves[str(candidate)] for candidate in candidates], found.delta)
    return dataclasses.replace(
        found, epsilon=epsilon, accountant="selection", search=(distribution, mean_runs)
    )


def _run(training: Ledger, facts: dict[str, Any] | None, **rest: Any) -> Recomputed:
    whole, (found, curve) = WholeRun(Facts(**facts) if facts else None, **rest), recompute(training)
    return Recomputed(whole.guarantee(found), whole.curve(found, curve))


def _skellam(
    grid: list[Any], turns: int, delta: float, sampling_rate: float, rounds: int, failure: float = 0
) -> Guarantee:
    return Grid(*grid).guarantee(turns, delta, sampling_rate, rounds, failure)


_KINDS: dict[str, Any] = {
    "run": _run,
    "plan": _plan,
    "steps": _steps,
    "dealt": _dealt,
    "weakest_client": _weakest_client,
    "filter": _filter,
    "search": _search,
    "skellam": _skellam,
    "first_noise": _first_noise,
}
