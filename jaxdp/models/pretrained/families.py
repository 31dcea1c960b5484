"""For each family of models: its module, from config.json, and its tensors' names in
transformers.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxdp.errors import InputError
from jaxdp.models.gpt import GPT
from jaxdp.models.llama import Llama

Config = Mapping[str, Any]


class Family(NamedTuple):
    build: Callable[[Config, Any], GPT | Llama]
    prefix: str  # which a file may leave out
    blocks: str
    in_block: Mapping[str, str]
    outside: Mapping[str, str]
    transposed: bool  # whether a dense layer is stored as (outputs, inputs)

    def layer_name(self, layer: tuple[str, ...]) -> str:
        if not layer[0].startswith("Block_"):
            return f"{self.prefix}.{self.outside[layer[0]]}"
        return ".".join(
            [self.prefix, self.blocks, layer[0].removeprefix("Block_"), self.in_block[layer[1]]]
        )

    def tensor_name(self, path: tuple[str, ...]) -> str:
        if path == ("head",):
            return "lm_head.weight"
        return f"{self.layer_name(path)}.{'bias' if path[-1] == 'bias' else 'weight'}"

    def orient(self, path: tuple[str, ...], tensor: Any) -> Any:
        """From the file's layout to flax's, or back."""
        return tensor.T if self.transposed and path[-1] == "kernel" else tensor


def _require(config: Config, **supported: tuple[Any, ...]) -> None:
    """Each setting's first supported value is also its default."""
    for name, values in supported.items():
        if config.get(name, values[0]) not in values:
            raise InputError(
                f"This model's {name} is {config[name]!r}. Use one where it is {values[0]!r}."
            )


def _gpt2(config: Config, dtype: Any) -> GPT:
    _require(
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
    )


def _llama(config: Config, dtype: Any) -> Llama:
    _require(config, hidden_act=("silu",))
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
    )


def _frequencies(config: Config, head_size: int) -> tuple[float, ...]:
    rope = {
        "rope_theta": config.get("rope_theta", 1e4),
        **(config.get("rope_scaling") or config.get("rope_parameters") or {}),
    }
    rope.setdefault("rope_type", rope.get("type", "default"))
    _require(rope, rope_type=("default", "linear", "llama3"), partial_rotary_factor=(1,))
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


DTYPES = {"float32": None, "bfloat16": jnp.bfloat16}
FAMILIES = {
    "gpt2": Family(
        _gpt2,
        "transformer",
        "h",
        {"LayerNorm_0": "ln_1", "qkv": "attn.c_attn", "out": "attn.c_proj"}
        | {"LayerNorm_1": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj"},
        {"tokens": "wte", "positions": "wpe", "LayerNorm_0": "ln_f"},
        transposed=False,
    ),
    "llama": Family(
        _llama,
        "model",
        "layers",
        {"RMSNorm_0": "input_layernorm", "RMSNorm_1": "post_attention_layernorm"}
        | {name: f"self_attn.{name[0]}_proj" for name in ("query", "key", "value", "out")}
        | {name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
        {"tokens": "embed_tokens", "RMSNorm_0": "norm"},
        transposed=True,
    ),
}


def from_config(config: dict[str, Any], dtype: str = "float32") -> Any:
    """Makes a published architecture with no weights, such as to work out its memory.

    Args:
        config: the content of its config.json, for a GPT-2 or a Llama.
        dtype: as for `load_language_model`.

    Returns:
        A flax module.

    Example:
        >>> sizes = {"vocab_size": 9, "n_positions": 8, "n_embd": 8, "n_layer": 3, "n_head": 1}
        >>> from_config({"model_type": "gpt2", **sizes}).layers
        3
    """
    return FAMILIES[config["model_type"]].build(config, DTYPES[dtype])
