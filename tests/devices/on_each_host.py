"""A user's script, which test_hosts.py runs in two processes."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdp

N = 200
ROWS = np.random.default_rng(0).normal(size=(N, 16)).astype(np.float32)


class Source:
    def __init__(self):
        self.read = []

    def __len__(self):
        return N

    def __getitem__(self, index):
        self.read.append(index)
        return ROWS[index], index


def train(key):
    """The parameters, each example's GNQ, the rows that this host read, and each example's
    visits.
    """
    plan = jaxdp.Plan(
        num_examples=N, batch_size=20, steps=10, noise_multiplier=1, max_norm=1, key=key
    )
    optimizer, source = (
        optax.chain(jaxdp.track_gnq(1.0, N), plan.aggregate(), optax.sgd(0.1)),
        Source(),
    )
    step = jaxdp.make_step(
        lambda w, row: jnp.sin(row[0] @ w).sum(), optimizer, ids_of=lambda rows: rows[1]
    )
    params = jnp.zeros((16, 8))
    state = jaxdp.fit(step, (params, optimizer.init(params)), plan.batches(source, prefetch=True))
    plan.guarantee(state)
    scores = jaxdp.tracked_gnq(state)
    return state[0].tolist(), scores.totals.tolist(), source.read, scores.counts.tolist()


def refusal(key):
    try:
        train(key)
    except jaxdp.InputError as error:
        return str(error)


if __name__ == "__main__":
    place, index = sys.argv[1], int(sys.argv[2])
    jax.distributed.initialize(
        place, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=place
    )
    refused = [refusal(0)]
    jax.set_mesh(jaxdp.make_mesh())
    print(
        json.dumps(
            {"refused": [*refused, refusal(index)], "seeded": train(0), "secret": train(None)}
        )
    )
