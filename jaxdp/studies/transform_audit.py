"""Audits any optax transform, by running it many times on batches that differ in one gradient."""

import collections
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from jaxdp import attacks
from jaxdp.attacks.bounds import check_delta
from jaxdp.errors import (
    InputError,
    require_count,
    require_non_negative,
    require_positive,
    require_share,
    spelt,
)
from jaxdp.studies.arguments import seeded
from jaxdp.studies.audit_settings import NEIGHBOURINGS
from jaxdp.studies.verdict import Finding, Verdict
from jaxdp.transforms.chacha import KEY_WORDS

Mechanism: TypeAlias = (
    optax.GradientTransformation | Callable[[jax.Array], optax.GradientTransformation]
)

MOST_TRIALS, MOST_ELEMENTS = 10**7, 2**24
_OTHER_ROWS, _ELEMENTS_AT_ONCE, _ORIENTING_SHARE, _MOST_SHAPES = 15, 2**18, 0.05, 4
_NO_RANDOMNESS = (
    "Every trial gave the same scores. If the transform has a seed of its own, "
    "pass a function from a key to the transform, so that each trial gets another."
)


class _Seen(NamedTuple):
    """What the attacker notes of a run's updates."""

    along: jax.Array  # their sum, along the canary
    last_change: jax.Array  # the last but one less the last, along the canary
    size: jax.Array
    peak: jax.Array


class _Test(NamedTuple):
    name: str
    looks_for: str
    others: np.ndarray  # the batch without the canary, in units of the clip norm
    canary: np.ndarray
    statistic: str = "along"


