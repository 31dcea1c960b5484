import numpy as np
import pytest

import jaxdp

SIZES = {"pool_size": 40, "num_members": 10, "batch_size": 4}


def test_bits_are_the_gaussian_mutual_information():
    """I = H(sum) − Σ P(membership)·H(sum | membership), for sums with the Bernoulli draws'
    covariances.
    """
    rows = np.random.default_rng(0).normal(size=(40, 3))

    # Of a Gaussian sum that takes the first gradient with probability `own`.
    def entropy(others, own):
        chances = np.array([own] + [others] * 39)
        return np.linalg.slogdet(rows.T @ (rows * (chances * (1 - chances))[:, None]))[1] / 2

    information = entropy(0.1, 0.1) - 0.25 * entropy(0.1, 0.4) - 0.75 * entropy(0.1, 0)
    bits = jaxdp.disclosed_bits(jaxdp.gnq(rows, 1e-9), **SIZES)
    np.testing.assert_allclose(bits[0], information / np.log(2), rtol=1e-3)


def test_bits_add_over_steps_up_to_the_entropy_of_membership():
    once, twice, many = (
        jaxdp.disclosed_bits(np.full((steps, 40), 0.1), **SIZES) for steps in (1, 2, 1000)
    )
    np.testing.assert_allclose(twice, 2 * once, rtol=1e-5)
    np.testing.assert_allclose(many, 0.811278, rtol=1e-5)


def test_bits_need_a_pool_and_all_of_its_scores():
    with pytest.raises(jaxdp.InputError, match="no doubt"):
        jaxdp.disclosed_bits(np.ones(40), **SIZES | {"num_members": 40})
    with pytest.raises(jaxdp.InputError, match="whole pool"):
        jaxdp.disclosed_bits(np.ones(4), **SIZES)
