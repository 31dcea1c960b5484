"""Times the private step of pretrained encoders against the plain one, and against Opacus.

Needs [bench] and the Hub.

python experiments/benchmarks/encoder_step.py --size=cpu
"""

from collections.abc import Iterator
from typing import Any

import contenders
import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from opacus_contender import make_step
from whole_models import ModelWorkload, timed
from workloads import NOISE_MULTIPLIER, Workload

import jaxdp
from common import experiment
from common.tables import Row

# Each model, with the shape of its batch. Both batches have about 2,000 tokens.
MODELS = {
    "distilbert/distilbert-base-uncased": (32, 64),
    "google/vit-base-patch16-224": (10, 224, 224, 3),
}
CLASSES, ROUNDS = 10, {"smoke": 1, "cpu": 3, "paper": 30}


class Twin(torch.nn.Module):
    """The same model from transformers, without dropout."""

    def __init__(self, name: str, work: Workload) -> None:
        super().__init__()
        self.work, self.has_images = work, work.batch[0].ndim == 4
        kind = "Image" if self.has_images else "Sequence"
        self.model = getattr(transformers, f"AutoModelFor{kind}Classification").from_pretrained(
            name, num_labels=CLASSES, ignore_mismatched_sizes=True
        )
        for part in self.model.modules():
            if isinstance(part, torch.nn.Dropout):
                part.p = 0
        if self.has_images:
            # Opacus has no fast rule for these two bare tensors, so it is spared them.
            embeddings = self.model.base_model.embeddings
            embeddings.cls_token.requires_grad = False
            embeddings.position_embeddings.requires_grad = False
        self.train()

    def forward(self, inputs: torch.Tensor) -> Any:
        if self.has_images:
            return self.model(inputs).logits
        # Opacus needs a row of positions for each example.
        positions = torch.arange(inputs.shape[1]).repeat(len(inputs), 1)
        return self.model(inputs.long(), position_ids=positions).logits


def run(name: str, shape: tuple[int, ...]) -> Iterator[Row]:
    model, random = jaxdp.load_classifier(name, CLASSES), np.random.default_rng(0)
    inputs = random.integers(1000, 20_000, shape) if model.reader else random.random(shape)
    batch = jnp.asarray(inputs), jnp.asarray(random.integers(CLASSES, size=shape[0]))
    params = model.init(jax.random.key(0))
    work = ModelWorkload(name.partition("/")[2], model.module, params, batch, whole=model)
    found = contenders.plain(work) | {"jaxdp": contenders.ours(work)}
    if jax.default_backend() == "cpu":
        for mode in "hooks", "ghost":
            step = make_step(Twin(name, work), mode == "ghost", NOISE_MULTIPLIER, "cpu")
            found[f"Opacus, {mode}"] = contenders.Contender(step, None, None)
    return timed(work, found, ROUNDS[experiment.SIZE.value])


def main() -> None:
    rows = [row for name, shape in MODELS.items() for row in run(name, shape)]
    experiment.write(
        "encoder_step", rows, panels="workload", labels=["contender"], bars="ratio_to_plain"
    )


if __name__ == "__main__":
    experiment.start(main)
