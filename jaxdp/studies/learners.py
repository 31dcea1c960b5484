"""From a command's settings to a learner, which trains on any subset of a pool."""

import functools

import jax
import jax.numpy as jnp
import optax

from jaxdp.accounting.schedule import count_steps
from jaxdp.data.dataset import Split
from jaxdp.errors import InputError
from jaxdp.models.model import Model
from jaxdp.training.job import planned_run, run_size
from jaxdp.training.learner import Learner
from jaxdp.training.optimizers import build_optimizer
from jaxdp.training.settings import Settings
from jaxdp.transforms.aggregate import dp_aggregate, mean_over_examples


def build_learner(model: Model, settings: Settings, pool: Split, num_members: int) -> Learner:
    """A learner with resolved `settings`. Any noise or shuffle is that of a run on `num_members` examples."""
    mechanism, size = settings.build_mechanism(), run_size(settings, num_members)
    if mechanism.needs_plan:
        raise InputError(f"mechanism={settings.mechanism} is for a single run, and this trains many. Use dpsgd.")
    aggregate, init = mean_over_examples(), functools.partial(model.init, inputs=jnp.asarray(pool.inputs[:1]))
    if plan := mechanism.plan(size):
        aggregate = dp_aggregate(plan.max_norm, plan.noise_multiplier, plan.batch_size, clipping=plan.clipping)
    length = count_steps(num_members, size.batch_size, size.epochs, None, settings.sampling or "shuffle")
    stage = mechanism.stage(jax.eval_shape(init, jax.random.key(0)), planned_run(plan, length, num_members))
    staged = stage.transform if stage else optax.identity()
    return Learner(
        init=init,
        loss=model.loss,
        optimizer=lambda steps: optax.chain(aggregate, staged, build_optimizer(settings, steps, plan)),
        pool=jax.device_put(pool),
        batch_size=size.batch_size,
        epochs=size.epochs,
        sampling=settings.sampling or "shuffle",
        shared=model.frozen,
    )
