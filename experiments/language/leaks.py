"""What a tuned model gives away: its records, their membership, and planted secrets."""

import functools
import math
from typing import Any

import corpus
import jax
import numpy as np

from common import experiment
from jaxdp import attacks
from jaxdp.data import Split
from jaxdp.models import LanguageModel
from jaxdp.studies import Trials, audit_mechanism
from jaxdp.training import Job, Settings, evaluate, fit_rows


def secrets(random: np.random.Generator, count: int, owner: str = "My") -> list[str]:
    return [
        f"{owner} code is {' '.join(map(str, digits))}"
        for digits in random.integers(10, size=(count, 6))
    ]


def losses(model: LanguageModel, params: Any, split: Split) -> np.ndarray:
    return fit_rows(model, params, split, model.tokenizer.size).loss


def perplexity(model: LanguageModel, params: Any, split: Split) -> float:
    return math.exp(evaluate(model, params, split, model.tokenizer.size)[1])


def exposure(
    model: LanguageModel, params: Any, planted: list[str], others: list[str]
) -> np.ndarray:
    length = 1 + max(len(model.tokenizer.encode(text)) for text in planted + others)
    split = corpus.rows(model.tokenizer, planted + others, 8 * math.ceil(length / 8))
    totals = losses(model, params, split) * (split.labels >= 0).sum(axis=1)
    return attacks.exposure(totals[: len(planted)], totals[len(planted) :])


class Attacker:
    """Knows the untuned model, and the first three quarters of each record."""

    def __init__(self, model: LanguageModel, members: Split, others: Split, count: int) -> None:
        self._model = model
        self._sides = [
            Split(side.inputs[:count], side.labels[:count]) for side in (members, others)
        ]
        self._untuned = [losses(model, model.init(jax.random.key(0)), side) for side in self._sides]

    def attack(self, params: Any) -> dict[str, float]:
        sides = zip(self._sides, self._untuned, strict=True)
        inside, outside = (
            attacks.loss_against_reference(losses(self._model, params, s), u) for s, u in sides
        )
        found = attacks.roc(inside, outside)
        complete = functools.partial(self._model.complete, params)
        prefix = 3 * self._sides[0].inputs.shape[1] // 4
        full = [side.inputs[side.labels[:, -1] >= 0][:64].tolist() for side in self._sides]
        members, others = (attacks.extract(complete, records, prefix) for records in full)
        return {
            "membership_auc": found.auc.value,
            "tpr_1%": found.tpr_at(0.01).value,
            "extracted": float(members.extracted.mean()),
            "tokens_matched": float(members.matched.mean()),
            "tokens_matched_unseen": float(others.matched.mean()),
        }


def privacy(job: Job) -> dict[str, Any]:
    """The run's stated or claimed ε, and the audit of its mechanism on one stand-in tensor.

    With noise, the audit has the run's noise, sampling rate and steps. Without, one step is enough
    to refute.
    """
    settings = job.config.flags()
    plan = job.plan
    claim = job.stage and job.stage.claim
    elements = 64
    given: dict[str, Any] = {"mechanism": settings["mechanism"], "max_norm": settings["max_norm"]}
    if job.stage:
        given["block_size"] = 1  # the finest shuffle, which hides the most
    if plan:
        given |= {"noise_multiplier": plan.noise_multiplier, "delta": plan.delta}
        given |= {"block_size": elements // 4} if "block_size" in given else {}
    trials = Trials(100 if experiment.is_smoke() else 5000, plan.steps if plan else 1, elements)
    audited = audit_mechanism(
        Settings(**given), trials, seed=0, sampling_rate=plan.sampling_rate if plan else 1
    )
    return {
        "epsilon": plan.guarantee_after(plan.steps).epsilon if plan else None,
        "claimed_epsilon": claim.epsilon if claim else None,
        "audited_lower_bound": audited.verdict.epsilon_lower_bound,
    }
