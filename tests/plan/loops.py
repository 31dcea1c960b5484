"""A user's training loop, in parts that a test can put together rightly or wrongly."""

import functools
import json

import jax
import numpy as np
import optax

import jaxdp
from jaxdp.plan import inbox

X = np.random.default_rng(0).normal(size=(1000, 4)).astype(np.float32)
DATA, WEIGHTS = (X, X[:, 0] > 0), np.zeros(4, np.float32)


def loss(weights, example, *_):
    return optax.sigmoid_binary_cross_entropy(example[0] @ weights, example[1])


def make_plan(**changes):
    settings = {
        "num_examples": 1000,
        "batch_size": 100,
        "steps": 20,
        "noise_multiplier": 2,
        "max_norm": 1,
    }
    return jaxdp.Plan(**settings | {"key": 0} | changes)


def make_optimizer(plan):
    return optax.chain(plan.aggregate(), optax.sgd(0.5))


@functools.cache
def _compiled(settings):
    """Plans with the same settings can share a step, which saves the tests' time."""
    step = jaxdp.make_step(loss, make_optimizer(make_plan(**dict(settings))))
    return jax.jit(lambda *given: step(*given)[0])


class Loop:
    def __init__(self, **changes):
        self.changes, self.plan, self.step = (
            changes,
            make_plan(**changes),
            _compiled(tuple(changes.items())),
        )
        self.first = self.fresh()

    def fresh(self):
        return WEIGHTS, make_optimizer(self.plan).init(WEIGHTS)

    def batches(self, count=None):
        batches = self.plan.batches(DATA)
        return batches if count is None else (next(batches) for _ in range(count))

    def run(self, state, batches):
        for batch in batches:
            state = self.step(state, *batch)
        return state

    def scan(self, state, batches):
        """All in one call."""

        def stack(*arrays):
            return np.stack(
                [np.pad(x, [(0, 144 - len(x))] + [(0, 0)] * (x.ndim - 1)) for x in arrays]
            )

        return _scanned(self.step, state, jax.tree.map(stack, *batches))

    def restore(self, snapshot, elsewhere=False):
        """`elsewhere` forgets what this process saw, as a new one would."""
        self.plan = make_plan(**self.changes)
        if elsewhere:
            inbox.deliver(wait=True)
            inbox._journals.clear()
        self.plan.restore(json.loads(json.dumps(snapshot)))


@functools.partial(jax.jit, static_argnums=0)
def _scanned(step, state, stacked):
    return jax.lax.scan(lambda state, batch: (step(state, *batch), None), state, stacked)[0]
