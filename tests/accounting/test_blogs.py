import math
import re

import jax
import numpy as np
import pytest

import jaxdp

RUN = {"max_norm": 1.0, "steps": 100, "delta": 1e-5}
GPT2 = [50257 * 768, 1024 * 768, 768, 768] + 12 * [
    768 * n for n in (2304, 768, 3072, 3072, 3, 4, 1, 1, 1, 1, 1, 1)
]


def one_tensor(size, block, norm=1.0):
    whole = size * (math.exp(2 * norm / math.sqrt(size)) - 1)
    return 2 * math.log(
        1 + min(whole, block / size * (math.exp(2 * norm * math.sqrt(block / size)) - 1))
    )


@pytest.mark.parametrize(
    ("sizes", "blocks", "steps", "expected"),
    [
        ([1000], [10], 100, 0.214207),
        ([7840, 10], [78, 1], 100, 11.610818),
        ([589_824, 768], [5000, 8], 1000, 1.301236),
    ],
)
def test_the_claim_matches_the_published_formula(sizes, blocks, steps, expected):
    shapes = [jax.ShapeDtypeStruct((size // 2, 2), "float32") for size in sizes]
    for params in (sizes, shapes):
        assert jaxdp.blogs_claimed_epsilon(
            params, blocks, **RUN | {"steps": steps}
        ) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_the_search_finds_the_largest_blocks_under_one_budget(seed):
    random = np.random.default_rng(seed)
    sizes, target = np.exp(random.uniform(6, 21, 20)).astype(int).tolist(), random.uniform(2, 30)
    blocks = jaxdp.blogs_block_sizes(sizes, claimed_epsilon=target, **RUN)
    assert 0.97 * target < jaxdp.blogs_claimed_epsilon(sizes, blocks, **RUN) <= target
    budget = max(
        one_tensor(size, block) for size, block in zip(sizes, blocks, strict=True) if block > 1
    )
    assert all(
        one_tensor(size, block + 1) > budget * (1 - 1e-7)
        for size, block in zip(sizes, blocks, strict=True)
    )


def test_a_lax_claim_stops_one_short_of_the_whole_tensor():
    assert jaxdp.blogs_block_sizes({"a": 50, "b": 1}, claimed_epsilon=1e12, **RUN) == {
        "a": 49,
        "b": 1,
    }


def test_a_claim_under_the_floor_is_refused_with_settings_that_fit():
    assert jaxdp.blogs_claimed_epsilon(GPT2, 1, **RUN) == pytest.approx(0.75, abs=0.005)
    with pytest.raises(jaxdp.InputError, match=r"even blocks of one element claim 11\.2") as error:
        jaxdp.blogs_block_sizes([7840, 10], claimed_epsilon=8, **RUN)
    norm, steps = re.search(r"max_norm=([\d.]+), or at most (\d+)", str(error.value)).groups()
    for fits, fails in (
        (("max_norm", float(norm)), 1.01 * float(norm)),
        (("steps", int(steps)), int(steps) + 1),
    ):
        claims = [
            jaxdp.blogs_claimed_epsilon([7840, 10], 1, **RUN | {fits[0]: value})
            for value in (fits[1], fails)
        ]
        assert claims[0] <= 8 < claims[1]
