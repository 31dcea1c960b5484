import itertools

import numpy as np
import pytest
from scipy import special, stats

import jaxdp
from jaxdp.accounting.skellam import Grid, finest_grid
from jaxdp.federated import encoding, secure_sum, shamir
from jaxdp.federated.secure_sum import Cohort, Layout


def test_any_three_of_five_shares_give_the_secret_and_two_say_nothing():
    secrets = np.array([0, 1, 2**16 - 1] * 4000, np.uint16)
    shares = shamir.split(secrets, 5, 3, np.random.default_rng(0))
    for holders in map(np.array, itertools.combinations(range(5), 3)):
        np.testing.assert_array_equal(shamir.combine(holders, shares[holders]), secrets)
    cells = np.bincount(
        shares[0, ::3] * 8 // shamir.PRIME * 8 + shares[1, ::3] * 8 // shamir.PRIME, minlength=64
    )
    assert stats.chisquare(cells).pvalue > 0.001


@pytest.mark.parametrize(("size", "bits"), [(3, 8), (30, 16), (30, 32), (240, 13)])
def test_the_sum_is_exact_with_a_third_of_the_clients_gone(size, bits):
    random, layout = np.random.default_rng(0), Layout(size, 50, bits, size - size // 3)
    most = 2 ** (bits - 1) // size
    values, survived = (
        random.integers(-most, most, (size, 50)),
        random.permutation(size) >= size // 3,
    )
    cohort = Cohort(layout, random)
    total = np.sum(
        [cohort.mask(client, values[client]) for client in np.flatnonzero(survived).tolist()],
        axis=0,
    )
    found = secure_sum.unmask(total, survived, cohort.reveal(survived), layout)
    np.testing.assert_array_equal(found, values[survived].sum(axis=0))
    survived[survived.argmax()] = False
    assert cohort.reveal(survived) is None


def test_a_masked_update_is_uniform_even_once_the_server_has_all_it_is_told():
    layout = Layout(6, 20_000, 8, 4)
    cohort = Cohort(layout, np.random.default_rng(0))
    masked, survived = cohort.mask(0, np.zeros(20_000, int)), np.arange(6) < 4
    stripped = secure_sum.unmask(masked, survived, cohort.reveal(survived), layout) % 256
    for seen in masked, stripped:
        assert stats.chisquare(np.bincount(seen, minlength=256)).pvalue > 0.001


def test_rounding_keeps_the_sensitivity_and_has_no_bias():
    random, grid = np.random.default_rng(0), Grid(64, 10.0, 1.0, 5)
    code = encoding.Noised(0.5, grid, random)
    for update in np.eye(64)[0] / 2, np.full(64, 1 / 16), np.full(64, 1e30), np.full(64, np.nan):
        assert all(
            np.linalg.norm(code.rounded(update, random)) <= grid.sensitivity for _ in range(50)
        )
    update = random.normal(size=64) / 40
    np.testing.assert_allclose(
        code.decode(sum(code.rounded(update, random) for _ in range(2000))) / 2000,
        update,
        atol=3e-3,
    )


def test_the_honest_clients_shares_add_up_to_the_noise_accounted_for():
    random, grid = np.random.default_rng(0), Grid(40_000, 1.0, 0.03, 7)
    code = encoding.Noised(1.0, grid, random)
    total = sum(code.encode(np.zeros(40_000), random) for _ in range(7))
    chances = np.diff(
        stats.skellam.cdf([-1000, *range(-7, 7), 1000], grid.variance / 2, grid.variance / 2)
    )
    assert stats.chisquare(np.bincount(np.clip(total, -7, 7) + 7), 40_000 * chances).pvalue > 0.001


@pytest.mark.parametrize(("clip_norm", "noise"), [(1, 1), (2, 0.8), (9, 2)])
def test_the_renyi_bound_holds_for_skellam_noise_and_is_tight_when_it_is_wide(clip_norm, noise):
    grid, values, orders = Grid(1, clip_norm, noise, 1), np.arange(-120, 121), np.array([2, 3, 5])
    shift = int(grid.sensitivity)
    moved, still = (np.log(special.ive(abs(values - by), grid.variance)) for by in (shift, 0))
    exact = special.logsumexp(orders[:, None] * moved + (1 - orders[:, None]) * still, axis=1) / (
        orders - 1
    )
    assert np.all(exact <= grid.divergences(orders))
    assert clip_norm < 9 or np.all(grid.divergences(orders) < 1.15 * exact)


def test_sixteen_bits_cost_little_more_than_renyi_accounting_and_eight_are_refused():
    grid = finest_grid(7850, 16, 2.0, 250, 250)
    gaussian = jaxdp.TradeOff.gaussian(np.sqrt(10) / 2).epsilon(1e-5)
    assert gaussian < grid.epsilon(10, 1e-5) < 1.1 * gaussian
    assert grid.sensitivity < 1.001 * grid.clip_norm
    with pytest.raises(jaxdp.InputError, match="Use more bits"):
        finest_grid(7850, 8, 2.0, 250, 250)
