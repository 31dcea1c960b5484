"""What the examples in the docstrings take for granted."""

import pytest

_IMPORTS = """
import jax, jax.numpy as jnp, numpy as np, optax, jaxdp
from jaxdp.federated import Clients, Federation, Network
"""


@pytest.fixture(autouse=True)
def usual_imports(request, doctest_namespace):
    if not isinstance(request.node, pytest.DoctestItem):
        return
    exec(_IMPORTS, doctest_namespace)
    folder = request.getfixturevalue("tmp_path")
    request.getfixturevalue("monkeypatch").chdir(folder)
    if request.node.name.endswith("load_language_model"):  # a folder comes before the Hub
        from tests.models.checkpoints import write_checkpoint

        write_checkpoint(folder / "distilbert/distilgpt2", "gpt2")
    if request.node.name.endswith(("load_classifier", ".Classifier")):
        from tests.models.encoders import write_encoder

        write_encoder(folder / "distilbert/distilbert-base-uncased", "distilbert")
        write_encoder(folder / "facebook/dinov2-small", "dinov2")
