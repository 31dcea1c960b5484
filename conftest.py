"""What the examples in the docstrings take for granted."""

import pytest


@pytest.fixture(autouse=True)
def usual_imports(request, doctest_namespace):
    if not isinstance(request.node, pytest.DoctestItem):
        return
    exec("import jax, jax.numpy as jnp, numpy as np, optax, jaxdp", doctest_namespace)
    if request.node.name.endswith("load_language_model"):  # a folder comes before the Hub
        from tests.models.checkpoints import write_checkpoint

        folder = request.getfixturevalue("tmp_path")
        write_checkpoint(folder / "distilbert/distilgpt2", "gpt2")
        request.getfixturevalue("monkeypatch").chdir(folder)
