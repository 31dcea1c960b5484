"""Small models that between them use every kind of weight.

Each names the leaves with no factors.
"""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.models.catalog import Model
from jaxdp.models.classifiers import CNN, MLP, DeepCNN, ResNet
from jaxdp.models.gpt import GPT

B = 5
ZOO = {}


class Case(NamedTuple):
    loss: object
    params: object
    batch: object
    dense: tuple = ()  # endings of the names of the leaves that fall back


def model(build):
    ZOO[build.__name__] = functools.cache(build)
    return build


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(size=shape) * 0.5, jnp.float32)


def tokens(high, *shape):
    return jnp.asarray(np.random.default_rng(shape).integers(high, size=shape))


def score(outputs):
    return jnp.sin(outputs + 0.3).sum()


def random_params(init, *inputs):
    """Random values for every leaf, so that no zero bias hides a mistake."""
    leaves, structure = jax.tree.flatten(jax.eval_shape(init, jax.random.key(0), *inputs))
    scales = [min(1, 3 / np.sqrt(np.prod(leaf.shape[:-1]))) for leaf in leaves]
    return structure.unflatten(normal(*x.shape, seed=i) * scales[i] for i, x in enumerate(leaves))


def layer(module, batch, dense=("bias",)):
    return Case(
        lambda params, x: score(module.apply(params, x)),
        random_params(module.init, batch[0]),
        batch,
        dense,
    )


def built_in(module, inputs, labels, dense=("bias", "scale")):
    built = Model(module)
    return Case(built.loss, random_params(built.init, inputs[0]), (inputs, labels), dense)


@model
def mlp():
    return built_in(MLP(3, widths=(7, 6)), normal(B, 4), tokens(3, B))


@model
def cnn():
    return built_in(CNN(3), normal(B, 17, 16, 1), tokens(3, B))


@model
def deep_cnn():
    return built_in(DeepCNN(3, widths=(3,)), normal(B, 5, 4, 2), tokens(3, B))


@model
def resnet():
    return built_in(ResNet(3, widths=(2, 4)), normal(B, 4, 4, 1), tokens(3, B))


@model
def tied_gpt_with_padding():
    labels = tokens(11, B, 6).at[1, 3:].set(-1).at[2].set(-1)
    return built_in(GPT(11, 9, width=8, layers=1, heads=2), tokens(11, B, 6)[::-1], labels)


@model
def sequence_with_bias_and_norm():
    return layer(
        nn.Sequential([nn.Dense(5), nn.LayerNorm(), nn.Dense(3)]),
        normal(B, 6, 4),
        ("bias", "scale"),
    )


@model
def attention():
    return layer(
        nn.MultiHeadDotProductAttention(2, qkv_features=6, use_bias=False), normal(B, 4, 5)
    )


@model
def conv_1d_causal_dilated():
    return layer(nn.Conv(3, (3,), kernel_dilation=2, padding="CAUSAL"), normal(B, 9, 2))


@model
def conv_3d_strided():
    return layer(nn.Conv(2, (2, 3, 1), strides=(1, 2, 3)), normal(B, 3, 5, 7, 2))


@model
def conv_over_several_views():
    return layer(nn.Conv(3, (2, 2), strides=3, padding="VALID"), normal(B, 2, 7, 6, 2))


@model
def conv_transposed():
    return layer(nn.ConvTranspose(2, (3, 2), strides=(2, 2)), normal(B, 3, 3, 2))


@model
def conv_grouped():
    return layer(nn.Conv(4, (2, 2), feature_group_count=2), normal(B, 4, 4, 6))


@model
def conv_depthwise():
    return layer(nn.Conv(3, (3, 2), strides=(2, 1), feature_group_count=3), normal(B, 2, 5, 4, 3))


@model
def conv_transposed_with_a_flipped_kernel():
    def loss(w, x):
        return score(
            lax.conv_transpose(
                x[None], w, (2, 3), "SAME", rhs_dilation=(2, 1), transpose_kernel=True
            )
        )

    return Case(loss, normal(3, 2, 4, 2), normal(B, 3, 4, 2))


