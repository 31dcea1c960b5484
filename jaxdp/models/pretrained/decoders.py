"""For each family of language models: its module, from config.json, and its layout."""

from typing import Any

import numpy as np

from jaxdp.models.gpt import GPT
from jaxdp.models.llama import Dialect, Llama
from jaxdp.models.pretrained.layout import Config, Family, require


def _gpt2(config: Config, dtype: Any) -> GPT:
    require(
        config,
        activation_function=("gelu_new", "gelu_pytorch_tanh"),
        scale_attn_weights=(True,),
        scale_attn_by_inverse_layer_idx=(False,),
        add_cross_attention=(False,),
    )
    return GPT(
        vocabulary=config["vocab_size"],
        max_length=config["n_positions"],
        width=config["n_embd"],
        layers=config["n_layer"],
        heads=config["n_head"],
        inner_width=config.get("n_inner"),
        norm_epsilon=config.get("layer_norm_epsilon", 1e-5),
        tied=config.get("tie_word_embeddings", True),
        dtype=dtype,
        dropout=config.get("resid_pdrop", 0.1),
    )


def _llama(config: Config, dtype: Any, **dialect: Any) -> Llama:
    require(config, hidden_act=("silu",), use_bidirectional_attention=(None, False))
    width, heads = config["hidden_size"], config["num_attention_heads"]
    return Llama(
        vocabulary=config["vocab_size"],
        max_length=config["max_position_embeddings"],
        width=width,
        layers=config["num_hidden_layers"],
        heads=heads,
        key_heads=config.get("num_key_value_heads") or heads,
        inner_width=config["intermediate_size"],
        frequencies=_frequencies(config, config.get("head_dim") or width // heads),
        norm_epsilon=config.get("rms_norm_eps", 1e-6),
        attention_bias=config.get("attention_bias", False),
        mlp_bias=config.get("mlp_bias", False),
        tied=config.get("tie_word_embeddings", False),
        dtype=dtype,
        dialect=Dialect(**dialect),
    )


def _mistral(config: Config, dtype: Any) -> Llama:
    return _llama(config, dtype, **_windows(config, [True] * config["num_hidden_layers"]))


def _qwen2(config: Config, dtype: Any) -> Llama:
    return _llama(
        {**config, "attention_bias": True}, dtype, out_bias=False, **_qwens_windows(config)
    )


def _qwen3(config: Config, dtype: Any) -> Llama:
    return _llama({"head_dim": 128, **config}, dtype, norms_heads=True, **_qwens_windows(config))


def _gemma(config: Config, dtype: Any, **dialect: Any) -> Llama:
    # The first Gemmas say "gelu", and mean its approximation.
    require(
        config,
        hidden_act=("gelu_pytorch_tanh", "gelu"),
        hidden_activation=("gelu_pytorch_tanh", None),
    )
    config = {"head_dim": 256, "tie_word_embeddings": True, **config, "hidden_act": "silu"}
    scale = config["hidden_size"] ** 0.5
    return _llama(config, dtype, uses_gelu=True, token_scale=scale, **dialect)


def _gemma2(config: Config, dtype: Any, period: int = 2, **dialect: Any) -> Llama:
    """Every `period`-th layer sees the whole row."""
    windowed = [(n + 1) % period > 0 for n in range(config["num_hidden_layers"])]
    return _gemma(
        config,
        dtype,
        norms_outputs=True,
        query_scale=(config.get("head_dim", 256) / config.get("query_pre_attn_scalar", 256)) ** 0.5,
        score_cap=config.get("attn_logit_softcapping", 50.0),
        logit_cap=config.get("final_logit_softcapping", 30.0),
        **_windows(config, windowed),
        **dialect,
    )


def _gemma3(config: Config, dtype: Any) -> Llama:
    require(config, attn_logit_softcapping=(None,))
    ropes = config.get("rope_parameters") or {}
    local = {
        "rope_theta": config.get("rope_local_base_freq", 1e4),
        "rope_parameters": ropes.get("sliding_attention"),
    }
    usual = {"rope_theta": 1e6, "attn_logit_softcapping": None, "final_logit_softcapping": None}
    return _gemma2(
        {**usual, **config, "rope_parameters": ropes.get("full_attention")},
        dtype,
        config.get("sliding_window_pattern", 6),
        norms_heads=True,
        windowed_frequencies=_frequencies(local, config.get("head_dim", 256)),
    )


def _qwens_windows(config: Config) -> dict[str, Any]:
    if not config.get("use_sliding_window"):
        return {}
    first = config.get("max_window_layers", 28)
    return _windows(config, [n >= first for n in range(config["num_hidden_layers"])])


def _windows(config: Config, usually_windowed: list[bool]) -> dict[str, Any]:
    if (window := config.get("sliding_window", 4096)) is None:
        return {}
    listed = [kind == "sliding_attention" for kind in config.get("layer_types") or ()]
    return {"window": window, "windowed": tuple(listed or usually_windowed)}


def _frequencies(config: Config, head_size: int) -> tuple[float, ...]:
    rope = {
        "rope_theta": config.get("rope_theta", 1e4),
        **(config.get("rope_scaling") or config.get("rope_parameters") or {}),
    }
    rope.setdefault("rope_type", rope.get("type", "default"))
    require(rope, rope_type=("default", "linear", "llama3"), partial_rotary_factor=(1,))
    frequencies = rope["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
    if rope["rope_type"] == "linear":
        frequencies /= rope["factor"]
    if rope["rope_type"] == "llama3":
        # Pairs that turned few times over the first training's length are slowed, and fast ones are
        # kept.
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        frequencies *= np.interp(
            turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1]
        )
    return tuple(frequencies.tolist())


_LLAMA = Family(
    _llama,
    "model",
    "layers",
    {"RMSNorm_0": "input_layernorm", "RMSNorm_1": "post_attention_layernorm"}
    | {name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value", "out")}
    | {f"{name}_norm": f"self_attn.{name[0]}_norm" for name in ("query", "key")}
    | {name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    {"tokens": "embed_tokens", "RMSNorm_0": "norm"},
    {"head": "lm_head"},
)
_GEMMA2 = _LLAMA._replace(
    build=_gemma2,
    in_block={
        **_LLAMA.in_block,
        "out_norm": "post_attention_layernorm",
        "RMSNorm_1": "pre_feedforward_layernorm",
        "down_norm": "post_feedforward_layernorm",
    },
    norm_offset=1,
)
DECODERS = {
    "gpt2": Family(
        _gpt2,
        "transformer",
        "h",
        {"LayerNorm_0": "ln_1", "qkv": "attn.c_attn", "out": "attn.c_proj"}
        | {"LayerNorm_1": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj"},
        {"tokens": "wte", "positions": "wpe", "LayerNorm_0": "ln_f"},
        {"head": "lm_head"},
        transposed=False,
    ),
    "llama": _LLAMA,
    "mistral": _LLAMA._replace(build=_mistral),
    "qwen2": _LLAMA._replace(build=_qwen2),
    "qwen3": _LLAMA._replace(build=_qwen3),
    "gemma": _LLAMA._replace(build=_gemma, norm_offset=1),
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA2._replace(build=_gemma3),
}
