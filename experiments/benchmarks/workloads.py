"""The benchmark's models, each with one loss that every JAX contender uses."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.models import CNN, GPT, LSTM, MLP, DeepCNN
from jaxdp.tasks import cross_entropy

NAMES = ("mlp", "cnn", "deep_cnn", "gpt")
SCANNED = ("scanned_gpt", "scanned_gpt_remat", "lstm")
LEARNING_RATE = 0.01
NOISE_MULTIPLIER = 1.0


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    model: nn.Module
    params: Any
    batch: tuple[jax.Array, jax.Array]
    max_norm: float = 1.0
    shared: tuple[Any, ...] = ()

    @property
    def batch_size(self) -> int:
        return len(self.batch[0])

    def loss(self, params: Any, examples: tuple[jax.Array, jax.Array]) -> jax.Array:
        """The mean loss of one example or of a batch."""
        inputs, labels = examples
        return cross_entropy(
            jnp.asarray(self.model.apply({"params": params}, inputs)), labels
        ).mean()


def build(name: str, smoke: bool = False, layers: int | None = None) -> Workload:
    """The named workload on random data; with `smoke`, a miniature of it."""
    random = np.random.default_rng(0)
    model: nn.Module
    if name in ("gpt", *SCANNED):
        vocabulary, length, width = (64, 8, 16) if smoke else (8192, 64, 256)
        layers = layers or (1 if smoke else {"gpt": 4, "lstm": 2}.get(name, 12))
        if name == "lstm":
            model = LSTM(vocabulary, width, layers=layers)
        else:
            model = GPT(
                vocabulary,
                length,
                width,
                layers,
                scan=name in SCANNED,
                remat=name.endswith("remat"),
            )
        tokens = random.integers(vocabulary, size=(4 if smoke else 16, length + 1))
        batch = jnp.asarray(tokens[:, :-1]), jnp.asarray(tokens[:, 1:])
    else:
        model, size, shape = {
            "mlp": (MLP(10, widths=(16, 16) if smoke else (1024, 1024)), 256, (784,)),
            "cnn": (CNN(10), 256, (28, 28, 1)),
            "deep_cnn": (DeepCNN(10, widths=(4,)) if smoke else DeepCNN(10), 64, (32, 32, 3)),
        }[name]
        size = 4 if smoke else size
        batch = (
            jnp.asarray(random.random((size, *shape), np.float32)),
            jnp.asarray(random.integers(10, size=size)),
        )
    return Workload(name, model, jax.jit(model.init)(jax.random.key(0), batch[0])["params"], batch)
