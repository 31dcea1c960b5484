import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import attacks
from jaxdp.data.sources import load
from jaxdp.models.catalog import Model
from jaxdp.models.classifiers import MLP

IMAGES, LABELS = (column[:4] for column in load("digits").train)
MODEL = Model(MLP(10, 2))


def test_a_batch_is_rebuilt_from_its_gradient_and_not_from_noise():
    params = MODEL.init(jax.random.key(0), IMAGES)
    gradient = jax.grad(MODEL.loss)(params, (IMAGES, LABELS))
    random = np.random.default_rng(0)
    noise = jax.tree.map(lambda leaf: random.normal(size=leaf.shape).astype(np.float32), gradient)

    def attack(gradient):
        found = attacks.invert_gradient(
            MODEL.loss, params, gradient, random.random(IMAGES.shape), LABELS, steps=400
        )
        return attacks.compare_images(IMAGES, found)

    assert attack(gradient).mse.max() < 0.01
    assert attack(noise).ssim.mean() < 0.3
    with pytest.raises(jaxdp.InputError, match="no direction"):
        attack(jax.tree.map(np.zeros_like, gradient))


def test_images_are_paired_before_they_are_compared():
    found = attacks.compare_images(IMAGES, IMAGES[::-1] + 0.1)
    np.testing.assert_allclose(found.images, IMAGES + 0.1)
    np.testing.assert_allclose(found.mse, 0.01, rtol=1e-5)
    flat = np.full((1, 8, 8, 3), 0.5)  # only SSIM's luminance term is left
    np.testing.assert_allclose(
        attacks.compare_images(flat, flat / 2).ssim, (0.25 + 1e-4) / (0.3125 + 1e-4)
    )
