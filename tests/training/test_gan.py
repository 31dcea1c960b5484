import jax
import numpy as np
import pytest

from jaxdp.data.dataset import Dataset, Split
from jaxdp.training.job import prepare
from jaxdp.training.settings import Settings
from jaxdp.training.trainer import start
from tests.brute_force import flat

ROWS = Split(np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32), np.arange(8) % 2)


def test_a_real_row_moves_the_discriminator_by_one_norm_and_the_generator_only_through_it():
    sgd = {"optimizer": "sgd", "learning_rate": 1}
    settings = Settings(
        model="gan", noise_multiplier=1, max_norm=0.01, batch_size=4, discriminator_steps=2, **sgd
    )
    step, state, *_ = start(prepare(settings, Dataset(ROWS, ROWS, 2), 0))
    (present, _), (absent, _) = (step(state, 1, ROWS, np.arange(8) < count)[0] for count in (5, 4))
    moved = jax.tree.map(np.subtract, present, absent)
    assert np.linalg.norm(flat(moved["discriminator"])) == pytest.approx(0.01 / 4, rel=1e-3)
    assert not flat(moved["generator"]).any()  # its turn has not come
