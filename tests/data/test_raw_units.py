"""Arrays in raw units are scaled, others stay as they are, and a stray label makes no classes."""

import numpy as np
import pytest

from jaxdp.errors import InputError
from jaxdp.training import Settings, read_data

NORMAL = np.random.default_rng(0).normal(size=(5000, 8, 8)).astype(np.float32)
LABELS = np.arange(5000) % 2


def read(folder, inputs, labels=LABELS, **settings):
    np.savez(
        folder / "a.npz", x_train=inputs, y_train=labels, x_test=inputs[:9] + 1, y_test=LABELS[:9]
    )
    return read_data(folder / "a.npz", Settings(**settings), seed=0)


@pytest.mark.parametrize("mechanism", ["dpsgd", "none"])
@pytest.mark.parametrize(
    "inputs",
    [128 + 40 * NORMAL, 1e-6 * NORMAL, [7.4, 1e5] + [0.05, 300] * NORMAL[:, 0, :2]],
    ids=["pixels", "tiny", "columns"],
)
def test_raw_units_get_a_size_of_about_one(tmp_path, inputs, mechanism):
    found = read(tmp_path, inputs, mechanism=mechanism).train.inputs
    assert np.abs(found.mean(axis=0)).max() < 0.3
    assert 0.7 < found.std(axis=0).min() < found.std(axis=0).max() < 1.4


@pytest.mark.parametrize("mechanism", ["dpsgd", "none"])
@pytest.mark.parametrize("inputs", [NORMAL, NORMAL.clip(0, 1), NORMAL[:, 0]], ids=range(3))
def test_inputs_of_the_usual_size_stay_as_they_are(tmp_path, inputs, mechanism):
    np.testing.assert_array_equal(read(tmp_path, inputs, mechanism=mechanism).train.inputs, inputs)


def test_one_stray_label_makes_no_classes(tmp_path):
    labels = np.r_[99_999, LABELS[1:]]
    assert read(tmp_path, NORMAL, labels).num_classes == 2
    with pytest.raises(InputError, match="the label 99999, and only 3 distinct"):
        read(tmp_path, NORMAL, labels, mechanism="none")