def default_params(size: int = 256) -> dict[str, jax.Array]:
    """About `size` elements: two tensors of one shape and a small one, since some faults lie
    between tensors.
    """
    twin, small = jnp.zeros(max(15 * size // 32, 1)), jnp.zeros(max(size // 16, 1))
    return {"first": twin, "second": twin, "small": small}


def _tests(params: Any, neighbouring: str) -> list[_Test]:
    random, size = np.random.default_rng(0), optax.tree.size(params)
    even, spike = random.choice([-1, 1], size) / np.sqrt(size), np.eye(1, size)[0]
    # Not zeros, which a transform may divide by their norm.
    quiet = random.normal(size=(_OTHER_ROWS, size)) * 1e-4 / np.sqrt(size)
    tests = [
        _Test("a canary at the clip norm", "too little noise", quiet, even),
        _Test("a very large canary", "missing or partial clipping", quiet, 1e4 * even),
        _Test(
            "a canary opposed to the rest",
            "clipping after the sum",
            quiet - 100 * even,
            3000 * even,
        ),
        _Test(
            "the difference of two steps", "noise that is used again", quiet, even, "last_change"
        ),
        _Test("the largest value", "values that are moved and not hidden", quiet, spike, "peak"),
        _Test(
            "one row against two",
            "a divisor that depends on the batch",
            quiet[:1],
            quiet[1],
            "size",
        ),
    ]
    between = [
        _Test(name, looks_for, quiet, canary)
        for name, looks_for, canary in _tensor_canaries(params, even)
    ]
    return (tests if neighbouring == "add_or_remove" else tests[:-1]) + between


def _tensor_canaries(params: Any, signs: np.ndarray) -> Iterator[tuple[str, str, np.ndarray]]:
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(params) if jnp.size(leaf)]
    owners = np.repeat(np.arange(len(shapes)), [math.prod(shape) for shape in shapes])
    if len(shapes) > 1:
        for shape in sorted(set(shapes), key=lambda shape: (math.prod(shape), shape))[
            :_MOST_SHAPES
        ]:
            alone = signs * (owners == shapes.index(shape))
            yield (
                f"a canary in one tensor of shape {shape}",
                "a tensor without noise",
                alone / np.linalg.norm(alone),
            )
    if twins := [shape for shape, count in collections.Counter(shapes).items() if count > 1]:
        first, second = [index for index, shape in enumerate(shapes) if shape == twins[0]][:2]
        opposed = (owners == first).astype(float) - (owners == second)
        yield (
            "opposite canaries in two tensors",
            "noise that tensors share",
            opposed / np.linalg.norm(opposed),
        )


def audit(
    mechanism: Mechanism,
    *,
    epsilon: float | None,
    delta: float,
    max_norm: float = 1.0,
    steps: int = 1,
    sampling_rate: float = 1.0,
    neighbouring: str = "add_or_remove",
    params: Any = None,
    trials: int = 100_000,
    confidence: float = 0.95,
    seed: int | None = None,
) -> Verdict:
    """Tests the claim that `steps` updates of a transform are (ε, δ)-private for one example.

    The result has `.refuted`, `.epsilon_lower_bound` and `.findings`, and prints as a report. An
    audit can refute a claim, and never prove one.

    Guarantee: a true claim is refuted with probability at most 1 − confidence.

    Args:
        mechanism: a jittable transform from per-example gradients, as arrays of shape
            (B, *param.shape), to an update. Each trial replaces the keys in its state. If it keeps
            its randomness elsewhere, give a function from a JAX key to the transform.
        epsilon, delta: the claim. With `epsilon=None`, the audit only measures.
        max_norm: the transform's clip norm, which sets the canaries' scale.
        steps: how many updates the claim covers. At 1, it must also survive a second update without
            the example.
        sampling_rate: the chance that the example is in each batch, if the claim counts on Poisson
            sampling.
        neighbouring: "add_or_remove", or "zero_out" for a claim that takes the batch's size as
            public. A claim for replacing an example implies the latter.
        params: the parameters to run it on; by default three vectors, with 256 elements in all.
        trials: for each test, with and without its canary. Clipping after the sum takes about
            100,000.
        confidence: for all tests together.
        seed: for a repeatable result.

    Returns:
        The verdict.

    Example:
        >>> too_little_noise = jaxdp.dp_aggregate(1.0, noise_multiplier=0.1, expected_batch_size=16)
        >>> jaxdp.audit(too_little_noise, epsilon=1, delta=1e-5, trials=500, seed=0).refuted
        True
    """
    require_positive(max_norm=max_norm)
    require_non_negative(epsilon=epsilon or 0)
    require_count(1, steps=steps)
    require_count(20, trials=trials)
    require_share(confidence=confidence)
    check_delta(delta)
    params = default_params() if params is None else params
    size = optax.tree.size(params)
    if not 0 < sampling_rate <= 1:
        raise InputError(
            f"{spelt('sampling_rate')}={sampling_rate} is out of range. "
            "Use a number above 0, up to 1."
        )
    if neighbouring not in NEIGHBOURINGS:
        raise InputError(
            f"{spelt('neighbouring')}={neighbouring} is unknown. "
            f"Use one of: {', '.join(NEIGHBOURINGS)}."
        )
    if trials > MOST_TRIALS or not 0 < size <= MOST_ELEMENTS:
        raise InputError(
            f"{spelt('trials')}={trials} on {size:,} parameters is out of range. "
            f"Use at most {MOST_TRIALS:,} trials, and 1 to {MOST_ELEMENTS:,} parameters."
        )
    observe = _observer(
        _starter(mechanism, params), params, int(trials), sampling_rate, neighbouring
    )
    random, tests, findings, varied = seeded(seed), _tests(params, neighbouring), [], False
    each = 1 - (1 - confidence) / len(tests)
    for test in tests:
        present = np.ones(int(steps), bool)
        # With fresh noise, a last step without the canary costs it nothing.
        if test.statistic == "last_change":
            present = np.append(present[: max(int(steps) - 1, 1)], False)
        rows = [jnp.asarray(max_norm * part, jnp.float32) for part in (test.others, test.canary)]
        inside, outside = (
            getattr(
                observe(random.integers(2**32, size=2, dtype=np.uint32), *rows, world),
                test.statistic,
            )
            for world in (present, np.zeros_like(present))
        )
        varied |= bool((outside != outside[0]).any())
        findings.append(Finding(test.name, test.looks_for, _bound(inside, outside, delta, each)))
    reach = _bound(np.ones(int(trials)), np.zeros(int(trials)), delta, each)
    notes = () if varied else (_NO_RANDOMNESS,)
    return Verdict(
        epsilon, delta, confidence, neighbouring, tuple(findings), reach, "trials", notes
    )


def _starter(
    mechanism: Any, params: Any
) -> Callable[[jax.Array], tuple[optax.GradientTransformation, Any]]:
    """From a trial's key to its transform and that transform's first state."""
    if hasattr(mechanism, "update"):
        state = mechanism.init(params)
        return lambda key: (mechanism, _with_new_keys(state, key))

    def start(key: jax.Array) -> tuple[optax.GradientTransformation, Any]:
        transform = mechanism(key) if callable(mechanism) else None
        if transform is None or not hasattr(transform, "update"):
            raise InputError(
                "The mechanism is not an optax transform. "
                "Give one, or a function from a key to one."
            )
        return transform, transform.init(params)

    return start


def _with_new_keys(state: Any, key: jax.Array) -> Any:
    def renew(leaf: Any, key: jax.Array) -> Any:
        if not hasattr(leaf, "dtype"):
            return leaf
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            words = jax.random.bits(key, jax.random.key_data(leaf).shape, jnp.uint32)
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(leaf))
        is_raw_key = leaf.dtype == jnp.uint32 and leaf.shape[-1:] in ((2,), (KEY_WORDS,))
        return jax.random.bits(key, leaf.shape, jnp.uint32) if is_raw_key else leaf

    leaves, structure = jax.tree.flatten(state)
    return jax.tree.unflatten(structure, map(renew, leaves, jax.random.split(key, len(leaves))))


