import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors import numpy as safetensors
from scipy import special

import jaxdp
from tests.models.checkpoints import reference_logits, write_checkpoint

KEY, TOKENS = jax.random.key(0), np.random.default_rng(0).integers(257, size=(3, 12))


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def folder(request, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp(request.param), request.param)


def tuned(model):
    random = np.random.default_rng(1)
    return jax.tree.map(
        lambda leaf: np.float32(leaf + 0.1 * random.normal(size=leaf.shape)), model.init(KEY)
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.3)])
def test_logits_match_the_definition(folder, dtype, tolerance):
    model = jaxdp.load_language_model(folder, dtype=dtype)
    logits = jax.jit(model.logits)(model.init(KEY), TOKENS)
    assert logits.dtype == jnp.float32
    assert (
        tolerance / 1000
        < np.abs(logits - np.array([reference_logits(folder, row) for row in TOKENS])).max()
        < tolerance
    )


@pytest.mark.parametrize("rank", [None, 2])
def test_an_export_holds_the_tuned_model(folder, rank, tmp_path):
    model = jaxdp.load_language_model(folder, lora_rank=rank)
    logits, params = jax.jit(model.logits), tuned(model)
    model.export(tmp_path, params)
    for weights, source in (model.init(KEY), folder), (params, tmp_path / "model"):
        np.testing.assert_allclose(
            logits(weights, TOKENS[0], *model.frozen),
            reference_logits(source, TOKENS[0]),
            atol=1e-4,
        )
    assert jaxdp.load_language_model(tmp_path / "model").module == model.module
    assert (tmp_path / "adapter").exists() == bool(rank)
    with pytest.raises(jaxdp.InputError, match="never overwritten"):
        model.export(tmp_path, params)


@pytest.mark.parametrize(("rank", "dtype"), [(None, "float32"), (2, "float32"), (None, "bfloat16")])
def test_every_matrix_has_factors_and_exact_norms(folder, rank, dtype):
    model = jaxdp.load_language_model(folder, lora_rank=rank, dtype=dtype)
    params, batch = (
        tuned(model),
        model.tokenizer.rows(["abc", ("a", "bcdefgh"), ("a long prompt", "x")], 6)[:2],
    )
    rows = jaxdp.explain(model.loss, params, batch, *model.frozen).rows
    assert [row.route != "dense" for row in rows] == [
        leaf.ndim == 2 for leaf in jax.tree.leaves(params)
    ]
    if dtype == "float32":
        found = jax.jit(
            lambda: jaxdp.per_example_grad(model.loss)(params, batch, *model.frozen).norms()
        )()
        gradient = jax.jit(
            lambda example: optax.tree.norm(jax.grad(model.loss)(params, example, *model.frozen))
        )
        np.testing.assert_allclose(
            found, [gradient(example) for example in zip(*batch, strict=True)], rtol=1e-4
        )
        assert found[2] == 0


@pytest.mark.parametrize("rank", [None, 2])
def test_scanned_layers_predict_generate_and_export_as_the_definition_does(folder, rank, tmp_path):
    model = jaxdp.load_language_model(folder, lora_rank=rank, scan=True, remat=True)
    params, prompt = tuned(model), TOKENS[0, :4].tolist()
    model.export(tmp_path, params)
    found = model.complete(params, [prompt], 3)[0].tolist()
    expected = reference_logits(tmp_path / "model", prompt + found)
    np.testing.assert_allclose(
        jax.jit(model.logits)(params, np.array(prompt + found), *model.frozen), expected, atol=1e-4
    )
    assert found == expected[3:-1].argmax(axis=-1).tolist()
    rows = jaxdp.explain(model.loss, params, (TOKENS, TOKENS), *model.frozen).rows
    assert all(
        row.route != "dense"
        for row, leaf in zip(rows, jax.tree.leaves(params), strict=True)
        if leaf.ndim == 3
    )


def test_the_cache_gives_what_recomputing_gives(folder):
    model, prompts = (
        jaxdp.load_language_model(folder),
        [TOKENS[0, :3].tolist(), TOKENS[1].tolist(), [5]],
    )
    for prompt, found in zip(prompts, model.complete(model.init(KEY), prompts, 9), strict=True):
        expected = reference_logits(folder, [*prompt, *found[:-1]])[len(prompt) - 1 :].argmax(
            axis=-1
        )
        np.testing.assert_array_equal(found, expected)
    with pytest.raises(jaxdp.InputError, match="limit of 48"):
        model.generate(model.init(KEY), ["ten tokens"], 40)


def test_samples_follow_the_temperature(folder):
    model = jaxdp.load_language_model(folder)
    drawn = model.complete(model.init(KEY), [[5]] * 2000, 1, temperature=0.5, key=KEY)
    chances = special.softmax(2 * reference_logits(folder, [5])[0])
    assert np.abs(np.bincount(drawn[:, 0], minlength=len(chances)) / 2000 - chances).max() < 0.04


def test_a_control_token_in_a_record_stays_text(folder):
    tokenizer = jaxdp.load_language_model(folder).tokenizer
    assert tokenizer.end not in tokenizer.encode("a<end>é")
    assert tokenizer.decode(tokenizer.encode("a<end>é")) == "a<end>é"


def test_bfloat16_shards_load(tmp_path):
    whole = jaxdp.load_language_model(write_checkpoint(tmp_path, "gpt2")).init(KEY)
    tensors = safetensors.load_file(tmp_path / "model.safetensors")
    places = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        safetensors.save_file(
            {n: t.astype(jnp.bfloat16) for n, t in tensors.items() if places[n] == file},
            tmp_path / file,
        )
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (tmp_path / "model.safetensors").unlink()
    expected = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16).astype(jnp.float32), whole)
    jax.tree.map(
        np.testing.assert_array_equal, jaxdp.load_language_model(tmp_path).init(KEY), expected
    )


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"model_type": "bert"}, "types: gpt2, llama"),
        ("config.json", {"activation_function": "relu"}, "activation_function"),
        ("config.json", {"n_layer": 3}, r"lacks the tensor transformer\.h\.2"),
        ("config.json", {"n_layer": 1}, "a layer that its config.json lacks"),
        ("config.json", {"n_head": None}, "wrong one"),
        ("config.json", {"eos_token_id": None}, "eos_token_id"),
        ("model.safetensors", "cut", "truncated"),
        ("tokenizer.json", "cut", "truncated"),
        ("model.safetensors", "remove", "is missing"),
    ],
)
def test_a_folder_that_cannot_be_used_is_refused(tmp_path, file, change, message):
    path = write_checkpoint(tmp_path, "gpt2") / file
    if change == "remove":
        path.unlink()
    else:
        content = path.read_bytes()
        path.write_bytes(
            content[:-99] if change == "cut" else json.dumps(json.loads(content) | change).encode()
        )
    with pytest.raises(jaxdp.InputError, match=message):
        jaxdp.load_language_model(tmp_path)
