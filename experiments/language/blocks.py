"""What the size of DP-BloGS's blocks does to the gradient and to learning, from random weights.

python experiments/language/blocks.py --size=cpu --gsm8k=FOLDER --data=MNIST_FOLDER
"""

from collections.abc import Iterator
from typing import Any

import corpus
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxdp
from common import experiment
from common.results import over_seeds
from common.tables import Row
from jaxdp.data import Dataset, load
from jaxdp.models import GPT, LSTM, Model
from jaxdp.models import build as build_model
from jaxdp.tasks import NextToken
from jaxdp.training import evaluate

MAX_NORM, RATE, BATCH_SIZE = 0.05, 3e-3, 16
STEPS = {"smoke": 3, "cpu": 150, "paper": 5000}
CLAIMS, UNIFORM = (3, 8, 100), (16, 256, 4096)


def sweep(name: str, model: Model, data: Dataset) -> Iterator[Row]:
    steps, example = STEPS[experiment.SIZE.value], jnp.asarray(data.train.inputs[:1])
    shapes = jax.eval_shape(model.init, jax.random.key(0), example)
    run: dict[str, Any] = {"max_norm": MAX_NORM, "steps": steps, "delta": 1e-5}
    choices = {
        f"per tensor, for a claim of {c}": jaxdp.blogs_block_sizes(shapes, claimed_epsilon=c, **run)
        for c in CLAIMS
    }
    choices |= {"the same, padded": choices[f"per tensor, for a claim of {CLAIMS[-1]}"]}
    choices |= {f"uniform, {size}": size for size in UNIFORM} | {"no shuffle": 2**31}
    gradient_of = jax.jit(
        jax.grad(lambda params, batch: jax.vmap(model.loss, (None, 0))(params, batch).mean())
    )
    clip, adam = jaxdp.clip_each_tensor(MAX_NORM), optax.adam(RATE)
    for label, sizes in list(choices.items())[: 1 if experiment.is_smoke() else None]:
        shuffle = jaxdp.block_shuffle(sizes, padded="padded" in label)

        @jax.jit
        def update(
            params: Any, states: Any, gradient: Any, shuffle: Any = shuffle
        ) -> tuple[Any, Any, jax.Array]:
            true, _ = clip.update(gradient, optax.EmptyState())
            shuffled, shuffle_state = shuffle.update(true, states[0])
            updates, adam_state = adam.update(shuffled, states[1])
            cosine = optax.tree.vdot(true, shuffled) / (
                optax.tree.norm(true) * optax.tree.norm(shuffled)
            )
            return optax.apply_updates(params, updates), (shuffle_state, adam_state), cosine

        claim = None if label == "no shuffle" else jaxdp.blogs_claimed_epsilon(shapes, sizes, **run)
        for seed in range(corpus.size().seeds):
            params, cosines = model.init(jax.random.key(seed), example), []
            states = jaxdp.block_shuffle(1, seed).init(params), adam.init(params)
            for rows in np.random.default_rng(seed).integers(
                len(data.train.labels), size=(steps, BATCH_SIZE)
            ):
                params, states, cosine = update(
                    params, states, gradient_of(params, tuple(x[rows] for x in data.train))
                )
                cosines.append(float(cosine))
            accuracy, loss = evaluate(model, params, data.held_out, data.num_classes)
            found = {"cosine": np.mean(cosines), "test_accuracy": 100 * accuracy, "test_loss": loss}
            yield {"model": name, "blocks": label, "claimed_epsilon": claim} | found


def main() -> None:
    text, size, images = corpus.gsm8k(), corpus.size(), load(experiment.DATA.value[-1])
    tokenizer, shape = corpus.learn_tokenizer(text), images.train.inputs.shape[1:]
    words = Dataset(
        corpus.rows(tokenizer, text.private),
        corpus.rows(tokenizer, text.test),
        tokenizer.size,
        task=NextToken(),
    )
    models = {
        "LSTM": (Model(LSTM(tokenizer.size, size.width), task=NextToken()), words),
        "GPT": (
            Model(GPT(tokenizer.size, size.length, size.width, size.layers), task=NextToken()),
            words,
        ),
        "CNN": (
            build_model("cnn" if min(shape[:2]) >= 16 else "deep_cnn", shape, images.num_classes),
            images,
        ),
    }
    chosen = list(models)[: 1 if experiment.is_smoke() else None]
    rows = over_seeds(
        (row for name in chosen for row in sweep(name, *models[name])),
        "model",
        "blocks",
        "claimed_epsilon",
    )
    experiment.write(
        "language_blocks", rows, panels="model", labels=["blocks"], bars="test_accuracy"
    )


if __name__ == "__main__":
    experiment.start(main)