def _observer(
    start: Callable[[jax.Array], Any],
    params: Any,
    trials: int,
    sampling_rate: float,
    neighbouring: str,
) -> Callable[..., _Seen]:
    flat, unravel = ravel_pytree(params)

    def trial(key: jax.Array, others: jax.Array, canary: jax.Array, present: jax.Array) -> _Seen:
        start_key, sampling_key = jax.random.split(key)
        transform, state = start(start_key)
        if sampling_rate < 1:
            present &= jax.random.bernoulli(sampling_key, sampling_rate, present.shape)
        blank = jnp.zeros((int(neighbouring == "zero_out"), len(canary)), canary.dtype)
        direction = canary / jnp.abs(canary).max()

        def update(state: Any, row: jax.Array) -> tuple[Any, jax.Array]:
            batch = jax.vmap(unravel)(jnp.concatenate([others, row]).astype(flat.dtype))
            updates, state = transform.update(batch, state, params)
            if jax.tree.map(jnp.shape, updates) != jax.tree.map(jnp.shape, params):
                raise InputError(
                    "The transform did not reduce the per-example gradients to one update. "
                    "If it takes a batch's gradient, chain jaxdp.mean_over_examples() before it."
                )
            values = ravel_pytree(updates)[0].astype(canary.dtype)
            return state, jnp.stack(
                [(values * direction).sum(), jnp.square(values).sum(), jnp.abs(values).max()]
            )

        def step(state: Any, is_present: jax.Array) -> tuple[Any, jax.Array]:
            return jax.lax.cond(
                is_present, lambda: update(state, canary[None]), lambda: update(state, blank)
            )

        along, sizes, peaks = jax.lax.scan(step, state, present)[1].T
        return _Seen(along.sum(), along[-2:][0] - along[-1], sizes.sum(), peaks.max())

    at_once = min(trials, max(1, _ELEMENTS_AT_ONCE // len(flat)))

    @jax.jit
    def observe(words: jax.Array, *world: jax.Array) -> _Seen:
        keys = jax.random.split(
            jax.random.wrap_key_data(words, impl="threefry2x32"), (-(-trials // at_once), at_once)
        )
        seen = jax.lax.map(jax.vmap(lambda key: trial(key, *world)), keys)
        return jax.tree.map(lambda column: column.ravel()[:trials], seen)

    return observe


def _bound(inside: Any, outside: Any, delta: float, confidence: float) -> float:
    """An optimizer may flip the update's sign, so a few trials are spent on finding which way is
    "in".
    """
    spent = max(1, int(_ORIENTING_SHARE * len(inside)))
    first, second = (
        np.nan_to_num(np.asarray(side, np.float64), nan=np.finfo(float).max)
        for side in (inside, outside)
    )
    sign = 1 if attacks.roc(first[:spent], second[:spent]).auc.value >= 0.5 else -1
    return attacks.epsilon_lower_bound(
        sign * first[spent:], sign * second[spent:], delta=delta, confidence=confidence
    )
