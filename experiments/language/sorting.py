"""An attack on the shuffle.

From one update, name the batch's one unknown record among many candidates.

The attacker knows the model and the rest of the batch, as differential privacy allows. It works out
each candidate's update without the randomness, and picks the nearest: as they lie, or with each
tensor sorted.

python experiments/language/sorting.py --size=cpu --gsm8k=FOLDER
"""

from collections.abc import Iterator
from typing import Any

import corpus
import jax
import numpy as np
import optax

import jaxdp
from common import experiment
from common.results import over_seeds
from common.tables import Row

MAX_NORM, BATCH_SIZE, TARGET, DELTA = 0.02, 16, 1.0, 1e-5
CANDIDATES = {"smoke": 4, "cpu": 50, "paper": 500}


def run(text: corpus.Corpus) -> Iterator[Row]:
    model, count = corpus.pretrain(text), CANDIDATES[experiment.SIZE.value]
    data, params = corpus.rows(model.tokenizer, text.private), model.weights
    sizes = jaxdp.blogs_block_sizes(
        params, claimed_epsilon=TARGET, max_norm=MAX_NORM, steps=200, delta=DELTA
    )
    z = jaxdp.calibrate_noise(epsilon=TARGET, sampling_rate=1, steps=1, delta=DELTA)
    noise, shuffle = jaxdp.add_gaussian_noise(z * MAX_NORM), jaxdp.block_shuffle(sizes)
    reductions = (
        optax.chain(jaxdp.mean_over_examples(), jaxdp.clip_each_tensor(MAX_NORM)),
        jaxdp.clip_and_sum(MAX_NORM),
    )
    hide_blogs, hide_dpsgd = jax.jit(shuffle.update), jax.jit(noise.update)

    @jax.jit
    def reduce(batch: Any) -> list[Any]:
        grads: Any = jaxdp.per_example_grad(model.loss)(params, batch)
        return [one.update(grads, one.init(params))[0] for one in reductions]

    for seed in range(corpus.size().seeds):
        known, candidates = np.split(
            np.random.default_rng(seed).permutation(len(data.labels)), [BATCH_SIZE - 1]
        )
        updates = [
            reduce(tuple(x[np.append(known, row)] for x in data)) for row in candidates[:count]
        ]
        states = (
            jaxdp.block_shuffle(1, seed).init(params),
            jaxdp.add_gaussian_noise(1.0, seed).init(params),
        )
        names = "blogs, claiming ε = 1 for 200 steps", "dpsgd, at ε = 1 for this step"
        for name, hide, state, exact in zip(
            names, (hide_blogs, hide_dpsgd), states, zip(*updates, strict=True), strict=True
        ):
            seen = []
            for update in exact:
                hidden, state = hide(update, state)
                seen.append(hidden)
            for attack, arrange in (
                ("as they lie", np.ravel),
                ("sorted", lambda tensor: np.sort(tensor, None)),
            ):
                found, expected = (
                    np.array(
                        [
                            np.concatenate([arrange(np.asarray(x)) for x in jax.tree.leaves(u)])
                            for u in side
                        ],
                        float,
                    )
                    for side in (seen, exact)
                )
                nearest = (2 * found @ expected.T - np.square(expected).sum(axis=1)).argmax(axis=1)
                yield {
                    "mechanism": name,
                    "attack": attack,
                    "candidates": count,
                    "named": np.mean(nearest == range(count)),
                }


def main() -> None:
    rows = over_seeds(run(corpus.gsm8k()), "mechanism", "attack", "candidates")
    experiment.write("language_sorting", rows, panels="mechanism", labels=["attack"], bars="named")


if __name__ == "__main__":
    experiment.start(main)
