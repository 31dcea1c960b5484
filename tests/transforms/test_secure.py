import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from scipy import stats

import jaxdp
from jaxdp.sampling.samplers import PoissonSampler
from jaxdp.transforms.chacha import chacha20
from jaxdp.transforms.gaussian import box_muller
from jaxdp.transforms.keys import Secure, generator_at, sampling_key

KEY = np.random.default_rng(0).integers(2**32, size=8, dtype=np.uint32)


def openssl_stream(block, count):
    cipher = Cipher(algorithms.ChaCha20(KEY.tobytes(), np.uint32(block).tobytes()), None)
    return np.frombuffer(cipher.encryptor().update(bytes(4 * count)), np.uint32)


def test_the_device_and_the_host_both_run_openssls_chacha20():
    found = jax.jit(chacha20)(KEY, jnp.arange(7, 12, dtype=jnp.uint32), jnp.uint32([1, 2, 3]))
    np.testing.assert_array_equal(found.T.ravel(), openssl_stream([7, 1, 2, 3], 80))
    drawn = generator_at(KEY.tolist(), 5).integers(2**32, size=40, dtype=np.uint32)
    np.testing.assert_array_equal(drawn, openssl_stream([0, 0, 5, 0], 40))


def test_secure_noise_is_gaussian_independent_and_on_one_grid_whatever_the_input():
    noise = jaxdp.add_gaussian_noise(3.0, key=0, secure=True)
    given = {"large": jnp.zeros(2**18), "small": jnp.full(2**17, 1e-4), "twin": jnp.full(2**17, 1 / 3)}
    update = jax.jit(noise.update)
    first, state = update(given, noise.init(given))
    values = np.concatenate(jax.tree.leaves((first, update(given, state)[0])), dtype=float)
    np.testing.assert_array_equal(values * 128 % 1, 0)
    normals = (values - np.concatenate(jax.tree.leaves((given, given)))) / 3
    assert stats.kstest(normals, "norm").pvalue > 1e-3
    assert stats.binomtest(int((np.abs(normals) > 4).sum()), len(normals), 2 * stats.norm.sf(4)).pvalue > 1e-3
    # No gaps: the grid's points near the middle are each as common as they should be.
    counts = np.bincount((values[: 2**18] * 128).astype(int).clip(-501, 501) + 501)
    assert stats.chisquare(counts, 2**18 * np.diff([0, *stats.norm.cdf(np.arange(-500.5, 501) / 384), 1])).pvalue > 1e-3
    for series in normals, normals**2 - 1:  # at every lag, so between pairs, blocks, leaves and steps
        lagged = np.fft.irfft(np.abs(np.fft.rfft(series)) ** 2)
        assert np.abs(lagged[1:] / lagged[0]).max() < 6 / np.sqrt(len(series)) * np.sqrt(2)


def test_the_tails_reach_past_nine_deviations():
    assert float(box_muller(jnp.uint32(0), jnp.uint32(0), 2.0**-33)[0]) == pytest.approx(np.sqrt(128 * np.log(2)), 1e-5)


def test_unseeded_keys_have_256_fresh_bits_and_a_plan_keeps_its_guarantee():
    run = {"num_examples": 100, "batch_size": 100, "steps": 2, "noise_multiplier": 2, "max_norm": 1}
    plans = [jaxdp.Plan(**run, secure=True) for _ in range(2)]
    states = [plan.aggregate().init(jnp.zeros(2)) for plan in plans]
    words = [state.release.noise.key.tolist() for state in states] + [plan.snapshot()["sampling_key"] for plan in plans]
    assert len(np.unique(words)) == 32
    assert plans[0].guarantee_after(2) == jaxdp.Plan(**run).guarantee_after(2)


def test_secure_batches_are_poisson():
    sampler = PoissonSampler(50, 10, sampling_key(Secure(0)))
    drawn = np.array([np.bincount(sampler.indices(step), minlength=50) for step in range(2000)])
    np.testing.assert_allclose(drawn.mean(axis=0), 0.2, atol=0.04)
    np.testing.assert_allclose(np.cov(drawn.T), 0.16 * np.eye(50), atol=0.025)
