import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp.disclosure.cholesky import inverse_root
from tests.brute_force import flat, gradient_rows, quick_jit
from tests.disclosure import definition
from tests.gradients.zoo import ZOO

FORMS = ["exact", "pseudo_inverse", "diagonal"]
NORMS = [1e-6, 1e-3, 1.0, 1e2, 1e3, 1e6]
SHAPES = [(12, 40), (40, 6)]  # fewer examples than parameters, and more


def normal(*shape, seed=0):
    return (np.random.default_rng(seed).normal(size=shape) / np.sqrt(shape[-1])).astype(np.float32)


def assert_right_or_flagged(rows, ridge=1e-2, context=None):
    scores, limited = map(np.asarray, jaxdp.gnq_details(rows, ridge, context=context))
    assert np.all(np.isfinite(scores) & (scores >= 0))
    np.testing.assert_allclose(
        scores[~limited], definition.exact(rows, ridge, context)[~limited], rtol=1e-3
    )
    return scores, limited


def test_the_brute_force_is_the_formula():
    rows = normal(4, 7).astype(np.float64)
    literal = [
        g @ np.linalg.inv(rows.T @ rows - np.outer(g, g) + 0.01 * np.eye(7)) @ g for g in rows
    ]
    np.testing.assert_allclose(definition.exact(rows), literal, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_scores_match_the_definition_on_the_zoo(name):
    loss, params, batch, _ = ZOO[name]()
    found = quick_jit(lambda *args: jaxdp.gnq_details(jaxdp.per_example_grad(loss)(*args)))(
        params, batch
    )
    np.testing.assert_allclose(
        found.scores, definition.exact(gradient_rows(loss, params, batch)), rtol=1e-3
    )


@pytest.mark.parametrize("name", ["tied_gpt_with_padding", "cnn", "remat_with_weight_decay"])
def test_every_route_gives_the_scores_and_the_mean(name, forced_route):
    loss, params, batch, _ = ZOO[name]()
    mask, tracker = np.array([1, 1, 0, 1, 1], bool), jaxdp.track_gnq(num_examples=5)

    @quick_jit
    def run(params, batch):
        grads = jaxdp.per_example_grad(loss)(params, batch, mask=mask, ids=np.arange(5))
        passed, state = tracker.update(grads, tracker.init(params))
        return (
            state.totals,
            jaxdp.gnq(grads, form="diagonal"),
            passed.mean(),
            passed.scale(2.0).mean(),
        )

    scores, diagonal, mean, doubled = run(params, batch)
    rows = gradient_rows(loss, params, batch) * mask[:, None]
    np.testing.assert_allclose(scores, definition.exact(rows), rtol=1e-3)
    np.testing.assert_allclose(diagonal, definition.diagonal(rows), rtol=1e-3)
    np.testing.assert_allclose(
        [flat(mean), flat(doubled) / 2], [rows.sum(0) / 4] * 2, atol=1e-5 * np.abs(rows).max()
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("norm", NORMS)
def test_independent_gradients_of_any_size_are_exact(shape, norm):
    _, limited = assert_right_or_flagged(norm * normal(*shape))
    assert not limited.any()


def test_norms_from_tiny_to_huge_share_a_batch():
    _, limited = assert_right_or_flagged(
        np.logspace(-6, 6, 12, dtype=np.float32)[:, None] * normal(12, 40)
    )
    assert not limited.any()
    assert_right_or_flagged(np.logspace(-6, 6, 40, dtype=np.float32)[:, None] * normal(40, 6))


@pytest.mark.parametrize("norm", NORMS)
def test_duplicates_hide_each_other_and_leave_the_rest_exact(norm):
    rows = norm * normal(12, 40)
    rows[1] = rows[0]
    scores, limited = assert_right_or_flagged(rows)
    np.testing.assert_allclose(scores, definition.exact(rows), rtol=2e-2)
    assert np.all(scores[:2] <= 1.001)
    assert not limited[2:].any() or norm == 1e6
    # In float32, a large twin cannot be told from one that differs in its last digits.
    assert limited[:2].tolist() == [norm >= 100] * 2 or norm == 1


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("seed", range(0, 240, 7))
def test_a_score_is_right_unless_it_says_otherwise(shape, seed):
    random = np.random.default_rng(seed)
    rank = random.integers(1, min(shape) + 1)
    rows = normal(shape[0], rank, seed=seed) @ normal(rank, shape[1], seed=seed + 1)
    rows += normal(*shape, seed=seed + 2) * 10 ** random.uniform(-8, 0)
    rows *= 10 ** np.clip(
        random.uniform(-6, 6) + random.choice([0, 1, 4]) * random.normal(size=(shape[0], 1)), -6, 6
    )
    rows[random.integers(shape[0], size=2)] = rows[0], 0 * rows[0]
    assert_right_or_flagged(
        rows, 10 ** random.uniform(-4, 2), random.random(shape[0]) < 0.7 if seed % 2 else None
    )


@pytest.mark.parametrize("norm", NORMS)
def test_a_lone_gradient_scores_its_square_over_the_ridge(norm):
    for form, expected in (
        ("exact", norm**2 / 0.5),
        ("diagonal", norm**2 / 0.5),
        ("pseudo_inverse", 0),
    ):
        np.testing.assert_allclose(
            jaxdp.gnq(norm * jnp.array([[0.6, 0.8]]), 0.5, form=form), [expected], rtol=1e-5
        )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", SHAPES)
def test_zero_masked_and_broken_rows_score_nothing_and_change_nothing(form, shape):
    rows, mask = normal(*shape), np.arange(shape[0]) != 1
    rows[0], rows[1], rows[2, 0], rows[3, 0] = 0, 1e9, np.nan, np.inf
    scores, limited = jaxdp.gnq_details(jaxdp.as_per_example(rows, mask), form=form)
    assert scores[:4].tolist() == [0] * 4
    assert not limited[:4].any()
    np.testing.assert_allclose(scores[4:], getattr(definition, form)(rows[4:]), rtol=1e-3)
    assert jaxdp.gnq(np.zeros(shape, np.float32), form=form).tolist() == [0] * shape[0]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_gradient_too_large_to_square_ranks_first_and_is_flagged(form, shape):
    rows = normal(*shape)
    rows[0] *= 1e25
    scores, limited = jaxdp.gnq_details(rows, form=form)
    assert np.isfinite(scores).all()
    assert (scores.argmax(), limited[0]) == (0, True)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", SHAPES)
def test_outsiders_are_scored_against_the_context_alone(form, shape):
    rows, context = normal(*shape), np.arange(shape[0]) % 3 > 0
    rows[4] = rows[5]
    expected = getattr(definition, form)(rows, context=context)
    np.testing.assert_allclose(jaxdp.gnq(rows, form=form, context=context), expected, rtol=1e-3)


def test_the_diagonal_form_keeps_small_gradients_beside_a_large_one():
    rows = normal(12, 40)
    rows[3] *= 1e6
    np.testing.assert_allclose(
        jaxdp.gnq(rows, form="diagonal"), definition.diagonal(rows), rtol=1e-4
    )


def test_linear_regression_scores_its_leverage():
    """With residuals of ±1 and no ridge, GNQ is h / (1 − h) for the hat matrix's diagonal h."""
    x, signs = normal(30, 4), np.where(np.arange(30) % 2, 1.0, -1.0)
    grads = jaxdp.per_example_grad(lambda w, row: (row[0] @ w - row[1]) ** 2 / 2)(
        jnp.zeros(4), (x, signs)
    )
    leverage = np.diag(x @ np.linalg.pinv(x))
    np.testing.assert_allclose(jaxdp.gnq(grads, 1e-9), leverage / (1 - leverage), rtol=1e-4)


def test_float64_resolves_what_float32_flags():
    rows = 1e3 * normal(12, 40).astype(np.float64)
    rows[1] = rows[0] + 1e-4 * rows[1] * (np.arange(40) < 9)
    assert jaxdp.gnq_details(rows.astype(np.float32)).limited[0]
    with jax.enable_x64():
        assert not assert_right_or_flagged(rows)[1].any()


@pytest.mark.parametrize("size", [1, 17, 100, 257])
def test_the_blocked_cholesky_inverts(size):
    rows = normal(size, 2 * size).astype(np.float64)
    matrix = rows @ rows.T + 0.01 * np.eye(size)
    root = np.asarray(quick_jit(inverse_root)(matrix), np.float64)
    np.testing.assert_allclose(root.T @ root @ matrix, np.eye(size), atol=1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_memory_does_not_grow_as_batch_times_parameters(form):
    def loss(params, example):
        return jnp.sin(params["table"][example] @ params["dense"]).sum()

    params = {"table": jnp.zeros((20_000, 512)), "dense": jnp.zeros((512, 4096))}
    score = jax.jit(lambda *args: jaxdp.gnq(jaxdp.per_example_grad(loss)(*args), form=form))
    temporary = (
        score.lower(params, jnp.zeros((128, 3), int)).compile().memory_analysis().temp_size_in_bytes
    )
    assert temporary < (8 if form == "diagonal" else 1) * sum(
        leaf.nbytes for leaf in params.values()
    )


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (3, {"ridge": 0}, "ridge=0"),
        (3, {"ridge": float("nan")}, "ridge=nan"),
        (3, {"form": "full"}, "exact, pseudo_inverse, diagonal"),
        (3, {"context": [True]}, "one flag per example"),
        (8193, {}, "at most 8192"),
    ],
)
def test_bad_settings_name_the_fix(rows, settings, message):
    with pytest.raises(jaxdp.InputError, match=message):
        jaxdp.gnq(np.ones((rows, 2), np.float32), **settings)
