import ast
import graphlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxdp
from docs.write_reference import public_names

ROOT = Path(__file__).parent.parent
PUBLIC = {name: one for named in public_names().values() for name, one in named.items()}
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
    for name, one in PUBLIC.items():
        assert one.__name__ == name.split(".")[-1]
    assert not hasattr(jaxdp, "no_such_name")


def test_every_public_name_documents_its_arguments_and_result_with_an_example():
    for name, one in PUBLIC.items():
        text = inspect.getdoc(one)
        assert "\nExample:\n" in text, name
        if not inspect.isclass(one):
            assert "\nReturns:\n" in text, name
            described = " ".join(re.findall(r"^    (\*{0,2}\w[\w, *]*):", text, re.MULTILINE))
            parameters = set(inspect.signature(one).parameters)
            assert parameters <= set(re.findall(r"\w+", described)), name


def imports_of(path):
    """The full name of all that a file imports from jaxdp, inside functions too."""
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node.body = []
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return [name for name in names if name.split(".")[0] == "jaxdp"]


def test_the_experiments_use_only_public_names():
    public = {*PUBLIC, *(package.__name__ for package in public_names()), "jaxdp.__version__"}
    used = set()
    for path in ROOT.glob("experiments/**/*.py"):
        attributes = re.findall(r"\bjaxdp\.[\w.]*\w", path.read_text())
        used.update(imports_of(path), attributes)
    assert "jaxdp.per_example_grad" in used
    # A longer name is an attribute of a public one, such as Plan.calibrate.
    assert {name for name in used - public if name.rpartition(".")[0] not in PUBLIC} == set()


def test_no_module_imports_itself_through_others():
    modules = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in ROOT.glob("jaxdp/**/*.py")
    }
    needs = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports_of(path)}
        for module, path in modules.items()
    }
    order = list(graphlib.TopologicalSorter(needs).static_order())  # raises on a cycle
    assert order.index("jaxdp.errors") < order.index("jaxdp.cli.main")
