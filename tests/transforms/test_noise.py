import flax.serialization
import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxdp
from jaxdp.transforms.keys import Stream, stream_key
from jaxdp.transforms.threefry import threefry
from tests.brute_force import flat

WORDS = np.random.default_rng(0).integers(2**32, size=(2, 10_000), dtype=np.uint32)


def draws(zeros, key=None, steps=1, secure=True):
    noise = jaxdp.add_gaussian_noise(1.0, key, secure=secure)
    state, drawn = noise.init(zeros), []
    for _ in range(steps):
        update, state = noise.update(zeros, state)
        drawn.append(update)
    return drawn


def test_the_cipher_is_jaxs_threefry():
    key = jnp.array([0x13198A2E, 0x03707344], jnp.uint32)
    np.testing.assert_array_equal(
        threefry(key, *jnp.asarray(WORDS)), jax.extend.random.threefry_2x32(key, WORDS)
    )


def test_noise_for_simulations_is_standard_normal_with_independent_halves():
    (noise,) = np.asarray(draws(jnp.zeros(2_000_001), key=1, secure=False), np.float64)
    assert stats.kstest(noise, "norm").pvalue > 1e-3
    assert np.sum(np.abs(noise) > 4) == pytest.approx(2 * stats.norm.sf(4) * len(noise), abs=45)
    cosines, sines = noise[:-1:2], noise[1::2]
    for first, second in (cosines, sines), (cosines**2, sines**2), (noise[1:], noise[:-1]):
        assert abs(np.corrcoef(first, second)[0, 1]) < 0.005


@pytest.mark.parametrize("size", [5_000, 50_000], ids=["pooled", "separate"])
def test_leaves_steps_and_runs_get_independent_noise(size):
    zeros = [jnp.zeros(size)] * 2
    rows = np.array(jax.tree.leaves(draws(zeros, steps=2) + draws(zeros)))
    assert np.abs(np.corrcoef(rows) - np.eye(6)).max() < 6.5 / np.sqrt(size)


@pytest.mark.parametrize(
    "key", [7, jax.random.key(7), jax.random.PRNGKey(7), jax.random.key(7, impl="rbg")]
)
def test_a_key_makes_the_noise_repeatable(key):
    zeros = {
        "scalar": jnp.zeros(()),
        "empty": jnp.zeros((0, 3)),
        "odd": jnp.zeros((3, 3)),
        "constant": None,
    }
    first = flat(draws(zeros, key))
    np.testing.assert_array_equal(first, flat(draws(zeros, key)))
    assert len(set(first)) >= 9


def test_every_bit_of_a_default_key_varies():
    keys = np.array([jaxdp.add_gaussian_noise(1.0).init({}).key for _ in range(64)])
    assert keys.dtype == np.uint32
    assert np.all(np.bitwise_or.reduce(keys) == 2**32 - 1)
    assert np.all(np.bitwise_and.reduce(keys) == 0)


def test_a_seed_keeps_its_high_bits_and_its_streams_differ():
    keys = [
        tuple(stream_key(seed, stream).tolist()) for seed in (1, 1 + 2**32) for stream in Stream
    ]
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    "trace",
    [
        lambda init: jax.jit(init)(jnp.zeros(2)),
        lambda init: jax.jit(lambda: init({}))(),
        lambda init: jax.vmap(lambda _: init({}))(jnp.zeros(2)),
        lambda init: jax.lax.map(init, jnp.zeros(2)),
    ],
)
def test_a_traced_init_without_a_key_is_an_error(trace):
    with pytest.raises(jaxdp.InputError, match="would be reused"):
        trace(jaxdp.dp_aggregate(1.0, 1.0, 8).init)


def test_a_traced_init_with_keys_gives_each_run_its_own_noise():
    noise = jax.vmap(lambda key: draws(jnp.zeros(5000), key)[0])(
        jax.random.split(jax.random.key(0))
    )
    assert abs(np.corrcoef(noise)[0, 1]) < 0.07
    assert np.std(noise) == pytest.approx(1, rel=0.03)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_noise_is_float32_whatever_the_gradient(dtype):
    (noise,) = draws(jnp.zeros(100, dtype), key=3)
    assert noise.dtype == jnp.float32
    np.testing.assert_array_equal(noise, draws(jnp.zeros(100), key=3)[0])


def test_the_state_serialises():
    noise = jaxdp.add_gaussian_noise(1.0)
    _, state = noise.update(jnp.zeros(3), noise.init({}))
    restored = flax.serialization.from_bytes(noise.init({}), flax.serialization.to_bytes(state))
    np.testing.assert_array_equal(
        noise.update(jnp.zeros(3), restored)[0], noise.update(jnp.zeros(3), state)[0]
    )
