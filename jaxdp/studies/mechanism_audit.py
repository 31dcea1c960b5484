"""Audits one of the trainer's mechanisms, or a user's transform, apart from any model or data."""

import contextlib
import dataclasses

import jax.numpy as jnp
import optax

from jaxdp.errors import InputError, require_count
from jaxdp.mechanisms.mechanism import PlannedRun, Stage
from jaxdp.studies.audit_settings import Trials
from jaxdp.studies.transform_audit import MOST_ELEMENTS, audit, default_params
from jaxdp.studies.verdict import Audited
from jaxdp.training.settings import Settings
from jaxdp.user_code import read_name, told_in_one_line

_FIX = "Name a jittable optax transform over pytrees, or a function from a key to one."
_EXPECTED_BATCH_SIZE = 16


def audit_mechanism(
    settings: Settings,
    trials: Trials,
    confidence: float = 0.95,
    seed: int | None = None,
    sampling_rate: float = 1.0,
    pure: bool = False,
) -> Audited:
    """Attacks a mechanism alone, as `jaxdp audit` does.

    Args:
        settings: the mechanism and its claim. By default that is ε = 1 at δ = 1e-5, with a clip
            norm of 1.
        trials: how many runs, of how many steps.
        confidence: a true claim is refuted with probability at most 1 minus this.
        seed: for a repeatable audit.
        sampling_rate: the chance that the canary is in a step.
        pure: whether the claim has δ = 0.

    Returns:
        The `verdict`, with the mechanism's `guarantee` or `claim`.

    Example:
        >>> trials = Trials(200, tensor_size=4)
        >>> audited = audit_mechanism(Settings(mechanism="none"), trials, seed=0)
        >>> audited.verdict.epsilon_lower_bound > 1
        True
    """
    require_count(1, steps=trials.steps, tensor_size=trials.tensor_size)
    if trials.tensor_size > MOST_ELEMENTS:
        raise InputError(
            f"--tensor_size={trials.tensor_size} is too large to audit. "
            f"Use at most {MOST_ELEMENTS:,}."
        )
    max_norm, delta = settings["max_norm"] or 1.0, settings["delta"] or 1e-5
    if fixes_epsilon := settings.mechanism.fixes_epsilon:
        target = (settings["epsilon"] or 1.0) if settings[fixes_epsilon] is None else None
        settings = settings | {"max_norm": max_norm, "delta": delta, "epsilon": target}
    params, guarantee, claim = jnp.zeros(trials.tensor_size), None, None
    if trials.transform is not None:
        epsilon, mechanism = settings["epsilon"], read_name("transform", trials.transform, _FIX)
    else:
        own = settings.mechanism
        aggregate, guarantee = own.audited_aggregate(
            trials.steps, sampling_rate, _EXPECTED_BATCH_SIZE
        )
        stage = own.stage(params, PlannedRun(trials.steps, 1, lambda: guarantee)) or Stage(
            optax.identity()
        )
        claim, mechanism = stage.claim, optax.chain(aggregate, stage.transform)
        stated = guarantee or claim
        epsilon = stated.epsilon if stated else None
    with (
        told_in_one_line("transform", trials.transform, _FIX)
        if trials.transform
        else contextlib.nullcontext()
    ):
        verdict = audit(
            mechanism,
            epsilon=epsilon,
            delta=0 if pure else delta,
            max_norm=max_norm,
            steps=trials.steps,
            sampling_rate=sampling_rate,
            neighbouring=trials.neighbouring,
            params=default_params(trials.tensor_size) if trials.transform else params,
            trials=trials.trials,
            confidence=confidence,
            seed=seed,
        )
    shown = (
        "mechanism",
        "max_norm",
        "clip_rule",
        "clip_quantile",
        "buffers",
        "block_size",
        "padded_blocks",
    )
    used = {name: settings[name] for name in shown}
    used["mechanism"] = None if trials.transform else settings["mechanism"]
    return Audited(verdict, guarantee, claim, {"settings": used | dataclasses.asdict(trials)})
