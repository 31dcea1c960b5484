"""From a command's settings to a learner, which trains on any subset of a pool."""

import functools

import jax
import jax.numpy as jnp
import optax

from jaxdp.accounting.schedule import count_steps
from jaxdp.data.dataset import Split
from jaxdp.models.model import Model
from jaxdp.training.learner import Learner
from jaxdp.training.mechanisms import make_plan, make_shuffling
from jaxdp.training.optimizers import build_optimizer
from jaxdp.training.settings import Settings
from jaxdp.transforms.aggregate import dp_aggregate, mean_over_examples


def build_learner(model: Model, settings: Settings, pool: Split, num_members: int) -> Learner:
    """A learner with resolved `settings`. Any noise or shuffle is that of a run on `num_members` examples."""
    aggregate, init = mean_over_examples(), functools.partial(model.init, inputs=jnp.asarray(pool.inputs[:1]))
    if plan := make_plan(settings, num_members, None):
        aggregate = dp_aggregate(plan.max_norm, plan.noise_multiplier, plan.batch_size, clipping=plan.clipping)
    length = count_steps(num_members, settings.batch_size or 0, settings.epochs, None, settings.sampling or "shuffle")
    shapes, promised = jax.eval_shape(init, jax.random.key(0)), plan.guarantee_after(length) if plan else None
    shuffle = make_shuffling(settings, shapes, length, num_members, promised).transform
    return Learner(
        init=init,
        loss=model.loss,
        optimizer=lambda steps: optax.chain(aggregate, shuffle, build_optimizer(settings, steps, plan)),
        pool=jax.device_put(pool),
        batch_size=int(settings.batch_size or 0),
        epochs=float(settings.epochs or 0),
        sampling=settings.sampling or "shuffle",
        shared=model.frozen,
    )
