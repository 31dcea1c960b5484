"""`Plan`: the sampler, the noise and the ledger of one run, which must agree."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdp.accounting import budget, generators
from jaxdp.accounting.guarantee import Guarantee
from jaxdp.accounting.schedule import MOST_WEIGHTS
from jaxdp.accounting.tails import FirstNoise
from jaxdp.devices.hosts import require_same
from jaxdp.errors import InputError, require_count, require_positive
from jaxdp.gradients.per_example import PerExampleGrads
from jaxdp.plan import aggregate, comparison, ledger, snapshots
from jaxdp.plan.aggregate import ClippedSum, Owner
from jaxdp.plan.conduct import FOREIGN_STATE, Conduct
from jaxdp.plan.design import Design, make_design
from jaxdp.plan.journal import Draw
from jaxdp.plan.spec import Spec, checksum
from jaxdp.plan.statistics import Noise
from jaxdp.sampling.batches import Batch, Marks, open_data
from jaxdp.sampling.buckets import Buckets, equal_microbatches
from jaxdp.sampling.prefetch import ReadAhead, Request
from jaxdp.sampling.samplers import FixedSizeSampler, needs_true_count
from jaxdp.transforms.checks import check_settings
from jaxdp.transforms.clipping import Clipping, as_clipping
from jaxdp.transforms.first_noise import first_normals
from jaxdp.transforms.gaussian import standard_normals
from jaxdp.transforms.keys import Key, Stream, host_generator, is_seeded, sampling_key, secured
from jaxdp.transforms.release import Levels, Release
from jaxdp.transforms.whitening import Whitening, check_channels, fit_whitening


class Plan:
    """One DP-SGD run: draws its batches, clips and noises their gradients, and accounts for both.

    Its settings are read-only attributes. Its ledger is the number of batches drawn.

    Args:
        num_examples: the length of the data, which is treated as public. But see `noisy_count`.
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
        clipping: a `Clipping`, or its name. If it adapts, `max_norm` is where it starts.
        secure: draw the batches and the noise from ChaCha, as `add_gaussian_noise` describes. False is for
            simulations, and the guarantee says so.
        noisy_count: `num_examples` is a noisy count, or a guess. It sets only the rate of Poisson sampling, and
            the data may have any length, which stays private. Add the count's own ε to the plan's.
        mechanism: any of the following.
            noise_schedule, batch_schedule, norm_schedule: up to 16 factors on `noise_multiplier`,
                `batch_size` or `max_norm`, each for an equal share of the steps.
            bands: correlate the noise over this many steps (DP-FTRL), for "poisson" or "shuffle".
            buffers: correlate it over the whole run, with this many copies of the parameters, for "shuffle".
            statistics_share: set about this share of the budget aside for `whiten`, such as 0.1.

    Example:
        >>> plan = jaxdp.Plan.calibrate(num_examples=100, batch_size=100, steps=2, epsilon=3, max_norm=1)
        >>> optimizer = optax.chain(plan.aggregate(), optax.sgd(0.5))
        >>> step = jaxdp.make_step(lambda w, x: jnp.square(w - x), optimizer)
        >>> state = jaxdp.fit(step, (jnp.zeros(()), optimizer.init(0.0)), plan.batches(np.ones(100)))
        >>> round(plan.guarantee(state).epsilon, 1)
        3.0
    """

    _ADAPTS: tuple[str, ...] = ()
    _COUNTS: tuple[str, ...] = ("sampling_key", "drawn", "merges", "statistics_left", "seeded", "restored_version")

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
        clipping: Clipping | str = "flat",
        secure: bool = True,
        noisy_count: bool = False,
        **mechanism: Any,
    ) -> None:
        check_levels(noise_multiplier, max_norm)
        if unit not in ("example", "user"):
            raise InputError(f"unit={unit} is unknown. Use example or user.")
        self._design = design = make_design(num_examples, batch_size, epochs, steps, delta, sampling, **mechanism)
        if noisy_count and needs_true_count(sampling):
            raise InputError(
                f"sampling={sampling} needs the true number of {unit}s, and treats it as public. "
                "Use sampling=poisson, or drop noisy_count."
            )
        self.noisy_count, self._given_key, self._restored_version = bool(noisy_count), key, snapshots.VERSION
        self.unit, self.steps, self.secure, key = unit, design.steps, bool(secure), secured(key, secure)
        self.num_examples, self.batch_size = design.num_examples, design.batch_size
        self.noise_multiplier, self.max_norm = float(noise_multiplier), float(max_norm)
        self.delta, self.sampling, self.sampling_rate = design.delta, sampling, self.batch_size / self.num_examples
        self.clipping = as_clipping(clipping)
        if self.clipping.quantile is not None and design.norm_schedule != (1,):
            raise InputError("An adaptive clip norm cannot also follow norm_schedule. Drop one of them.")
        self._spec = Spec(design, self.noise_multiplier, self.max_norm, unit, self.clipping, self.noisy_count)
        self._levels = [
            Levels(self.max_norm * s.norm, self.noise_multiplier * s.noise, s.batch_size) for s in design.stages
        ]
        for levels in self._levels:
            check_levels(levels.noise_multiplier, levels.max_norm)
        self._release = Release(self._levels_at, self.clipping, key, design.correlation(), self._ADAPTS, self._normals)
        self._weights = 0  # the most that were given noise, once known
        self._key, self._sampling_key = key, sampling_key(key)
        self._drawn, self._merges, self._seeded = 0, 0, is_seeded(key)
        in_order = bool(self._ADAPTS) or len(self._levels) > 1 or design.is_correlated
        self._conduct = Conduct(checksum(str(self._sampling_key)), in_order)
        self._statistics_noise, self._statistics_left = design.statistics_noise(self.noise_multiplier), 1.0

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
        clipping: Clipping | str = "flat",
        secure: bool = True,
        noisy_count: bool = False,
        **mechanism: Any,
    ) -> "Plan":
        """The plan with the least noise whose whole run spends at most `epsilon`."""
        design = make_design(num_examples, batch_size, epochs, steps, delta, sampling, **mechanism)
        return cls(
            num_examples=num_examples,
            batch_size=batch_size,
            noise_multiplier=design.least_noise(epsilon),
            max_norm=max_norm,
            steps=design.steps,
            delta=delta,
            sampling=sampling,
            key=key,
            unit=unit,
            clipping=clipping,
            secure=secure,
            noisy_count=noisy_count,
            **mechanism,
        )

    @staticmethod
    def compare(
        *,
        num_examples: int,
        batch_size: float,
        epsilon: float,
        epochs: float | None = None,
        steps: int | None = None,
        delta: float | None = None,
    ) -> list[comparison.Option]:
        """DP-SGD and each kind of correlated noise for one budget. The first has the least expected error.

        Each has `.settings` for `calibrate`, `.error`, `.noise_multiplier`, `.neighbouring`, and the
        `.copies` of the parameters that it keeps. No data is read, so choosing costs no privacy.
        """
        return comparison.compare(
            functools.partial(make_design, num_examples, batch_size, epochs, steps, delta), epsilon
        )

    def batches(self, data: Any, *, prefetch: bool = False) -> Iterator[Batch]:
        """Yields `(batch, mask)` for each step that is left in the budget.

        `data` is a pytree of arrays with one row per example, or any source of single examples
        with `__len__` and `__getitem__`. Batches are padded with zeros to one of a few sizes.
        A second call goes on where the first stopped, and raises once the budget is spent.

        Under `jax.set_mesh`, batches are split over the mesh, and each host reads only its own rows.
        All hosts must have the same `data`, in the same order. With `prefetch`, a thread reads ahead.
        """
        read, length = self._open(data, prefetch)
        guess = functools.partial(self._next_draw, length)
        return (self._noted(draw, read(request, guess)) for request, draw in self._draws(length))

    def microbatches(
        self, data: Any, size: int, *, prefetch: bool = False, lengths: Any = None
    ) -> Iterator[Iterator[Batch]]:
        """Like `batches`, but yields each step as one or more `(batch, mask)` pieces of `size` rows.

        `lengths` says how much of the arrays' second axis each example uses, as for padded text. A piece then holds
        at most `size` examples of about one length, cut to 16, 32, 48, 64, 96, 128 and so on.
        """
        require_count(1, microbatch_size=size)
        buckets = None if lengths is None else Buckets(data, lengths, size, self.batch_size)
        read, length = self._open(data, prefetch, buckets)
        cut = buckets.microbatches if buckets else functools.partial(equal_microbatches, size=size)

        def following(requests: list[Request], place: int) -> Request | None:
            if place + 1 < len(requests):
                return requests[place + 1]
            draw = self._next_draw(length)
            return draw and cut(draw[0])[0]

        def pieces(requests: list[Request], draw: Draw) -> Iterator[Batch]:
            self._merges += len(requests) - 1
            return (
                self._noted(draw, read(request, functools.partial(following, requests, place)), request is requests[-1])
                for place, request in enumerate(requests)
            )

        return (pieces(cut(indices), draw) for (indices, _), draw in self._draws(length))

    def accumulate(self, total: ClippedSum | None, grads: PerExampleGrads, state: Any = None) -> ClippedSum:
        """Clips a microbatch's gradients and adds them to `total`, which starts each step as None.

        Jittable. Give the last result to the optimizer in place of the gradients. A clip norm that
        moves is read from `state`, which is, or holds, the optimizer's state.
        """
        states, max_norm = aggregate.states_in(state), self._levels[0].max_norm
        if len(states) == 1:
            max_norm = self._release.levels(states[0].release).max_norm
        elif self._ADAPTS or self.clipping.quantile or len(self._design.norm_schedule) > 1:
            raise InputError("This plan's clip norm moves. Pass the optimizer's state, after the gradients.")
        return aggregate.accumulate(total, grads, max_norm, self._release, self._spec.checksum())

    def aggregate(self) -> optax.GradientTransformation:
        """`dp_aggregate` with this plan's settings. It goes first in the chain."""
        made = aggregate.aggregate(
            self._release, self._owner(), self._conduct.new_state, self._conduct.allow_for_undoing
        )

        def init(params: optax.Params) -> optax.OptState:
            votes = self.clipping.quantile is not None
            self._weights = max(self._weights, votes + sum(getattr(x, "size", 1) for x in jax.tree.leaves(params)))
            return made.init(params)

        return made._replace(init=init)

    def whiten(self, features: Any) -> Whitening:
        """A function that centres and decorrelates features, from their noisy mean and covariance.

        `features` is an array with a row for each example, which depends on that example alone. The
        covariance is over the last axis. It spends the plan's `statistics_share`, so it works once.
        A row of zeros is a blank.
        """
        features = np.asarray(features)
        check_channels(features.shape[1:])
        if len(features) != self.num_examples and not self.noisy_count:
            raise InputError(f"There are {len(features):,} rows of features. Give {self.num_examples:,}: one each.")
        return fit_whitening(features, *take_statistics(self, self._statistics_left), self.num_examples)

    @property
    def noise_stddev(self) -> optax.Schedule:
        """The noise in each element of the aggregate's output, as a function of the steps done."""
        if self._ADAPTS or (self.clipping.quantile and self.clipping.output_norm is None):
            raise InputError(
                "This plan's noise is not known beforehand. Use a plan that does not adapt, or for an "
                "adaptive norm, Clipping(output_norm=)."
            )
        return self._release.stddev_schedule(self.steps)

    def steps_left(self) -> int:
        """How many more batches the budget allows."""
        return self.steps - self._drawn

    def guarantee(self, state: Any) -> Guarantee:
        """The guarantee for the batches drawn so far. `state` is, or holds, the optimizer's state.

        Guarantee: raises unless each update that the plan has seen, in this state or in one that was dropped,
        had noise of its own from this plan, and a batch of its own, with no more rows than were drawn.
        """
        states = aggregate.states_in(state)
        if not states or not all(map(self._owner().owns, states)):
            raise InputError(FOREIGN_STATE)
        self._conduct.check(states, self._drawn, self._merges)
        return self.guarantee_after(self._drawn)

    def guarantee_after(self, steps: int) -> Guarantee:
        """The guarantee that the run will have after `steps` steps, if it follows the plan."""
        return self._named(self._design.account(self.noise_multiplier, steps))

    def snapshot(self) -> dict[str, Any]:
        """The sampler and the ledger, as plain data for a checkpoint. It holds the sampling key, so keep it secret."""
        counts = {name: getattr(self, f"_{name}") for name in self._COUNTS}
        return snapshots.write(self._spec, counts | {"secure": self.secure, "journal": self._conduct.stored()})

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Makes this new plan go on from a `snapshot`. Take the weights and the optimizer's state of its step."""
        counts = snapshots.read(snapshot, self._spec)
        if self._drawn:
            raise InputError("This plan has drawn batches, which its ledger would forget. Restore a new plan.")
        if counts["secure"] != self.secure:
            if counts["restored_version"] != 1:
                raise InputError(f"This snapshot is of a plan with secure={counts['secure']}. Make the plan with that.")
            # Format 1 had another default. The run goes on with the keys that it has.
            vars(self).update(secure=counts["secure"], _key=secured(self._given_key, counts["secure"]))
            self._release = dataclasses.replace(self._release, key=self._key)
        vars(self).update({f"_{name}": counts[name] for name in self._COUNTS if name in counts})
        self._conduct.restore(self._owner().key, counts.get("journal"), self._drawn)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) and not name.startswith("_"):
            raise AttributeError(f"A plan's {name} cannot change, or its ledger would be wrong. Make a new plan.")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"Plan({settings})"

    def _owner(self) -> Owner:
        earlier = tuple(snapshots.checksums_1(self._spec).values())
        return Owner(self._spec.checksum(), checksum(str(self._sampling_key)), earlier)

    def _named(self, found: Guarantee) -> Guarantee:
        count = () if self.noisy_count else (f"the number of training {self.unit}s",)
        found = dataclasses.replace(found, unit=self.unit, not_covered=(*count, *found.not_covered[1:]))
        if self._restored_version != 1:
            return generators.named(found, self.secure, self._seeded)
        design = None if self._ADAPTS else self._design
        found = ledger.with_first_noise(found, design, self.noise_multiplier, self._first_noise())
        return generators.named(found, self.secure, self._seeded, generators.OF_FORMAT_1)

    def _first_noise(self) -> FirstNoise:
        return FirstNoise(self.secure, self._weights or MOST_WEIGHTS)

    def _normals(self, key: jax.Array, step: jax.Array, like: Sequence[jax.Array]) -> list[jax.Array]:
        """Called as a step is traced, so a plan may be restored after its aggregate is made."""
        self._weights = max(self._weights, sum(leaf.size for leaf in like))
        return (first_normals if self._restored_version == 1 else standard_normals)(key, step, like)

    def _ledger(self) -> ledger.Ledger:
        return ledger.of_design(self._design, self.noise_multiplier, self._drawn)

    @functools.cached_property
    def _statistics_random(self) -> np.random.Generator:
        return host_generator(self._key, Stream.STATISTICS)

    def _levels_at(self, count: Any) -> Levels:
        if len(self._levels) == 1:
            return self._levels[0]
        stage = (count >= jnp.array([stage.start for stage in self._design.stages[1:]])).sum()
        return Levels(*jnp.array(self._levels, float)[stage])

    def _sampler(self) -> FixedSizeSampler:
        return self._design.sampler(self._drawn, self._sampling_key)

    def _open(self, data: Any, prefetch: bool, buckets: Buckets | None = None) -> tuple[ReadAhead, int]:
        """A reader, and the data's true length."""
        read, length = open_data(data, None if self.noisy_count else self.num_examples, marked=True)
        require_same(
            f"{self._owner()} {length}",
            "The processes made different plans, which could draw an example twice. Give all one key and one design.",
        )
        if buckets:
            read = buckets.reader(lambda cut: open_data(cut, length, marked=True)[0])
        return ReadAhead(read, prefetch), length

    def _next_draw(self, length: int) -> Request | None:
        """The next step's examples, and the rows to pad them to. This charges nothing."""
        if not self.steps_left():
            return None
        sampler = dataclasses.replace(self._sampler(), length=length)
        indices = sampler.indices(self._drawn)
        return indices, sampler.padded_size(len(indices))

    def _noted(self, draw: Draw, marked: tuple[Any, Any, Marks], is_last: bool = True) -> Batch:
        batch, mask, marks = marked
        self._conduct.mark(draw, marks.words, is_last)
        return batch, mask

    def _draws(self, length: int) -> Iterator[tuple[Request, Draw]]:
        if not self.steps_left():
            raise InputError(f"The budget is spent: all {self._drawn:,} batches were drawn. Plan a longer run.")

        def remaining() -> Iterator[tuple[Request, Draw]]:
            while request := self._next_draw(length):
                self._drawn, size = self._drawn + 1, len(request[0])
                yield request, self._conduct.issue(self._drawn - 1, size, is_everyone=size == length)

        return remaining()


def resume(plan: Plan, snapshot: dict[str, Any]) -> None:
    """`restore`, for a trainer that goes back to the snapshot's own weights, and answers for the steps that it lost."""
    plan._conduct.remembers = False
    plan.restore(snapshot)


def design_of(plan: Plan) -> Design:
    return plan._design


def ledger_of(plan: Plan) -> ledger.Ledger:
    if plan._restored_version != 1:
        return plan._ledger()
    return ledger.of_first_noise(plan._first_noise(), plan._ledger())


def take_statistics(plan: Plan, share: float) -> Noise:
    """Spends a share of what the plan has set aside. Gaussian mechanisms' inverse variances add up."""
    if plan._statistics_noise is None or not 0 < share <= plan._statistics_left:
        raise InputError("This plan has no budget left for statistics. Give statistics_share=0.1, and whiten once.")
    plan._statistics_left -= share
    return Noise(plan._statistics_noise / math.sqrt(share), plan._statistics_random)


def check_levels(noise_multiplier: float, max_norm: float) -> None:
    check_settings(require_positive, noise_multiplier=noise_multiplier, max_norm=max_norm)
    budget.require_noise(noise_multiplier)
    check_settings(require_positive, **{"noise_multiplier × max_norm": noise_multiplier * max_norm})
