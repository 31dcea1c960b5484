import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxdp.transforms import gaussian
from jaxdp.transforms.box_muller import block_normals
from jaxdp.transforms.chacha import chacha

RANDOM = np.random.default_rng(0)
KEY = RANDOM.integers(2**32, size=8, dtype=np.uint32)
normals_of = jax.jit(lambda blocks: jnp.stack(block_normals(list(blocks.T)), axis=1))


def in_float64(block):
    runs = [len(zeros) for zeros in "".join(f"{word:032b}" for word in block[8:]).split("1")[:4]]
    uniforms = 2.0 ** -np.array(runs) * (1 - (block[:4] // 2 + 0.5) / 2**32)
    radii, angles = np.sqrt(-2 * np.log(uniforms)), block[4:8].view(np.int32) * np.pi / 2**32
    return (np.where(block[:4] % 2, -radii, radii) * [np.cos(angles), np.sin(angles)]).T.ravel()


def with_ones_at(places):
    bits = np.zeros(256, np.uint8)
    bits[places] = 1
    return np.r_[
        RANDOM.integers(2**32, size=8, dtype=np.uint32), np.packbits(bits).view(">u4")
    ].astype(np.uint32)


def test_a_block_matches_float64_out_to_the_last_bit():
    places = [
        [252, 253, 254, 255],
        [0, 1, 2, 255],
        [31, 32, 63, 64],
        *(RANDOM.permutation(256)[:4] for _ in range(500)),
    ]
    blocks = np.r_[
        list(map(with_ones_at, places)), RANDOM.integers(2**32, size=(500, 16), dtype=np.uint32)
    ]
    # The greatest radius, and the least.
    blocks[0, [0, 4]], blocks[1, :4] = (2**32 - 2, 0), range(4)
    found, expected = normals_of(blocks), np.array(list(map(in_float64, blocks)))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_allclose(
        np.hypot(*found.reshape(-1, 2).T), np.hypot(*expected.reshape(-1, 2).T), rtol=1e-6
    )
    assert found[0, 0] == pytest.approx(18.73, abs=0.01)
    assert np.isfinite(normals_of(np.zeros((2, 16), np.uint32))).all()


@pytest.mark.parametrize("zeros", [0, 40, 200])
def test_far_out_the_tail_is_still_the_gaussians_with_no_gaps(zeros):
    blocks = RANDOM.integers(2**32, size=(100_000, 16), dtype=np.uint32)
    blocks[:, 8 : 8 + zeros // 32] = 0
    blocks[:, 8 + zeros // 32] >>= zeros % 32
    squares = np.square(np.asarray(normals_of(blocks), float)).reshape(-1, 4, 2).sum(axis=2)
    # So many zeros have the chance of a radius past this, and beyond it the square is exponential
    # again.
    squares[:, 0] -= stats.chi2.isf(2.0**-zeros, 2)
    assert min(stats.kstest(column, stats.chi2(2).cdf).pvalue for column in squares.T) > 1e-3
    assert np.abs(np.corrcoef(squares.T) - np.eye(4)).max() < 0.015


@pytest.mark.parametrize(("words", "rounds"), [(8, 12), (2, 8)])
def test_a_steps_noise_is_its_ciphers_blocks_in_order_on_any_device(words, rounds, monkeypatch):
    key, like = (
        jnp.asarray(KEY[:words]),
        [jnp.zeros(shape) for shape in ((3,), (129, 129), (2, 2), (128, 136))],
    )
    blocks = chacha(
        jnp.resize(key, 8), jnp.arange(4300, dtype=jnp.uint32), jnp.uint32([0, 5, 2]), rounds
    )
    stream = np.ravel(normals_of(blocks.T))
    for backend, is_split in ("cpu", False), ("gpu", False), ("gpu", True):
        monkeypatch.setattr(gaussian, "may_be_split", lambda _, is_split=is_split: is_split)
        monkeypatch.setattr(jax, "default_backend", lambda backend=backend: backend)
        for found, start in zip(
            gaussian.standard_normals(key, 5, like), (0, 16, 3, 16 + 16_648), strict=True
        ):
            np.testing.assert_allclose(found.ravel(), stream[start : start + found.size], atol=1e-6)


@pytest.mark.parametrize("words", [8, 2])
def test_a_small_model_gets_the_first_values_of_a_large_ones_noise(words):
    alone, among = (
        gaussian.standard_normals(KEY[:words], 7, [jnp.zeros(100), *more])
        for more in ([], [jnp.zeros(2**14)])
    )
    np.testing.assert_allclose(alone[0], among[0], atol=1e-6)


def test_the_count_of_blocks_carries_into_its_second_word():
    found = np.transpose(gaussian._draw_lanes(KEY, jnp.uint32([2**32 - 2, 6, 5]), (4,)))
    counted = ([2**32 - 2, 2**32 - 1], 6), ([0, 1], 7)
    blocks = [chacha(KEY, jnp.uint32(low), jnp.uint32([high, 5, 2]), 12) for low, high in counted]
    np.testing.assert_allclose(found.ravel(), np.ravel(normals_of(np.hstack(blocks).T)), atol=1e-6)


@pytest.mark.parametrize("is_split", [False, True])
def test_the_compiler_finishes_simplifying_a_draw(monkeypatch, capfd, is_split):
    monkeypatch.setattr(gaussian, "may_be_split", lambda _: is_split)
    like = [jnp.zeros(3), jnp.zeros((1, 2**14))]
    jax.jit(lambda key, step: gaussian.standard_normals(key, step, like)).lower(KEY, 0).compile()
    assert "circular simplification" not in capfd.readouterr().err


def test_each_draw_has_noise_of_its_own_and_vmap_changes_none(monkeypatch):
    whole = gaussian.standard_normals(KEY + 1, 0, [jnp.zeros(2**14)] * 3)
    monkeypatch.setattr(gaussian, "_AT_ONCE_ON_CPU", 2**14)
    like, keys = [jnp.zeros(2**14)] * 3, jnp.stack([KEY, KEY + 1])
    found = np.array(jax.vmap(lambda key: gaussian.standard_normals(key, 0, like))(keys))
    assert np.abs(np.corrcoef(found.reshape(6, -1)) - np.eye(6)).max() < 0.04
    np.testing.assert_allclose(found[:, 1], whole, atol=1e-6)


@pytest.mark.parametrize(("is_split", "ciphers"), [(False, 1), (True, 3)])
def test_a_gpu_gets_few_elementwise_kernels_with_no_loop_branch_or_call_to_the_host(
    monkeypatch, is_split, ciphers
):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(gaussian, "may_be_split", lambda _: is_split)
    like = [jnp.zeros((256, 256)), jnp.zeros((128, 256)), jnp.zeros(3)] * 10
    traced = jax.jit(lambda like: gaussian.standard_normals(KEY, 0, like)).trace(like)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert len(re.findall("call @_draw", text)) == ciphers
    assert not any(
        word in text for word in ("stablehlo.while", "stablehlo.case", "custom_call", "gather")
    )
