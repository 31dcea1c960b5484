import inspect
import re
import subprocess
import sys

import pytest

import jaxdp

CORE = """
import jax.numpy as jnp, optax, jaxdp
grads = jaxdp.per_example_grad(jnp.dot)(jnp.ones(2), jnp.ones((3, 2)))
aggregate = optax.chain(jaxdp.dp_aggregate(1.0, 1.0, 3), jaxdp.block_shuffle(1))
print(aggregate.update(grads, aggregate.init(jnp.ones(2)))[0].shape)
"""
HELP = "from jaxdp.cli.main import main; main(['--help']); main(['train', '--help'])"


@pytest.mark.parametrize(
    ("script", "missing", "expected"),
    [
        (CORE, ["dp_accounting", "flax", "matplotlib", "sklearn", "tensorflow_datasets"], "(2,)"),
        (HELP, ["jax", "optax", "numpy", "dp_accounting"], "--epsilon"),
    ],
    ids=["core", "help"],
)
def test_runs_without_the_packages_it_does_not_need(script, missing, expected):
    blocked = f"import sys; sys.modules.update(dict.fromkeys({missing}))\n{script}"
    assert expected in subprocess.check_output([sys.executable, "-c", blocked], text=True)


def test_every_export_loads():
    assert [getattr(jaxdp, name).__name__.removeprefix("jaxdp.") for name in jaxdp.__all__] == jaxdp.__all__
    assert not hasattr(jaxdp, "no_such_name")


@pytest.mark.parametrize("module", [jaxdp, jaxdp.attacks], ids=["jaxdp", "attacks"])
def test_every_public_name_documents_its_arguments_and_result_with_an_example(module):
    for name in set(module.__all__) - {"attacks"}:
        one = getattr(module, name)
        text = inspect.getdoc(one)
        assert "\nExample:\n" in text, name
        if not inspect.isclass(one):
            assert "\nReturns:\n" in text, name
            described = " ".join(re.findall(r"^    (\w[\w, ]*):", text, re.MULTILINE))
            assert set(inspect.signature(one).parameters) <= set(re.findall(r"\w+", described)), name