@model
def concatenated_weights():
    def loss(p, x):
        return score(x @ jnp.concatenate([p["a"], p["b"][::-1]], 1)) + score(
            jnp.concatenate([p["a"].T, p["c"]]) @ x.T
        )

    return Case(loss, {"a": normal(4, 2), "b": normal(4, 3), "c": normal(1, 4)}, normal(B, 3, 4))


@model
def conv_channels_first_reused():
    def loss(w, x):
        hidden = jnp.tanh(lax.conv(x[None], w, (1, 1), "SAME"))
        return score(lax.conv_general_dilated(hidden, w, (2, 1), [(-1, 2), (0, 0)]))

    return Case(loss, normal(3, 3, 2, 3), normal(B, 3, 5, 6))


@model
def conv_learned_input():
    return Case(
        lambda w, x: score(lax.conv(w, x, (2,), "SAME")), normal(1, 2, 6), normal(B, 3, 2, 2)
    )


@model
def experts_einsum():
    return Case(
        lambda w, x: score(jnp.einsum("ted,dfe->tef", x, w)), normal(4, 5, 3), normal(B, 2, 3, 4)
    )


@model
def tied_autoencoder():
    return Case(lambda w, x: score(jnp.tanh(x @ w) @ w.T), normal(6, 4), normal(B, 6))


@model
def layer_used_three_times():
    return Case(
        lambda w, x: score(jnp.tanh(jnp.tanh(x @ w)[:2] @ w)[0] @ w), normal(4, 4), normal(B, 3, 4)
    )


@model
def weight_decay_and_example_weights():
    def loss(p, example):
        x, ids, importance = example
        decay = sum(jnp.sum(jnp.square(leaf)) for leaf in p.values())
        return (
            importance * (score((x + p["table"][ids]) @ p["w"].T) + 0.1 * decay)
            + jnp.abs(p["w"]).sum()
        )

    params = {"w": normal(3, 4), "table": normal(7, 4), "only_decayed": normal(2, 2)}
    return Case(loss, params, (normal(B, 2, 4), tokens(7, B, 2), normal(B)))


@model
def lora():
    frozen = normal(6, 5)
    params = {"a": normal(6, 2), "b": normal(2, 5)}
    return Case(
        lambda p, x: score(x @ frozen + 4.0 * (x @ p["a"]) @ p["b"]), params, normal(B, 3, 6)
    )


@model
def lora_merged():
    frozen = normal(6, 5)
    params = {"a": normal(6, 2), "b": normal(2, 5)}
    return Case(lambda p, x: score(x @ (frozen + p["a"] @ p["b"] / 2)), params, normal(B, 3, 6))


@model
def scaled_negated_and_reshaped():
    def loss(w, x):
        return score(
            x @ (-w.reshape(2, 3, 4).transpose(1, 0, 2).reshape(6, 4) / jnp.linalg.norm(x))
        )

    return Case(loss, normal(24), normal(B, 2, 6))


@model
def repeated_and_out_of_range_ids():
    def loss(p, ids):
        filled = jnp.take(p["fill"], ids, axis=0, fill_value=0.0)
        return score(
            filled * jnp.take(p["clip"], ids, axis=0, mode="clip")
            + p["plain"][ids]
            + p["vector"][ids, None]
        )

    params = {name: normal(4, 3, seed=seed) for seed, name in enumerate(("fill", "clip", "plain"))}
    return Case(loss, params | {"vector": normal(4)}, tokens(8, B, 7) - 2)


@model
def lookups_by_scalar_column_and_pair():
    def loss(p, ids):
        window = lax.dynamic_slice_in_dim(p["window"], ids[1], 2).sum(0)
        return score(
            p["row"][ids[0]] * p["column"][:, ids].sum(1)
            + p["pair"][ids, ids[::-1]].sum(0) * window
        )

    params = {
        "row": normal(5, 3),
        "column": normal(3, 5),
        "pair": normal(5, 5, 3),
        "window": normal(4, 3),
    }
    return Case(loss, params, tokens(5, B, 3))


@model
def recommender():
    return Case(lambda w, ids: score(w[ids[:2]] @ w[ids[2:]].T), normal(6, 3), tokens(6, B, 5))


