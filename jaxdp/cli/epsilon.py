"""Converts noise to ε, or ε to noise, without training."""

import dataclasses
import json

from absl import flags

from jaxdp.accounting.schedule import count_steps
from jaxdp.cli.common import Definer, define_shared_flags
from jaxdp.errors import InputError, require_count, require_positive

_FORMS = "Give --num_examples, --batch_size and --epochs, or else --sampling_rate and --steps."


def define_flags(define: Definer) -> None:
    define.number("epsilon", None, "The target ε, to find the noise multiplier for.")
    define.number("noise_multiplier", None, "The noise in units of the clip norm, to find ε for.")
    define.count("num_examples", None, "The number of training examples, N.")
    define.count("batch_size", None, "The (expected) batch size.")
    define.number("epochs", None, "The run's length, in passes over the data.")
    define.number("sampling_rate", None, "The batch size over N, in place of --batch_size.")
    define.count("steps", None, "The run's length, in place of --epochs.")
    define_shared_flags(define)


def run(values: flags.FlagValues) -> None:
    if (values.epsilon is None) == (values.noise_multiplier is None):
        raise InputError("Give either --noise_multiplier, to find ε, or --epsilon, to find the noise.")
    sampling = values.sampling or "poisson"
    rate, steps = _rate_and_steps(values, sampling)

    from jaxdp.accounting import budget

    delta = 1e-5 if values.delta is None else values.delta
    if values.num_examples is not None:
        delta = budget.choose_delta(values.delta, values.num_examples)
    noise = values.noise_multiplier
    if noise is None:
        noise = budget.calibrate_noise(
            epsilon=values.epsilon, sampling_rate=rate, steps=steps, delta=delta, sampling=sampling
        )
    budget.require_noise(noise)
    guarantee = budget.account(noise, rate, steps, delta, sampling)
    print(json.dumps({"format_version": 1} | dataclasses.asdict(guarantee)) if values.json else guarantee)


def _rate_and_steps(values: flags.FlagValues, sampling: str) -> tuple[float, int]:
    if values.num_examples is not None:
        require_count(1, num_examples=values.num_examples)
    if values.sampling_rate is not None and values.batch_size is None and values.epochs is None:
        if values.steps is not None:
            require_positive(sampling_rate=values.sampling_rate)
            return values.sampling_rate, values.steps
    elif values.sampling_rate is None and None not in (values.num_examples, values.batch_size):
        steps = count_steps(values.num_examples, values.batch_size, values.epochs, values.steps, sampling)
        return values.batch_size / values.num_examples, steps
    raise InputError(f"The run is not described, or is described twice. {_FORMS}")
