import jax
import numpy as np
import optax
import pytest

import jaxdp
from tests.plan.runs import make_plan, run


def steps_of(optimizer, gradients):
    def step(state, gradient):
        return optimizer.update(gradient, state)[::-1]

    return np.asarray(jax.lax.scan(step, optimizer.init(gradients[0]), gradients)[1])


def test_without_noise_it_is_adam():
    gradients = np.random.default_rng(0).normal(size=(20, 5)).astype(np.float32)
    found, expected = (
        steps_of(one, gradients) for one in (jaxdp.corrected_adam(0.1, 0), optax.adam(0.1))
    )
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-7)


def test_under_noise_a_steady_gradient_still_moves_by_the_rate():
    gradients = (0.5 + np.random.default_rng(0).normal(size=(3000, 200))).astype(np.float32)
    corrected, plain = (
        steps_of(one, gradients)[2000:].mean()
        for one in (jaxdp.corrected_adam(1, 1), optax.adam(1))
    )
    assert (corrected, plain) == pytest.approx((-1, -0.5 / np.hypot(0.5, 1)), rel=0.05)


@pytest.mark.parametrize(
    "mechanism",
    [
        {"noise_schedule": [1, 2], "norm_schedule": [1, 3], "batch_schedule": [1, 2]},
        {"bands": 4},
        {"buffers": 2, "sampling": "shuffle"},
        {"clipping": jaxdp.Clipping(quantile=0.5, output_norm=0.1)},
    ],
)
def test_a_plan_knows_the_noise_of_each_step(mechanism):
    plan = make_plan(steps=6, **mechanism)
    measured = run(plan, np.zeros((100, 10_000), np.float32))[0].std(axis=1)
    np.testing.assert_allclose(measured, [plan.noise_stddev(step) for step in range(6)], rtol=0.03)
