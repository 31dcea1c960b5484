import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxdp
from tests.brute_force import assert_close, clipped_sum, flat, gradient_rows
from tests.gradients.zoo import normal, score

PARAMS = {"first": {"b": normal(20), "w": normal(30, 20)}, "last": {"w": normal(20, 3)}}
BATCH, MASK = normal(8, 30) * np.geomspace(1e-3, 1, 8, dtype="f")[:, None], np.arange(8) < 7


def loss(params, x):
    return score(jnp.tanh(x @ params["first"]["w"] + params["first"]["b"]) @ params["last"]["w"])


@pytest.fixture(scope="module")
def gradients():
    grads = jax.jit(lambda: jaxdp.per_example_grad(loss)(PARAMS, BATCH, mask=MASK))()
    return grads, gradient_rows(loss, PARAMS, BATCH)[MASK]


def normalised_sum(rows, max_norm):
    return (max_norm / (np.linalg.norm(rows, axis=1) + 0.01)) @ rows


@pytest.mark.parametrize(
    ("clipping", "cuts", "rule"),
    [
        ("automatic", [], normalised_sum),
        ("per_layer", [620], clipped_sum),
        (" Per_Layer, automatic", [620], normalised_sum),
        (jaxdp.Clipping(groups="tensor"), [20, 620], clipped_sum),
        (jaxdp.Clipping(groups=lambda path: path.endswith("/b")), [20], clipped_sum),
    ],
)
def test_a_rule_is_its_formula(gradients, clipping, cuts, rule):
    grads, rows = gradients
    max_norm, groups = float(np.median(np.linalg.norm(rows, axis=1))), np.split(rows, cuts, axis=1)
    aggregate = jaxdp.dp_aggregate(max_norm, 0, 1, clipping=clipping)
    total, _ = jax.jit(aggregate.update)(grads, aggregate.init(PARAMS))
    assert_close(
        flat(total),
        np.concatenate([rule(group, max_norm / len(groups) ** 0.5) for group in groups]),
    )


def test_an_nnx_layer_is_one_group():
    model = nnx.Sequential(nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
    grads = jax.tree.map(lambda leaf: jnp.full((1, *leaf.shape), 3.0 + leaf.ndim), nnx.state(model))
    aggregate = jaxdp.dp_aggregate(1, 0, 1, clipping="per_layer")
    # Optax's extra arguments pass.
    total, _ = aggregate.update(grads, aggregate.init(None), None, value=0)
    assert_close(flat(total), np.array([4, 5]) / 41**0.5)


def run(aggregate, rows, steps):
    """Each step's update, and the clip norm after it."""

    def step(state, _):
        update, state = aggregate.update(rows, state)
        return state, (update, state.adapted["max_norm"])

    return map(np.asarray, jax.lax.scan(step, aggregate.init(rows[0]), length=steps)[1])


@pytest.mark.parametrize(("start", "quantile"), [(100, 0.5), (0.01, 0.5), (1, 0.9)])
def test_an_adaptive_norm_finds_its_quantile(start, quantile):
    norms = np.random.default_rng(0).lognormal(size=(500, 1)).astype(np.float32)
    _, found = run(
        jaxdp.dp_aggregate(start, 1, 500, key=0, clipping=jaxdp.Clipping(quantile=quantile)),
        norms,
        300,
    )
    assert np.mean(norms <= found[200:]) == pytest.approx(quantile, abs=0.02)


@pytest.mark.parametrize("size", [4, 400])
def test_the_votes_are_paid_for_and_the_noise_follows_the_norm(size):
    # Half the rows vote each way, wherever the norm goes. Their sum is zero.
    rows = np.zeros((4, 50), np.float32)
    rows[:, 0] = 1e30, -1e30, 1e-12, -1e-12
    clipping = jaxdp.Clipping(quantile=0.5, speed=0.05)
    updates, after = run(jaxdp.dp_aggregate(1, 2, size, key=0, clipping=clipping), rows, 4000)
    before = np.append(1, after[:-1])
    assert before.max() > 1.05 * before.min()
    gradients, votes = (
        np.std(size * updates / before[:, None]),
        np.std(size * np.log(after / before) / 0.05),
    )
    assert votes == pytest.approx(max(size / 20, 10**0.5), rel=0.04)
    assert 1 / gradients**2 + 0.5**2 / votes**2 == pytest.approx(1 / 2**2, rel=0.012)


def test_padding_and_blanks_cast_no_vote_and_output_norm_fixes_the_scale():
    aggregate = jaxdp.dp_aggregate(
        2, 0, 1e6, key=0, clipping=jaxdp.Clipping(quantile=0.5, output_norm=0.1), secure=False
    )

    def update(rows, mask):
        mean, state = aggregate.update(
            jaxdp.as_per_example(np.float32(rows), mask), aggregate.init(jnp.zeros(1))
        )
        return float(mean[0]), float(state.adapted["max_norm"])

    assert update([[9], [1], [np.nan], [0]], [True, False, True, True]) == update([[9]], [True])
    assert update([[9], [1e-9]], [True, True])[1] < update([[9]], [True])[1]
    assert update([[9]], [True])[0] == pytest.approx(0.1 / 1e6, rel=1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: "layerwise", "one or more of: flat"),
        (lambda: "adaptive,automatic", "not both"),
        (lambda: jaxdp.Clipping(quantile=50), "between 0 and 1"),
        (lambda: jaxdp.Clipping(groups={"w": 0}), "function of a path"),
        (lambda: jaxdp.Clipping(automatic=True, stability=1e-12), "at least"),
    ],
)
def test_a_bad_rule_is_refused(make, message):
    with pytest.raises(jaxdp.InputError, match=message):
        jaxdp.dp_aggregate(1, 1, 1, clipping=make())
