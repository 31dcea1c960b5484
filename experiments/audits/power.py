"""What the auditor finds in broken mechanisms, and how often it accuses sound ones.

python experiments/audits/power.py --size=cpu
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import planted
from scipy import special

import jaxdp
from common import experiment
from common.tables import Row
from jaxdp import attacks
from jaxdp.data import load
from jaxdp.studies import OneRun, RunAudit, Trials, audit_mechanism
from jaxdp.training import Settings

SEEDS = {"smoke": 1, "cpu": 5, "paper": 50}


def summarize(audit: str, mechanism: str, claim: float | None, bounds: list[float]) -> Row:
    refuted = None if claim is None else sum(bound > claim for bound in bounds)
    spread = {"median_lower_bound": float(np.median(bounds)), "range": [min(bounds), max(bounds)]}
    return {
        "audit": audit,
        "mechanism": mechanism,
        "claim": claim,
        **spread,
        "refuted": refuted,
        "audits": len(bounds),
    }


def of_verdicts(audit: str, mechanism: str, verdicts: list[Any]) -> Row:
    return summarize(
        audit, mechanism, verdicts[0].epsilon, [verdict.epsilon_lower_bound for verdict in verdicts]
    )


def randomised_response() -> Iterator[Row]:
    for epsilon in (1.0, 3.0):
        chances = special.expit([[epsilon], [-epsilon]])
        answers = [np.random.default_rng(seed).random((2, 2000)) < chances for seed in range(200)]
        bounds = [
            attacks.epsilon_lower_bound(inside, outside, delta=0) for inside, outside in answers
        ]
        yield summarize("2,000 trials, δ = 0", "randomised response", epsilon, bounds)


def transforms(seeds: range) -> Iterator[Row]:
    trials = (
        Trials(trials=500, tensor_size=256) if experiment.is_smoke() else Trials(tensor_size=256)
    )
    name = f"{trials.trials:,} trials"
    for bug in planted.BUGS[: 1 if experiment.is_smoke() else None]:
        mechanism, params = planted.dp_sgd(bug), np.zeros(64, np.float32)
        verdicts = [
            jaxdp.audit(
                mechanism, epsilon=1, delta=1e-5, params=params, trials=trials.trials, seed=s
            )
            for s in seeds
        ]
        yield of_verdicts(name, f"DP-SGD, {bug}", verdicts)
    for label in () if experiment.is_smoke() else ("dpsgd", "blogs_gaussian", "blogs"):
        yield of_verdicts(
            name,
            label,
            [audit_mechanism(Settings(mechanism=label), trials, seed=s).verdict for s in seeds],
        )


def runs(seeds: range) -> Iterator[Row]:
    digits, private = load("digits"), Settings(epsilon=4)
    cases = {
        "dpsgd, full batch, gradient canaries": (private, OneRun()),
        "the same, by the f-DP test": (private, OneRun(test="fdp")),
        "dpsgd, input canaries": (Settings(model="mlp", epsilon=4), OneRun("input", 500)),
        "none, input canaries": (
            Settings(model="mlp", mechanism="none", epochs=200, learning_rate=0.03),
            OneRun("input", 500),
        ),
    }
    for name, (settings, audit) in list(cases.items())[: 1 if experiment.is_smoke() else None]:
        verdicts = [RunAudit(settings, digits, audit, 0.95, seed).run().verdict for seed in seeds]
        yield of_verdicts("one run on digits", name, verdicts)


def main() -> None:
    seeds = range(SEEDS[experiment.SIZE.value])
    rows = [*randomised_response(), *transforms(seeds), *runs(seeds)]
    experiment.write(
        "audit_power",
        rows,
        panels="audit",
        labels=["mechanism", "claim"],
        bars="median_lower_bound",
    )


if __name__ == "__main__":
    experiment.start(main)
