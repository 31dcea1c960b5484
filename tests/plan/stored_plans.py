"""Plans stopped half way, for tests/stored.

`python -m tests.plan.stored_plans FILE` writes the present format's.
"""

import itertools
import json
import sys
from pathlib import Path

import jax
import numpy as np

import jaxdp

DATA = np.random.default_rng(0).normal(size=(100, 3)).astype(np.float32)
PARAMS = np.zeros(3, np.float32)


def halves(path):
    return path < "m"


SETTINGS = {
    "plain": {"secure": False},
    "secure": {"secure": True, "unit": "user", "batch_size": 7.5, "delta": 1e-6},
    "scheduled": {
        "secure": False,
        "noise_schedule": [1, 2],
        "sampling": "fixed",
        "clipping": "per_layer",
        "statistics_share": 0.1,
    },
    "banded": {
        "bands": 2,
        "secure": True,
        "clipping": jaxdp.Clipping(groups=halves, quantile=0.5, output_norm=1),
    },
    "filtered": {"epsilon": 3, "secure": True},
}


def make(name, **changes):
    settings = (
        {"num_examples": 100, "batch_size": 10, "max_norm": 1, "steps": 6}
        | SETTINGS[name]
        | changes
    )
    return (
        jaxdp.AdaptivePlan(**settings)
        if "epsilon" in settings
        else jaxdp.Plan(**{"noise_multiplier": 2} | settings)
    )


def advance(plan, state, steps):
    """The last state, and each batch's sum."""
    aggregate, sums = plan.aggregate(), []
    update = jax.jit(
        lambda state, batch, mask: aggregate.update(jaxdp.as_per_example(batch, mask), state)[1]
    )
    for batch, mask in itertools.islice(plan.batches(DATA), steps):
        state = update(state, batch, mask)
        sums.append(float(batch.sum()))
    return state, sums


def record(name):
    plan = make(name)
    state, _ = advance(plan, plan.aggregate().init(PARAMS), 3)
    stored = {
        "snapshot": plan.snapshot(),
        "state": [leaf.tolist() for leaf in jax.tree.leaves(state)],
    }
    state, sums = advance(plan, state, 2)
    return stored | {"next_sums": sums, "epsilon": plan.guarantee(state).epsilon}


if __name__ == "__main__":
    lines = [f"{json.dumps(name)}: {json.dumps(record(name))}" for name in SETTINGS]
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
