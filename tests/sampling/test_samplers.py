import collections

import numpy as np
import pytest
from scipy import stats

from jaxdp.sampling.samplers import SAMPLERS, FixedSizeSampler, PoissonSampler, ShuffleSampler


@pytest.mark.parametrize("kind", SAMPLERS.values())
def test_a_sampler_is_a_pure_function_of_key_and_step(kind):
    def draw(key, step):
        return kind(1000, 50, key).indices(step).tolist()

    assert draw((1, 2), 70) == draw((1, 2), 70)
    assert (
        len(
            {
                tuple(draw(*args))
                for args in [((1, 2), 70), ((1, 2), 71), ((1, 3), 70), ((2, 2), 70)]
            }
        )
        == 4
    )
    assert "key" not in repr(kind(1000, 50, (1, 2)))


def subset_counts(sampler):
    return collections.Counter(tuple(sorted(sampler.indices(step))) for step in range(10_000))


def test_poisson_subsets_have_the_law_of_independent_coins():
    counts = subset_counts(PoissonSampler(4, 1, (0, 1)))
    assert len(counts) == 16
    expected = [10_000 * 0.25 ** len(subset) * 0.75 ** (4 - len(subset)) for subset in counts]
    assert stats.chisquare(list(counts.values()), expected).pvalue > 1e-3


def test_fixed_size_subsets_are_uniform():
    counts = subset_counts(FixedSizeSampler(5, 2, (0, 1)))
    assert len(counts) == 10
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3


def test_a_shuffled_epoch_holds_each_example_once():
    sampler = ShuffleSampler(23, 5, (0, 1))
    first, second = (
        np.concatenate([sampler.indices(start + step) for step in range(5)]) for start in (0, 5)
    )
    assert sorted(first) == sorted(second) == list(range(23))
    assert first.tolist() != second.tolist()


@pytest.mark.parametrize(("size", "batch"), [(60_000, 512), (10, 1), (100, 99), (7, 7)])
def test_poisson_padding_fits_every_size_in_a_few_shapes(size, batch):
    sampler = PoissonSampler(size, batch, (0, 1))
    assert all(sampler.padded_size(count) >= max(count, 1) for count in range(size + 1))
    assert len({sampler.padded_size(len(sampler.indices(step))) for step in range(3000)}) <= 3
