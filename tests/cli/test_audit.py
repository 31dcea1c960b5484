import json
from pathlib import Path

import pytest

from jaxdp.cli.main import main
from tests.cli.calls import error_of, result_of

OWN = """
import jax, jaxdp
def weak(key):
    return jaxdp.dp_aggregate(1.0, 0.2, 16, key)
def untraceable(key):
    return jaxdp.dp_aggregate(1.0, 0.2, 16, int(jax.random.bits(key)))
"""


def refutation_of(capsys, *arguments):
    assert main(["audit", *arguments, "--seed=0", "--out=run", "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert result["refuted"]
    assert result["privacy"] is None
    assert "The claim is refuted" in Path("run/report.html").read_text()
    return result


@pytest.mark.slow
def test_the_claim_of_blogs_is_refuted(capsys):
    result = refutation_of(capsys, "--mechanism=blogs", "--trials=5000")
    assert 0.95 < result["claimed_epsilon"] <= 1
    assert result["epsilon_lower_bound"] > 5


@pytest.mark.slow
def test_a_users_own_transform_is_audited(capsys):
    Path("own.py").write_text(OWN)
    result = refutation_of(
        capsys, "--transform=own.py:weak", "--epsilon=2", "--delta=0", "--trials=2000"
    )
    assert (result["claimed_epsilon"], result["delta"]) == (2, 0)


def test_dpsgd_survives(capsys):
    result = result_of(
        capsys, "audit", "--epsilon=4", "--trials=5000", "--tensor_size=64", "--seed=0"
    )
    assert 1 < result["epsilon_lower_bound"] < result["privacy"]["epsilon"] <= 4


def test_one_white_box_run_comes_near_the_ideal_attack(capsys):
    result = result_of(
        capsys, "audit", "--canaries=gradient", "--epsilon=4", "--epochs=4", "--seed=0"
    )
    assert (result["guesses"]["canaries"], result["privacy"]["sampling_rate"]) == (20_000, 1)
    assert 1.5 < result["epsilon_lower_bound"] < result["gaussian_epsilon_estimate"] < 4


def test_input_canaries_show_in_a_model_that_memorises(capsys):
    flags = (
        "--canaries=input",
        "--num_canaries=300",
        "--mechanism=none",
        "--model=mlp",
        "--learning_rate=0.03",
    )
    result = result_of(capsys, "audit", *flags, "--epochs=150", "--seed=0", "--out=run")
    assert Path("run").stat().st_mode & 0o077 == 0  # the canaries are real rows
    assert result["epsilon_lower_bound"] > 1.5
    assert (result["refuted"], result["privacy"], result["claimed_epsilon"]) == (False, None, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model=mlp", "Add --canaries=gradient"),
        ("--canaries=input --trials=100", "--trials has no effect"),
        ("--canaries=input --test=fdp", "assumes a Gaussian curve"),
        ("--canaries=input --num_canaries=5000", "at most 1,436 canaries"),
        ("--mechanism=blogs --tensor_size=4", "Use --max_norm="),
        ("--transform=own.py:weak", "needs a claim"),
        ("--transform=own.py:missing --epsilon=1", "KeyError"),
        ("--transform=own.py:untraceable --epsilon=1", "ConcretizationTypeError"),
        ("--transform=none.py:weak --epsilon=1", "names no file"),
        ("--confidence=95", "between 0 and 1"),
    ],
)
def test_bad_input_gets_one_line(capsys, arguments, message):
    Path("own.py").write_text(OWN)
    assert message in error_of(capsys, "audit", *arguments.split())
