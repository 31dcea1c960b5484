"""Plans for a loss whose gradient is the example."""

import itertools

import jax
import numpy as np

import jaxdp


def make_plan(kind=jaxdp.Plan, **changes):
    level = {"noise_multiplier": 1.0} if kind is jaxdp.Plan else {"epsilon": 3.0}
    return kind(
        **{"num_examples": 100, "batch_size": 10, "max_norm": 1.0, "steps": 12, "key": 0}
        | level
        | changes
    )


def stepper(plan, width):
    aggregate = plan.aggregate()
    update = jax.jit(
        lambda state, batch, mask: aggregate.update(jaxdp.as_per_example(batch, mask), state)
    )
    return update, aggregate.init(np.zeros(width, np.float32))


def run(plan, data, steps=None):
    (update, state), updates = stepper(plan, data.shape[1]), []
    for batch, mask in itertools.islice(plan.batches(data), steps):
        rows = max(0, len(data) - len(mask))  # one shape, for one compilation
        mean, state = update(state, np.pad(batch, ((0, rows), (0, 0))), np.pad(mask, (0, rows)))
        updates.append(mean)
    return np.array(updates, float), state


def turns(plan):
    """Whether each example is in each batch."""
    examples = np.arange(plan.num_examples)
    return np.array([np.isin(examples, batch[mask]) for batch, mask in plan.batches(examples)])