@jax.custom_vjp
def _doubling_matmul(x, w):
    return x @ w


_doubling_matmul.defvjp(
    lambda x, w: (x @ w, (x, w)), lambda s, g: (g @ s[1].T, 2 * _doubling_matmul(s[0].T, g))
)


@jax.custom_jvp
def _tripling_matmul(x, w):
    return x @ w


_tripling_matmul.defjvp(lambda p, t: (p[0] @ p[1], t[0] @ p[1] + 3 * p[0] @ t[1]))


@model
def custom_derivatives():
    params = {"first": normal(4, 3), "second": normal(3, 2)}
    return Case(
        lambda p, x: score(_doubling_matmul(_tripling_matmul(x, p["first"]), p["second"])),
        params,
        normal(B, 2, 4),
    )


@model
def nested_jit_and_remat():
    block = jax.jit(
        jax.checkpoint(lambda w, x: jax.nn.silu(jax.jit(jnp.matmul)(x, w)) + 0.01 * jnp.sum(w**2))
    )
    params = [normal(4, 4), normal(4, 4, seed=1)]
    return Case(
        lambda p, x: score(block(p[0], block(p[1], block(p[0], x)))), params, normal(B, 3, 4)
    )


@model
def remat_with_weight_decay():
    loss = jax.checkpoint(lambda w, x: score(jnp.tanh(x @ w)) + jnp.sum(w**2))
    return Case(loss, normal(4, 3), normal(B, 2, 4))


@model
def scanned_layers():
    def loss(p, x):
        return score(lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x @ p["input"], p["stack"])[0])

    return Case(loss, {"input": normal(3, 4), "stack": normal(2, 4, 4)}, normal(B, 3))


@model
def scanned_with_remat_decay_and_two_passes():
    @jax.checkpoint
    def block(h, layer):
        return jnp.tanh(h @ (layer["w"] / h.sum()) + layer["bias"]) @ layer["w"].T + layer["table"][
            jnp.arange(2)
        ], None

    def loss(p, x):
        once = lax.scan(block, jnp.abs(x) + 1, p)[0]
        return score(
            lax.scan(block, jnp.abs(once) + 1, p, reverse=True, unroll=2)[0]
        ) + 0.1 * jnp.sum(p["w"] ** 2)

    return Case(
        loss,
        {"w": normal(3, 4, 5), "bias": normal(3, 5), "table": normal(3, 6, 4)},
        normal(B, 2, 4),
        ("bias",),
    )


@model
def scanned_layers_scaled_before_the_scan():
    def loss(stack, x):
        return score(lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, -0.5 * stack)[0])

    return Case(loss, normal(3, 4, 4), normal(B, 2, 4))


@model
def scanned_convolutions_stacked_on_the_last_axis():
    def block(h, w):
        return jnp.tanh(lax.conv(h, w, (1,), "SAME")), None

    return Case(
        lambda w, x: score(lax.scan(block, x, jnp.moveaxis(w, -1, 0))[0]),
        normal(2, 2, 3, 4),
        normal(B, 1, 2, 5),
    )


@model
def two_layer_lstm():
    cells = nn.OptimizedLSTMCell(3), nn.GRUCell(2)
    return layer(nn.Sequential([nn.RNN(cell) for cell in cells]), normal(B, 4, 2))


@model
def recurrence_with_lookups_and_a_convolution():
    def loss(p, ids):
        def step(h, token):
            h = lax.conv(h[None], p["kernel"], (1,), "SAME")[0] + p["table"][token]
            return jnp.tanh(h), h[0]

        return score(lax.scan(step, p["start"], ids)[1] @ p["table"].T)

    params = {"kernel": normal(2, 2, 3), "table": normal(5, 4), "start": normal(2, 4)}
    return Case(loss, params, tokens(5, B, 3), ("start",))


@model
def scans_within_scans():
    def layers(h, stack):
        return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), h, stack)[0], None

    def steps(xs, w):
        return lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, xs[0], xs)[1], None

    def loss(p, xs):
        xs = lax.scan(steps, xs, p["recurrent"])[0]
        h = lax.scan(lambda h, x: layers(h + x, p["shared"]), xs[0], xs)[0]
        return score(lax.scan(layers, h, p["nested"])[0])

    params = {"recurrent": normal(2, 3, 3), "shared": normal(4, 3, 3), "nested": normal(2, 3, 3, 3)}
    return Case(loss, params, normal(B, 4, 3))


