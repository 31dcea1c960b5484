import dp_accounting
import numpy as np
import pytest

import jaxdp
from jaxdp import attacks
from jaxdp.transforms import host_noise
from jaxdp.transforms.whitening import noisy_moments
from tests.plan.runs import make_plan

RANDOM = np.random.default_rng(0)


class Recorded:
    """Stands in for the noise: it notes each scale, and adds `shifts`."""

    def __init__(self, *shifts):
        self.scales, self.shifts = [], iter(shifts)

    def normal(self, mean, scale, shape):
        self.scales.append(scale)
        return next(self.shifts, 0)


@pytest.mark.parametrize("blanks", [0, 1])
@pytest.mark.parametrize("shape", [(5,), (3, 2, 5)])
@pytest.mark.parametrize("size", [1e-30, 1, 1e30, np.inf, np.nan])
def test_a_row_moves_the_moments_by_no_more_than_the_noise_is_made_for(
    shape, size, blanks, monkeypatch
):
    # Rounding comes after the noise, and would blur the move.
    monkeypatch.setattr(host_noise, "_GRID_BITS", 60)
    rows = RANDOM.normal(size=(9, *shape))
    rows[0] *= size
    others = np.concatenate([np.zeros((blanks, *shape)), rows[1:]])
    moved = (
        noisy_moments(rows, 1, 2, Recorded()).mean - noisy_moments(others, 1, 2, Recorded()).mean,
    )
    # The covariance is drawn after the mean, so compare it at one released mean.
    noise = Recorded(*moved)
    moved += (
        noisy_moments(rows, 1, 2, Recorded()).covariance
        - noisy_moments(others, 1, 2, noise).covariance,
    )
    mu = np.linalg.norm(
        [np.linalg.norm(change) / scale for change, scale in zip(moved, noise.scales, strict=True)]
    )
    assert mu <= 0.5 * (1 + 1e-9)
    assert mu == pytest.approx(0.5) or len(shape) > 1 or not np.isfinite(size)


@pytest.mark.parametrize("kind", [jaxdp.Plan, jaxdp.AdaptivePlan])
def test_the_plan_adds_the_noise_that_it_charges(kind):
    plan = make_plan(kind, statistics_share=0.3)
    whitening, stated = (
        plan.whiten(np.zeros((100, 400, 5))),
        plan.guarantee_after(0).statistics_noise,
    )
    assert np.std(100 * whitening.mean) == pytest.approx(stated / 0.2**0.5, rel=0.05)
    with pytest.raises(jaxdp.InputError, match="whiten once"):
        plan.whiten(np.zeros((100, 5)))


def test_an_attack_on_the_statistics_finds_their_gaussian_curve():
    rows = np.array([[1.0, 0], [0, 0]])

    def scores(data):  # the likelihood ratio's, since the row's own direction is known
        for _ in range(2000):
            mean, covariance = noisy_moments(data, 1, 0.5, RANDOM)
            way = (rows[0] - mean) / np.linalg.norm(rows[0] - mean)
            yield 0.2 * mean[0] + 0.8 * way @ covariance @ way

    inside, outside = (np.fromiter(scores(data), float) for data in (rows, 0 * rows))
    assert (inside.mean() - outside.mean()) / outside.std() == pytest.approx(2, rel=0.07)
    assert (
        2
        < attacks.epsilon_lower_bound(inside, outside, delta=1e-5)
        < jaxdp.TradeOff.gaussian(2).epsilon(1e-5)
    )


def test_the_statistics_compose_as_dp_accounting_finds():
    found = make_plan(statistics_share=0.3).guarantee_after(12)
    accountant = dp_accounting.pld.PLDAccountant().compose(
        dp_accounting.GaussianDpEvent(found.statistics_noise)
    )
    accountant.compose(
        dp_accounting.PoissonSampledDpEvent(0.1, dp_accounting.GaussianDpEvent(1)), 12
    )
    assert found.epsilon == pytest.approx(accountant.get_epsilon(1e-5), rel=0.01)
    assert found.epsilon > 1.02 * make_plan().guarantee_after(12).epsilon


def test_a_filter_pays_for_its_statistics_with_noisier_steps():
    plain, paying = (make_plan(jaxdp.AdaptivePlan, statistics_share=share) for share in (None, 0.3))
    found = paying.guarantee_after(0).statistics_noise
    accountant = dp_accounting.rdp.RdpAccountant().compose(dp_accounting.GaussianDpEvent(found))
    step = dp_accounting.PoissonSampledDpEvent(
        0.1, dp_accounting.GaussianDpEvent(paying.noise_multiplier)
    )
    assert accountant.compose(step, paying.steps_left()).get_epsilon(1e-5) <= 3
    assert paying.noise_multiplier > plain.noise_multiplier


def test_whitening_centres_and_decorrelates():
    rows = RANDOM.normal(size=(20_000, 4)) @ (np.eye(4) + 0.3) + 5
    whitened = make_plan(num_examples=20_000, batch_size=20_000, statistics_share=0.5).whiten(rows)(
        rows
    )
    np.testing.assert_allclose(whitened.mean(0), 0, atol=0.15)
    assert np.abs(np.corrcoef(whitened.T) - np.eye(4)).max() < 0.3 < np.corrcoef(rows.T).min()
