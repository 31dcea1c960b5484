"""One private step's two halves: clipping a batch, and releasing its noisy mean."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxdp.gradients.per_example import from_updates
from jaxdp.gradients.rounding import on_accelerator
from jaxdp.transforms.checks import LEAST_SETTING, MOST_SETTING, check_placement
from jaxdp.transforms.clipping import Clipped, Clipping, clip, steadied
from jaxdp.transforms.correlation import Correlation, marginal_stddevs
from jaxdp.transforms.gaussian import standard_normals
from jaxdp.transforms.keys import Key
from jaxdp.transforms.noise import Draw, NoiseState, add_noise, draw_normals, start_noise

# Andrew et al.'s noise on the share of votes, unless that would take more than this share of a
# step's budget.
_VOTE_NOISE, _MOST_VOTE_SHARE = 0.05, 0.1


class Levels(NamedTuple):
    """The settings of one step."""

    max_norm: Any
    noise_multiplier: Any
    batch_size: Any


class ReleaseState(NamedTuple):
    noise: NoiseState
    adapted: dict[str, jax.Array]  # the levels that follow what was released
    memory: list[jax.Array]  # of correlated noise. As secret as the key.


@dataclasses.dataclass(frozen=True)
class Release:
    """Guarantee: the sum and the votes together are one Gaussian mechanism at the step's noise
    multiplier.
    """

    levels_at: Callable[[Any], Levels]  # of the number of steps done
    clipping: Clipping
    key: Key | None
    correlation: Correlation | None = None
    adapts: tuple[str, ...] = ()
    draw: Draw = standard_normals

    def init(self, params: optax.Params) -> ReleaseState:
        check_placement(params)
        has_votes, memory = self.clipping.quantile is not None, []
        adapted = {
            name: jnp.float32(getattr(self.levels_at(0), name))
            for name in ((*self.adapts, "max_norm") if has_votes else self.adapts)
        }
        if self.correlation:
            trained = [
                x
                for x in jax.tree.leaves(params)
                if jnp.issubdtype(getattr(x, "dtype", type(x)), jnp.floating)
            ]
            shapes = [jnp.shape(leaf) for leaf in trained]
            if has_votes:
                shapes.append(())
            memory = [jnp.zeros((self.correlation.copies, *shape), jnp.float32) for shape in shapes]
        return ReleaseState(start_noise(self.key), adapted, memory)

    def levels(self, state: ReleaseState) -> Levels:
        return self.levels_at(state.noise.count)._replace(**state.adapted)

    def finish(
        self, clipped: Clipped, max_norm: Any, state: ReleaseState
    ) -> tuple[Any, ReleaseState]:
        """`max_norm` is what the sum was clipped to, which the noise must follow."""
        _, multiplier, size = self.levels(state)
        total = steadied(clipped.total, max_norm)
        # A large draw waits for what it is shaped like. A CPU overlaps it with other sums; a GPU
        # needs their memory.
        normals, state = self._draw(
            clipped._replace(total=total) if on_accelerator() else clipped, state
        )
        if self.clipping.quantile is not None:
            spread, multiplier = _split_noise(multiplier, size)
            error = (
                add_noise(clipped.votes, normals.votes, spread, state.noise) / size
                + 0.5
                - self.clipping.quantile
            )
            moved = jnp.clip(
                max_norm * jnp.exp(-self.clipping.speed * error), LEAST_SETTING, MOST_SETTING
            )
            state = state._replace(adapted=state.adapted | {"max_norm": moved.astype(jnp.float32)})
        divisor = (
            size
            if self.clipping.output_norm is None
            else size * max_norm / self.clipping.output_norm
        )
        noisy = add_noise(total, normals.total, multiplier * max_norm, state.noise)
        return jax.tree.map(lambda leaf: leaf / jnp.asarray(divisor, leaf.dtype), noisy), state

    def stddev_schedule(self, steps: int) -> optax.Schedule:
        """The noise in each step's output, for levels that do not adapt."""
        growth = marginal_stddevs(self.correlation, steps) if self.correlation else jnp.ones(1)

        def stddev(count: Any) -> jax.Array:
            max_norm, multiplier, size = self.levels_at(count)
            multiplier = (
                multiplier if self.clipping.quantile is None else _split_noise(multiplier, size)[1]
            )
            return (
                multiplier
                * (self.clipping.output_norm or max_norm)
                / size
                * growth.at[count].get(mode="clip")
            )

        return stddev

    def transform(self) -> optax.GradientTransformation:
        def update(
            grads: Any, state: ReleaseState, params: optax.Params | None = None
        ) -> tuple[Any, ReleaseState]:
            max_norm = self.levels(state).max_norm
            return self.finish(
                clip(from_updates(grads, params), max_norm, self.clipping), max_norm, state
            )

        return optax.with_extra_args_support(optax.GradientTransformation(self.init, update))

    def _draw(self, like: Clipped, state: ReleaseState) -> tuple[Clipped, ReleaseState]:
        normals, noise = draw_normals(like, state.noise, self.draw)
        if self.correlation is None:
            return normals, state._replace(noise=noise)
        leaves, structure = jax.tree.flatten(normals)
        stepped = [
            self.correlation.step(*pair, state.noise.count)
            for pair in zip(leaves, state.memory, strict=True)
        ]
        correlated, memory = map(list, zip(*stepped, strict=True))
        return jax.tree.unflatten(structure, correlated), state._replace(noise=noise, memory=memory)


def _split_noise(multiplier: Any, size: Any) -> tuple[jax.Array, jax.Array]:
    """The votes' noise, and the gradients' multiplier once they have paid for it."""
    spread = jnp.maximum(_VOTE_NOISE * size, multiplier / (2 * math.sqrt(_MOST_VOTE_SHARE)))
    return spread, multiplier / jnp.sqrt(1 - jnp.square(multiplier / (2 * spread)))
