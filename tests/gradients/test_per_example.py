import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from tests.brute_force import assert_close, assert_matches_brute_force, flat, gradient_rows, rows_of
from tests.gradients.zoo import ZOO, normal, score

PARAMS, BATCH = {"w": normal(40, 30), "b": normal(30)}, normal(6, 2, 40)


def loss(params, x):
    return score(x @ params["w"] + params["b"][None])


def norms(params, batch):
    return jaxdp.per_example_grad(loss)(params, batch).norms()


def true_norms(params, batch):
    return np.linalg.norm(gradient_rows(loss, params, batch), axis=1)


def test_masked_and_nonfinite_rows_count_as_zero(forced_route):
    batch = BATCH.at[1, 0, 3].set(np.nan).at[2].set(np.inf).at[4, 1, 0].set(-np.inf)
    mask = np.array([True, True, False, False, True, True])
    losses, grads = jax.jit(jaxdp.per_example_value_and_grad(loss))(
        PARAMS, batch, mask=mask, ids=np.arange(6) + 10
    )
    rows = gradient_rows(loss, PARAMS, BATCH) * np.array([1, 0, 0, 0, 0, 1])[:, None]
    assert_close(grads.norms(), np.linalg.norm(rows, axis=1))
    assert_close(grads.gram(), rows @ rows.T)
    assert_close(flat(grads.weighted_sum(jnp.ones(6))), rows.sum(0))
    assert_close(rows_of(grads.materialize()), rows)
    assert grads.nonfinite().tolist() == [False, True, False, False, True, False]
    assert losses[2] == losses[3] == 0
    assert grads.ids.tolist() == list(range(10, 16))


def test_scale_and_leaf_norms():
    weights = jnp.array([2, -1, 0, np.inf, np.nan, 0.5])
    grads = jaxdp.per_example_grad(loss)(PARAMS, BATCH).scale(weights).scale(3)
    rows = gradient_rows(loss, PARAMS, BATCH) * np.array([6, -3, 0, 0, 0, 1.5])[:, None]
    assert_close(grads.gram(), rows @ rows.T)
    assert_close(grads.leaf_norms()["b"], np.linalg.norm(rows[:, :30], axis=1))
    assert_close(grads.leaf_norms()["w"], np.linalg.norm(rows[:, 30:], axis=1))


def test_values_aux_shared_arguments_and_constant_leaves():
    def with_aux(params, x, offset, name):
        assert (name, params["label"], params["gain"]) == ("text", "kept", 2.0)
        return loss(params, x) * params["count"] * params["gain"] + offset, {
            "first": x[0],
            "constant": 1.0,
        }

    params = PARAMS | {"count": jnp.int32(3), "label": "kept", "gain": 2.0}
    (losses, aux), grads = jaxdp.per_example_value_and_grad(with_aux, has_aux=True)(
        params, BATCH, 1.0, "text"
    )
    assert_close(losses, np.array([6 * loss(PARAMS, x) + 1 for x in BATCH]))
    np.testing.assert_array_equal(aux["first"], BATCH[:, 0])
    total = grads.weighted_sum(jnp.ones(6))
    assert total["count"] is total["label"] is total["gain"] is None
    assert_close(flat(total), 6 * gradient_rows(loss, PARAMS, BATCH).sum(0))


def test_composes_with_vmap_over_models_and_over_batches():
    models = jax.tree.map(lambda leaf: jnp.stack([leaf, 2 * leaf]), PARAMS)
    assert_close(
        jax.vmap(norms, (0, None))(models, BATCH)[1],
        true_norms(jax.tree.map(lambda x: x[1], models), BATCH),
    )
    batches = jnp.stack([BATCH, BATCH.at[0].set(np.nan)])
    stacked = jax.vmap(jaxdp.per_example_grad(loss), (None, 0))(PARAMS, batches)
    found = jax.vmap(jaxdp.PerExampleGrads.norms)(stacked)
    assert_close(found, true_norms(PARAMS, BATCH) * np.array([[1] * 6, [0] + [1] * 5]))


def test_composes_with_scan():
    def descend(params, batch):
        total = jaxdp.per_example_grad(loss)(params, batch).weighted_sum(-0.01)
        return jax.tree.map(jnp.add, params, total), None

    batches, expected = BATCH.reshape(2, 3, 2, 40), PARAMS
    for batch in batches:
        total = jax.grad(lambda p, batch=batch: jax.vmap(loss, (None, 0))(p, batch).sum())(expected)
        expected = jax.tree.map(lambda p, g: p - 0.01 * g, expected, total)
    assert_close(flat(jax.lax.scan(descend, PARAMS, batches)[0]), flat(expected))


def test_works_under_strict_promotion(forced_route):
    def tied(params, ids):
        return score(params[ids] @ params.T) + jnp.sum(params**2)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert_matches_brute_force(tied, normal(5, 3), jnp.array([[0, 1, 1], [4, 2, 0]]))


def test_float64_is_kept(forced_route):
    case = ZOO["weight_decay_and_example_weights"]()
    with jax.enable_x64():
        params, batch = jax.tree.map(
            lambda x: x.astype(float) if x.dtype == "float32" else x, (case.params, case.batch)
        )
        rows = gradient_rows(case.loss, params, batch)
        gram = jax.jit(lambda: jaxdp.per_example_grad(case.loss)(params, batch).gram())()
        assert_close(gram, rows @ rows.T, 1e-13)


def test_mixed_precision_keeps_its_factors(forced_route):
    def half(w, x):
        return score((x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16)).astype(jnp.float32))

    assert jaxdp.explain(half, PARAMS["w"], BATCH).rows[0].route == forced_route
    assert_matches_brute_force(half, PARAMS["w"], BATCH, tolerance=1e-2)


def test_remat_still_recomputes():
    def tanh_count(wrap):
        function = wrap(lambda w, x: jnp.tanh(x @ w).sum())
        return (
            jax.jit(jaxdp.per_example_value_and_grad(function))
            .lower(PARAMS["w"], BATCH)
            .as_text()
            .count("tanh")
        )

    assert (tanh_count(lambda f: f), tanh_count(jax.checkpoint)) == (1, 2)


def test_side_effects_of_the_loss_survive():
    seen = []

    def logging(params, x):
        jax.debug.callback(seen.append, x[0, 0])
        return loss(params, x)

    jax.block_until_ready(jaxdp.per_example_grad(logging)(PARAMS, BATCH))
    jax.effects_barrier()
    assert sorted(map(float, seen)) == sorted(BATCH[:, 0, 0].tolist())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f(PARAMS, (BATCH, BATCH[:2])), "one row per example"),
        (lambda f: f(PARAMS, BATCH[:0]), "no rows"),
        (lambda f: f(PARAMS, BATCH, mask=np.ones(5, bool)), "mask has shape"),
        (lambda f: f({"w": 1}, BATCH), "no floating-point array"),
        (lambda f: f({"w": jnp.ones(2, complex)}, BATCH), "real and imaginary"),
        (lambda f: f(PARAMS, BATCH).scale(jnp.ones((6, 1))), "one per example"),
        (lambda f: jaxdp.as_per_example({"model": f(PARAMS, BATCH)}), "inside another pytree"),
        (lambda f: jaxdp.as_per_example({"w": jnp.ones((3, 2), int)}), "floating-point"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(jaxdp.InputError, match=message):
        call(jaxdp.per_example_grad(loss))