@model
def scans_that_do_more_than_add_products():
    def loss(p, x):
        def step(carry, w):
            h, fading = carry
            return (jnp.tanh(h @ fading + h @ w) + jnp.sum(w**2), 0.5 * fading), None

        return score(lax.scan(step, (x, p["fading"]), p["decayed"])[0][0])

    return Case(
        loss,
        {"fading": normal(3, 3), "decayed": normal(2, 3, 3)},
        normal(B, 3),
        ("fading", "decayed"),
    )


@model
def branches():
    def loss(p, x):
        return score(lax.cond(x[0] > 0, lambda: x @ p["inside"], lambda: x[:2] * 2) @ p["outside"])

    return Case(loss, {"inside": normal(3, 2), "outside": normal(2, 2)}, normal(B, 3))


@model
def branches_that_are_not_finite_when_not_taken():
    def layer(x, w):
        branches = [lambda: jnp.log(x**2 + 1) @ w[0] / x[0], lambda: x @ w[1], lambda: x @ w[0].T]
        return jnp.tanh(lax.switch((x[0] > 0) + (x[1] > 0).astype(int), branches)), None

    def loss(p, x):
        return score(lax.scan(layer, x, (p["first"], p["second"]))[0])

    params = {"first": normal(2, 3, 3), "second": normal(2, 3, 3, seed=1)}
    return Case(
        loss,
        params,
        jnp.array([[-1, -0.5, 1], [1, -1, 0.2], [0.4, 0.7, 1], [0, 1, 1], [-0.3, 0.2, -1]]),
    )


@model
def a_branch_that_normalises_its_weight():
    def loss(w, x):
        return score(
            lax.cond(
                x[0] > 0,
                lambda: x @ (w["normed"] / jnp.linalg.norm(w["normed"], axis=0)),
                lambda: x,
            )
        )

    return Case(loss, {"normed": normal(3, 3)}, normal(B, 3), ("normed",))


@model
def normalised_unused_and_scalar_weights():
    def loss(p, x):
        return (
            score(x @ (p["normed"] / jnp.linalg.norm(p["normed"], axis=0)) * p["gain"])
            + p["empty"].sum()
        )

    params = {
        "normed": normal(3, 2),
        "unused": normal(2, 2),
        "gain": jnp.float32(1.5),
        "empty": jnp.zeros((0, 2)),
    }
    return Case(loss, params, normal(B, 3), ("gain", "empty"))


@model
def standardised_convolutions():
    return built_in(
        ResNet(3, widths=(4,), groups=2, standardized=True), normal(B, 4, 4, 2), tokens(3, B)
    )


@model
def pruned_and_spectrally_normalised_weights():
    keep, left, right = normal(4, 3) > 0, normal(3, seed=1), normal(2, seed=2)

    def loss(p, x):
        return score(
            jnp.tanh(x @ jnp.where(keep, p["pruned"], 0))
            @ (p["spectral"] / (left @ p["spectral"] @ right))
        )

    return Case(loss, {"pruned": normal(4, 3), "spectral": normal(3, 2)}, normal(B, 2, 4))


@model
def two_ways_of_splitting_one_weight():
    return Case(
        lambda w, x: score(x @ w) * score(x[:2] @ w.reshape(2, 6)),
        normal(3, 4),
        normal(B, 3),
        ("params",),
    )


@model
def unrolled_recurrence():
    def loss(p, ids):
        h = jnp.zeros(3)
        for step in range(6):
            h = jnp.tanh(h @ p["recurrent"] / (step + 1) + p["table"][ids[step]])
        return score(h)

    return Case(loss, {"recurrent": normal(3, 3), "table": normal(4, 3)}, tokens(4, B, 6))


@model
def very_wide_layer():
    return Case(lambda w, x: score(x @ w / 30), normal(1100, 3), normal(B, 2, 1100))
