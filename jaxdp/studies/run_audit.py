"""Audits the trainer itself, from one run with canaries (Steinke, Nasr and Jagielski 2023)."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdp import attacks
from jaxdp.accounting.budget import choose_delta
from jaxdp.accounting.guarantee import round_down
from jaxdp.data.dataset import Dataset
from jaxdp.data.limits import check_size
from jaxdp.errors import InputError, require_count, require_share
from jaxdp.studies import canaries
from jaxdp.studies.arguments import seeded
from jaxdp.studies.audit_settings import OneRun
from jaxdp.studies.verdict import Audited, Finding, Verdict
from jaxdp.training.evaluation import fit_rows
from jaxdp.training.job import prepare
from jaxdp.training.outcome import Outcome, Progress
from jaxdp.training.settings import Settings
from jaxdp.training.trainer import fit

MOST_CANARIES = 10**6
_ROWS_AT_ONCE, _GUESSED_SHARE = 256, 0.025


class RunAudit:
    """The audit behind `jaxdp audit --canaries`.

    Making one checks its settings, and `run` carries it out.

    Args:
        settings, dataset: the training run to audit.
        audit: the canaries and the test.
        confidence: a true claim is refuted with probability at most 1 minus this.
        seed: for a repeatable audit.

    Example:
        >>> settings = Settings(mechanism="none", epochs=1)
        >>> audit = RunAudit(settings, jaxdp.data.load("digits"), OneRun(num_canaries=200), 0.95, 0)
        >>> audit.run().verdict.epsilon_lower_bound > 2
        True
    """

    def __init__(
        self,
        settings: Settings,
        dataset: Dataset,
        audit: OneRun,
        confidence: float,
        seed: int | None,
    ) -> None:
        require_share(confidence=confidence)
        if audit.canaries == "input" and settings.spec.generates:
            raise InputError(
                f"--model={settings['model']} has no loss on a row for an attack to read. "
                "Use --canaries=gradient."
            )
        self._audit, self._confidence = _resolve(audit, dataset), confidence
        self.reads_real_rows = audit.canaries == "input" and not dataset.is_text
        count, random = int(self._audit.num_canaries or 0), seeded(seed)
        self._included = random.random(count) < 0.5
        if audit.canaries == "gradient":
            data = canaries.with_gradient_canaries(dataset, self._included)
        else:
            data, self._inputs = canaries.with_input_canaries(dataset, self._included, random)
        size = len(data.train.labels)
        if settings["batch_size"] is None and audit.canaries == "gradient":
            rows = None if settings.spec.is_pretrained or settings.spec.generates else _ROWS_AT_ONCE
            settings = settings | {
                "batch_size": size,
                "microbatch_size": settings["microbatch_size"] or rows,
            }
        wrapper = canaries.CanaryWeights(count) if audit.canaries == "gradient" else None
        self.job = prepare(settings, data, seed, wrapper=wrapper)
        plan = self.job.plan
        is_even = not (settings["batch_schedule"] or settings["noise_decay"])
        if audit.test == "fdp" and not (
            plan and is_even and (plan.sampling, plan.sampling_rate) == ("poisson", 1)
        ):
            raise InputError(
                "--test=fdp assumes a Gaussian curve, which only full batches with "
                "planned noise claim. "
                f"Use --test=steinke, or --mechanism=dpsgd with --batch_size={size} throughout."
            )

    def run(self, report: Callable[[Progress], None] = lambda _: None) -> Audited:
        """Returns the `verdict`, with the run's `guarantee` or `claim`."""
        outcome, made = fit(self.job, report), int(self._audit.num_guesses or 0)
        stated = outcome.guarantee or outcome.claim
        delta = stated.delta if stated else choose_delta(None, len(self.job.dataset.train.labels))
        guesses = attacks.guess_canaries(
            self._scores(outcome), self._included, num_in=made - made // 2, num_out=made // 2
        )
        level: dict[str, Any] = {"delta": delta, "confidence": self._confidence}
        gaussian = attacks.one_run_gaussian_estimate(guesses, **level)
        view = "every update" if self._audit.canaries == "gradient" else "the last model's losses"
        notes = [
            f"Seeing {view}, the attacker got {guesses.correct:,} of {made:,} guesses right, "
            f"among {guesses.canaries:,} canaries."
        ]
        looks_for = f"{self._audit.canaries} canaries that the run gives away"
        name, test = "the f-DP test", attacks.one_run_gaussian_estimate
        if self._audit.test != "fdp":
            name, test = "Steinke et al.'s test", attacks.one_run_lower_bound
            notes.append(
                "An estimate that assumes a Gaussian curve, and decides nothing here: ε ≈ "
                f"{round_down(gaussian, 3)}."
            )
        if outcome.block_sizes:
            notes.append(
                "A shuffle hides these canaries from this attack. "
                "The audit without canaries looks past it."
            )
        guarantee = outcome.guarantee
        if self.reads_real_rows:
            notes.append(
                "The canaries are training rows, and were read without noise, so no ε "
                "covers this report."
            )
            guarantee = guarantee and dataclasses.replace(
                guarantee, not_covered=(*guarantee.not_covered, "this audit")
            )
        findings = (Finding(name, looks_for, test(guesses, **level)),)
        reach = test(guesses._replace(correct=made), **level)
        claim = stated.epsilon if stated else None
        verdict = Verdict(
            claim, delta, self._confidence, "zero_out", findings, reach, "guesses", tuple(notes)
        )
        details = {
            "guesses": guesses._asdict(),
            "gaussian_epsilon_estimate": gaussian,
            f"{self.job.dataset.held_out_name}_{self.job.dataset.metric.key}": outcome.curve[
                -1
            ].accuracy,
            "settings": outcome.settings | dataclasses.asdict(self._audit),
        }
        return Audited(verdict, guarantee, outcome.claim, details)

    def _scores(self, outcome: Outcome) -> np.ndarray:
        if self._audit.canaries == "gradient":
            return np.asarray(outcome.params["canaries"][:, 0])
        before, after = (
            fit_rows(outcome.model, params, self._inputs, self.job.dataset.num_classes).loss
            for params in (self.job.initial, outcome.params)
        )
        return attacks.loss_against_reference(after, before)


def _resolve(audit: OneRun, dataset: Dataset) -> OneRun:
    takes_rows = audit.canaries == "input" and not dataset.is_text
    most = len(dataset.train.labels) - 1 if takes_rows else MOST_CANARIES
    usual = 20_000 if audit.canaries == "gradient" and not dataset.is_text else min(1000, most // 2)
    count = usual if audit.num_canaries is None else audit.num_canaries
    made = (
        min(count, max(100, round(_GUESSED_SHARE * count)))
        if audit.num_guesses is None
        else audit.num_guesses
    )
    require_count(1, num_canaries=count, num_guesses=made)
    if count > most or made > count:
        raise InputError(
            f"--num_canaries={count} with --num_guesses={made} is out of range. "
            f"Use at most {most:,} canaries, and no more guesses than canaries."
        )
    check_size(f"--num_canaries={count}", count * dataset.train.inputs[0].nbytes, fix="Use fewer")
    return dataclasses.replace(audit, num_canaries=count, num_guesses=made)
