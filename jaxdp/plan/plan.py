"""`Plan`: the sampler, the noise and the ledger of one run, which must agree."""

import dataclasses
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax

from jaxdp.accounting import budget
from jaxdp.accounting.guarantee import SEEDED, Guarantee
from jaxdp.accounting.schedule import count_steps
from jaxdp.errors import InputError, require_count, require_positive
from jaxdp.gradients.per_example import PerExampleGrads
from jaxdp.plan import aggregate
from jaxdp.plan.aggregate import AggregateState, ClippedSum
from jaxdp.sampling.batches import Batch, open_reader
from jaxdp.sampling.samplers import SAMPLERS
from jaxdp.transforms.aggregate import noisy_mean
from jaxdp.transforms.checks import check_settings
from jaxdp.transforms.keys import Key, sampling_key


class Plan:
    """One DP-SGD run: draws its batches, clips and noises their gradients, and accounts for both.

    Its settings are read-only attributes. Its ledger is the number of batches drawn.

    Args:
        num_examples: the length of the data, which is treated as public.
        batch_size: the batch size; under Poisson sampling, its expectation.
        noise_multiplier: the noise's standard deviation, in units of `max_norm`.
        max_norm: the largest norm that one example's gradient keeps.
        epochs: the run's length, rounded to whole steps. Give this or `steps`.
        steps: the run's length.
        delta: δ, under 1/N. By default 1e-5, or 1/(10N) where 1e-5 is not under 1/N.
        sampling: "poisson", "fixed" or "shuffle".
        key: a JAX key or integer seed, for a repeatable run. The guarantee fails against whoever
            knows it. By default keys come from the operating system.
        unit: "example", or "user" if each item of the data is all that one user has.
    """

    def __init__(
        self,
        *,
        num_examples: int,
        batch_size: float,
        noise_multiplier: float,
        max_norm: float,
        epochs: float | None = None,
        steps: int | None = None,
        delta: float | None = None,
        sampling: str = "poisson",
        key: Key | None = None,
        unit: str = "example",
    ) -> None:
        check_settings(require_positive, noise_multiplier=noise_multiplier, max_norm=max_norm)
        budget.require_noise(noise_multiplier)
        check_settings(require_positive, **{"noise_multiplier × max_norm": noise_multiplier * max_norm})
        if unit not in ("example", "user"):
            raise InputError(f"unit={unit} is unknown. Use example or user.")
        self.unit = unit
        self.steps = count_steps(num_examples, batch_size, epochs, steps, sampling)
        self.num_examples, self.batch_size = int(num_examples), float(batch_size) if batch_size % 1 else int(batch_size)
        self.noise_multiplier, self.max_norm = float(noise_multiplier), float(max_norm)
        self.delta = budget.choose_delta(delta, num_examples)
        self.sampling, self.sampling_rate = sampling, self.batch_size / self.num_examples
        budget.check_run(self.sampling_rate, self.steps, self.delta, sampling)
        self._sampler = SAMPLERS[sampling](self.num_examples, self.batch_size, sampling_key(key))
        self._key, self._serials = key, itertools.count()
        self._drawn = self._merges = 0

    @classmethod
    def calibrate(
        cls,
        *,
        num_examples: int,
        batch_size: float,
        epsilon: float,
        max_norm: float,
        epochs: float | None = None,
        steps: int | None = None,
        delta: float | None = None,
        sampling: str = "poisson",
        key: Key | None = None,
        unit: str = "example",
    ) -> "Plan":
        """The plan with the least noise whose whole run spends at most `epsilon`."""
        steps = count_steps(num_examples, batch_size, epochs, steps, sampling)
        delta = budget.choose_delta(delta, num_examples)
        noise_multiplier = budget.calibrate_noise(
            epsilon=epsilon, sampling_rate=batch_size / num_examples, steps=steps, delta=delta, sampling=sampling
        )
        return cls(
            num_examples=num_examples,
            batch_size=batch_size,
            noise_multiplier=noise_multiplier,
            max_norm=max_norm,
            steps=steps,
            delta=delta,
            sampling=sampling,
            key=key,
            unit=unit,
        )

    def batches(self, data: Any) -> Iterator[Batch]:
        """Yields `(batch, mask)` for each step that is left in the budget.

        `data` is a pytree of arrays with one row per example, or any source of single examples
        with `__len__` and `__getitem__`. Batches are padded with zeros to one of a few sizes.
        A second call goes on where the first stopped, and raises once the budget is spent.
        """
        read = open_reader(data, self.num_examples)
        return (read(indices, self._sampler.padded_size(len(indices))) for indices in self._draws())

    def microbatches(self, data: Any, size: int) -> Iterator[Iterator[Batch]]:
        """Like `batches`, but yields each step as one or more `(batch, mask)` pieces of `size` rows."""
        require_count(1, microbatch_size=size)
        read = open_reader(data, self.num_examples)

        def pieces(indices: np.ndarray) -> Iterator[Batch]:
            starts = range(0, max(len(indices), 1), size)
            self._merges += len(starts) - 1
            return (read(indices[start : start + size], size) for start in starts)

        return map(pieces, self._draws())

    def accumulate(self, total: ClippedSum | None, grads: PerExampleGrads) -> ClippedSum:
        """Clips a microbatch's gradients and adds them to `total`, which starts each step as None.

        Jittable. Give the last result to the optimizer in place of the gradients.
        """
        return aggregate.accumulate(total, grads, self.max_norm)

    def aggregate(self) -> optax.GradientTransformation:
        """`dp_aggregate` with this plan's settings. It goes first in the chain."""
        noise = noisy_mean(self.noise_multiplier * self.max_norm, self.batch_size, self._key)
        return aggregate.aggregate(self.max_norm, self._checksum(), noise, self._serials)

    def guarantee(self, state: Any) -> Guarantee:
        """The guarantee for the batches drawn so far. `state` is, or holds, the optimizer's state.

        Guarantee: raises unless the noise came from this plan, at most once for each batch, and
        each sum held the pieces of one batch.
        """
        nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, AggregateState))
        states = [node for node in nodes if isinstance(node, AggregateState)]
        if not states or any(np.any(np.asarray(found.settings) != self._checksum()) for found in states):
            raise InputError("This state does not come from this plan's aggregate(). Pass its optimizer's state.")
        draws = sum(int(np.sum(found.noise.count)) for found in states)
        if draws > self._drawn:
            raise InputError(
                f"Noise was drawn {draws:,} times for {self._drawn:,} batches, so no guarantee holds. "
                "Take every batch from this plan, and make one update with each."
            )
        if sum(int(np.sum(found.merges)) for found in states) > self._merges:
            raise InputError(
                "One draw of noise covered more than one batch, so no guarantee holds. Accumulate only the "
                "pieces of one step of plan.microbatches, starting from None each step."
            )
        keys = np.concatenate([np.reshape(found.noise.key, (-1, 2)) for found in states])
        # Prefetching or an early stop leaves some batches unused, but not all of them.
        if len(np.unique(keys, axis=0)) < len(keys) or (draws <= 1 and self._drawn > draws + 2):
            raise InputError(
                f"The same noise seems to have been reused: {draws:,} draws for {self._drawn:,} batches. "
                "Pass each update's new state to the next update, and the last one here."
            )
        return self.guarantee_after(self._drawn)

    def guarantee_after(self, steps: int) -> Guarantee:
        """The guarantee that the run will have after `steps` steps, if it follows the plan."""
        found = budget.account(self.noise_multiplier, self.sampling_rate, steps, self.delta, self.sampling)
        public = (f"the number of training {self.unit}s", *found.not_covered[1:]) + (SEEDED,) * (self._key is not None)
        return dataclasses.replace(found, unit=self.unit, not_covered=public)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) and not name.startswith("_"):
            raise AttributeError(f"A plan's {name} cannot change, or its ledger would be wrong. Make a new plan.")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"Plan({settings})"

    def _checksum(self) -> int:
        return zlib.crc32(f"{self} {self._sampler.key}".encode()) >> 1

    def _draws(self) -> Iterator[np.ndarray]:
        if self._drawn >= self.steps:
            raise InputError(f"The budget is spent: all {self.steps:,} batches were drawn. Plan a longer run.")

        def remaining() -> Iterator[np.ndarray]:
            while self._drawn < self.steps:
                self._drawn += 1
                yield self._sampler.indices(self._drawn - 1)

        return remaining()
