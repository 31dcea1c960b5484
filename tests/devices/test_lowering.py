"""The steps lower for accelerators.

That shows that each operation has a rule there, and runs nothing.
"""

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxdp
from jaxdp.models.classifiers import DeepCNN
from jaxdp.models.gpt import GPT
from jaxdp.models.model import Model

MODELS = {
    "cnn": (Model(DeepCNN(3, widths=(4,))), (jnp.zeros((4, 6, 6, 2)), jnp.zeros(4, int))),
    "gpt": (
        Model(GPT(32, 6, 128, scan=True, remat=True, dtype=jnp.bfloat16)),
        (jnp.zeros((4, 6), int),) * 2,
    ),
}
CHAINS = {
    "private": lambda: [jaxdp.dp_aggregate(1, 1, 4)],
    "blogs": lambda: [
        jaxdp.mean_over_examples(),
        jaxdp.clip_each_tensor(1),
        jaxdp.block_shuffle(8),
    ],
    "gnq": lambda: [jaxdp.track_gnq(num_examples=4), jaxdp.mean_over_examples()],
}


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("name", MODELS)
def test_a_step_lowers_for_cuda_and_tpu(name, chain, monkeypatch):
    # For their routes.
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu" if name == "cnn" else "tpu")
    (model, batch), optimizer = MODELS[name], optax.chain(*CHAINS[chain](), optax.sgd(0.1))
    params = jax.eval_shape(model.init, jax.random.key(0), batch[0])
    state = params, optimizer.init(params)
    step = jaxdp.make_step(model.loss, optimizer, ids_of=lambda _: jnp.arange(4))
    exported = jax.export.export(step, platforms=["cuda", "tpu"])(state, batch, jnp.ones(4, bool))
    assert exported.platforms == ("cuda", "tpu")
    assert not any(host_only in exported.mlir_module() for host_only in ("lapack", "callback"))
