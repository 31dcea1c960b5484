"""Tiny random models in Hugging Face's format, and their logits in float64, from the architectures'
definitions.
"""

import json

import numpy as np
import tokenizers
from safetensors import numpy as safetensors
from scipy import special

WIDTH, HEADS, LAYERS, VOCABULARY, INNER = 16, 4, 2, 260, 24
COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
CONFIGS = {
    "gpt2": {
        "n_positions": 48,
        "n_embd": WIDTH,
        "n_layer": LAYERS,
        "n_head": HEADS,
        "n_inner": INNER,
    },
    "llama": {
        "max_position_embeddings": 48,
        "hidden_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "rope_theta": 100.0,
    }
    | {"num_attention_heads": HEADS, "num_key_value_heads": 2, "intermediate_size": INNER},
}


def _shapes(family):
    if family == "gpt2":
        dense = {
            "attn.c_attn": (WIDTH, 3 * WIDTH),
            "attn.c_proj": (WIDTH, WIDTH),
            "mlp.c_fc": (WIDTH, INNER),
        }
        block = dense | {"mlp.c_proj": (INNER, WIDTH), "ln_1": (WIDTH,), "ln_2": (WIDTH,)}
        layers = {
            f"h.{i}.{name}": shape for i in range(LAYERS) for name, shape in block.items()
        } | {"ln_f": (WIDTH,)}
        biases = {f"{name}.bias": shape[-1:] for name, shape in layers.items()}
        layers |= {"wte": (VOCABULARY, WIDTH), "wpe": (48, WIDTH)}
        return {f"{name}.weight": shape for name, shape in layers.items()} | biases
    block = {
        f"self_attn.{name}_proj": (WIDTH // (2 if name in "kv" else 1), WIDTH) for name in "qkvo"
    }
    block |= {
        "mlp.gate_proj": (INNER, WIDTH),
        "mlp.up_proj": (INNER, WIDTH),
        "mlp.down_proj": (WIDTH, INNER),
    }
    block |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    layers = {
        f"model.layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in block.items()
    }
    layers |= {
        "model.norm": (WIDTH,),
        "model.embed_tokens": (VOCABULARY, WIDTH),
        "lm_head": (VOCABULARY, WIDTH),
    }
    return {f"{name}.weight": shape for name, shape in layers.items()}


def write_tokenizer(folder):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: i for i, x in enumerate(["<end>", *alphabet])}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(folder / "tokenizer.json"))


def write_checkpoint(folder, family):
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    tensors = {
        name: np.float32(
            0.3 * random.normal(size=shape) + (len(shape) == 1 and name.endswith("weight"))
        )
        for name, shape in _shapes(family).items()
    }
    safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(
        json.dumps({"model_type": family} | COMMON | CONFIGS[family])
    )
    write_tokenizer(folder)
    return folder


def reference_logits(folder, tokens):
    tensors = safetensors.load_file(folder / "model.safetensors").items()
    weights = {
        name.removeprefix("transformer."): tensor.astype(np.float64) for name, tensor in tensors
    }
    return (_gpt2 if "wte.weight" in weights else _llama)(weights, np.asarray(tokens))


def _attend(queries, keys, values):
    """Each is (length, heads, size)."""
    scores = np.einsum("thd,shd->hts", queries, keys) / np.sqrt(keys.shape[-1])
    weights = special.softmax(np.where(np.tri(len(keys)), scores, -np.inf), axis=-1)
    return np.einsum("hts,shd->thd", weights, values).reshape(len(keys), -1)


def _gpt2(weights, tokens):
    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def dense(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: len(tokens)]
    for block in (f"h.{i}" for i in range(LAYERS)):
        packed = dense(norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn").reshape(
            len(x), 3, HEADS, -1
        )
        x = x + dense(_attend(*packed.swapaxes(0, 1)), f"{block}.attn.c_proj")
        y = dense(norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc")
        x = x + dense(
            y * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))) / 2, f"{block}.mlp.c_proj"
        )
    return norm(x, "ln_f") @ weights["wte.weight"].T


def _llama(weights, tokens):
    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * weights[f"{name}.weight"]

    def dense(x, name):
        return x @ weights[f"{name}.weight"].T

    def rotate(x):
        pairs = (x[..., :2] + 1j * x[..., 2:]) * np.exp(
            1j * np.arange(len(x))[:, None, None] * np.array([1, 0.1])
        )
        return np.concatenate([pairs.real, pairs.imag], axis=-1)

    x = weights["model.embed_tokens.weight"][tokens]
    for block in (f"model.layers.{i}" for i in range(LAYERS)):
        y = norm(x, f"{block}.input_layernorm")
        q, k, v = (
            dense(y, f"{block}.self_attn.{name}_proj").reshape(len(x), -1, 4) for name in "qkv"
        )
        x = x + dense(
            _attend(rotate(q), rotate(k).repeat(2, axis=1), v.repeat(2, axis=1)),
            f"{block}.self_attn.o_proj",
        )
        y = norm(x, f"{block}.post_attention_layernorm")
        gate = dense(y, f"{block}.mlp.gate_proj")
        x = x + dense(
            gate * special.expit(gate) * dense(y, f"{block}.mlp.up_proj"), f"{block}.mlp.down_proj"
        )
    return dense(norm(x, "model.norm"), "lm_head")
