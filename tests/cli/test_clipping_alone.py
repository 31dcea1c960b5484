"""`--noise_multiplier=0` trains as DP-SGD does, but for the noise, and states no guarantee."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy import special

from jaxdp.data import load
from tests.cli.calls import error_of, result_of


def test_one_full_step_is_the_mean_of_the_clipped_gradients(capsys):
    step = "--batch_size=1437", "--epochs=1", "--learning_rate=1", "--max_norm=2.5"
    result = result_of(capsys, "train", "--noise_multiplier=0", *step, "--out=run")
    assert (result["privacy"], result["settings"]["epsilon"]) == (None, None)
    assert not Path("run/ledger.json").exists()
    # The linear model starts at zero.
    x, y = load("digits").train
    errors = special.softmax(np.zeros((1437, 10)), axis=1) - np.eye(10)[y]
    rows = np.c_[x.reshape(1437, -1), np.ones(1437)][:, :, None] * errors[:, None]
    scales = np.minimum(1, 2.5 / np.linalg.norm(rows, axis=(1, 2)))
    weights = load_file("run/weights.safetensors")
    found = np.vstack([weights["Dense_0/kernel"], weights["Dense_0/bias"]])
    np.testing.assert_allclose(found, -np.tensordot(scales, rows, 1) / 1437, atol=2e-5)


@pytest.mark.slow
def test_it_takes_dp_sgds_defaults_and_its_sampler(capsys):
    runs = [
        result_of(capsys, "train", f"--noise_multiplier={noise}", "--epochs=5", "--seed=0")
        for noise in (0, 0.5)
    ]
    assert runs[0]["settings"] | {"noise_multiplier": 0.5, "delta": 1e-5} == runs[1]["settings"]
    assert runs[0]["test_accuracy"] == pytest.approx(runs[1]["test_accuracy"], abs=0.03)


@pytest.mark.parametrize(
    "flag",
    ["--epsilon=1", "--delta=1e-6", "--clip_rule=adaptive", "--noise_decay=0.8", "--model=gan"],
)
def test_a_flag_that_needs_noise_is_refused(capsys, flag):
    assert "--noise_multiplier=0" in error_of(capsys, "train", "--noise_multiplier=0", flag)
