import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from scipy import stats

import jaxdp
from jaxdp.accounting.guarantee import INSECURE, SEEDED
from jaxdp.sampling.samplers import PoissonSampler
from jaxdp.transforms.chacha import chacha, chacha_unrolled
from jaxdp.transforms.keys import Secure, generator_at, sampling_key

KEY = np.random.default_rng(0).integers(2**32, size=8, dtype=np.uint32)


def openssl_stream(block, count):
    cipher = Cipher(algorithms.ChaCha20(KEY.tobytes(), np.uint32(block).tobytes()), None)
    return np.frombuffer(cipher.encryptor().update(bytes(4 * count)), np.uint32)


def test_the_device_and_the_host_both_run_openssls_chacha20():
    found = chacha(KEY, jnp.arange(7, 12, dtype=jnp.uint32), jnp.uint32([1, 2, 3]), 20)
    np.testing.assert_array_equal(found.T.ravel(), openssl_stream([7, 1, 2, 3], 80))
    drawn = generator_at(KEY.tolist(), 5).integers(2**32, size=40, dtype=np.uint32)
    np.testing.assert_array_equal(drawn, openssl_stream([0, 0, 5, 0], 40))


@pytest.mark.parametrize(
    # The first case of draft-strombergson-chacha-test-vectors: a key and nonce of zeros.
    ("rounds", "start"),
    [
        (8, "3e00ef2f895f40d67f5bb8e81f09a5a12c840ec3ce9a7f3b181be188ef711a1e"),
        (12, "9bf49a6a0755f953811fce125f2683d50429c3bb49e074147e0089a52eae155f"),
        (20, "76b8e0ada0f13d90405d6ae55386bd28bdd219b8a08ded1aa836efcc8b770dc7"),
    ],
)
def test_the_unrolled_cipher_gives_the_published_stream(rounds, start):
    zeros = jnp.zeros(8, jnp.uint32)
    assert (
        np.array(chacha_unrolled(zeros, zeros[:1], zeros[:3], rounds), "<u4")
        .tobytes()
        .hex()
        .startswith(start)
    )
    given = KEY, jnp.arange(7, 12, dtype=jnp.uint32), jnp.uint32([1, 2, 3]), rounds
    np.testing.assert_array_equal(chacha_unrolled(*given), chacha(*given))


def test_secure_noise_is_gaussian_independent_and_on_one_grid_whatever_the_input():
    noise = jaxdp.add_gaussian_noise(3.0, key=0)
    given = {
        "large": jnp.zeros(2**18),
        "small": jnp.full(2**17, 1e-4),
        "twin": jnp.full(2**17, 1 / 3),
    }
    update = jax.jit(noise.update)
    first, state = update(given, noise.init(given))
    values = np.concatenate(jax.tree.leaves((first, update(given, state)[0])), dtype=float)
    np.testing.assert_array_equal(values * 128 % 1, 0)
    normals = (values - np.concatenate(jax.tree.leaves((given, given)))) / 3
    assert stats.kstest(normals, "norm").pvalue > 1e-3
    assert (
        stats.binomtest(int((np.abs(normals) > 4).sum()), len(normals), 2 * stats.norm.sf(4)).pvalue
        > 1e-3
    )
    # No gaps: the grid's points near the middle are each as common as they should be.
    counts = np.bincount((values[: 2**18] * 128).astype(int).clip(-501, 501) + 501)
    assert (
        stats.chisquare(
            counts, 2**18 * np.diff([0, *stats.norm.cdf(np.arange(-500.5, 501) / 384), 1])
        ).pvalue
        > 1e-3
    )
    # At every lag, so between pairs, blocks, leaves and steps.
    for series in normals, normals**2 - 1:
        lagged = np.fft.irfft(np.abs(np.fft.rfft(series)) ** 2)
        assert np.abs(lagged[1:] / lagged[0]).max() < 6 / np.sqrt(len(series)) * np.sqrt(2)


def test_unseeded_keys_have_256_fresh_bits_and_a_plan_keeps_its_guarantee():
    run = {"num_examples": 100, "batch_size": 100, "steps": 2, "noise_multiplier": 2, "max_norm": 1}
    plans = [jaxdp.Plan(**run) for _ in range(2)]
    states = [plan.aggregate().init(jnp.zeros(2)) for plan in plans]
    words = [state.release.noise.key.tolist() for state in states] + [
        plan.snapshot()["sampling_key"] for plan in plans
    ]
    assert len(np.unique(words)) == 32
    assert (
        plans[0].guarantee_after(2).epsilon
        == jaxdp.Plan(**run, secure=False).guarantee_after(2).epsilon
    )


@pytest.mark.parametrize(
    ("given", "named", "left_out"),
    [
        ({}, "ChaCha12 and ChaCha20, under 256-bit keys", set()),
        ({"key": 1}, "ChaCha20, under keys that are only as secret as the seed", {SEEDED}),
        ({"key": jax.random.key(1)}, "only as secret as the seed", {SEEDED}),
        ({"secure": False}, "not cryptographic, under 64-bit keys", {INSECURE}),
    ],
)
def test_the_guarantee_names_its_generator_and_claims_256_bits_for_no_seed(given, named, left_out):
    found = jaxdp.Plan(
        num_examples=9, batch_size=9, steps=2, noise_multiplier=2, max_norm=1, **given
    ).guarantee_after(2)
    assert named in str(found)
    assert ("256" in found.generator, {SEEDED, INSECURE} & set(found.not_covered)) == (
        not given,
        left_out,
    )


def test_each_word_of_a_whole_key_counts_even_under_vmap():
    keys = np.concatenate([KEY[None], KEY ^ np.eye(8, dtype=np.uint32) << 31])
    states = jax.vmap(lambda key: jaxdp.add_gaussian_noise(1.0, key).init(None))(keys)
    assert len(np.unique(states.key)) == 9 * 8


def test_secure_batches_are_poisson():
    sampler = PoissonSampler(50, 10, sampling_key(Secure(0)))
    drawn = np.array([np.bincount(sampler.indices(step), minlength=50) for step in range(2000)])
    np.testing.assert_allclose(drawn.mean(axis=0), 0.2, atol=0.04)
    np.testing.assert_allclose(np.cov(drawn.T), 0.16 * np.eye(50), atol=0.025)
