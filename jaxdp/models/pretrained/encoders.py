"""For each family of encoders: its module, from config.json, and its layout."""

from typing import Any

from jaxdp.models.encoder import Encoder, Patches, Tokens
from jaxdp.models.pretrained.layout import Config, Family, require


def _encoder(config: Config, dtype: Any, inputs: Tokens | Patches, **rest: Any) -> Encoder:
    require(
        config,
        hidden_act=("gelu",),
        position_embedding_type=("absolute",),
        is_decoder=(False,),
        tie_word_embeddings=(True,),
    )
    return Encoder(
        inputs,
        width=config["hidden_size"],
        layers=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        inner_width=config["intermediate_size"],
        norm_epsilon=config.get("layer_norm_eps", 1e-12),
        dropout=config.get("hidden_dropout_prob", 0),
        dtype=dtype,
        **rest,
    )


def _tokens(config: Config, usual_padding: int, segments: int) -> Tokens:
    return Tokens(
        config["vocab_size"],
        config["max_position_embeddings"],
        config.get("pad_token_id", usual_padding),
        segments=config.get("type_vocab_size", segments),
    )


def _bert(config: Config, dtype: Any) -> Encoder:
    return _encoder(config, dtype, _tokens(config, 0, 2), pooling="tanh")


def _roberta(config: Config, dtype: Any) -> Encoder:
    tokens = _tokens(config, 1, 2)
    return _encoder(config, dtype, tokens._replace(first_place=tokens.padding + 1), pooling="tanh")


def _distilbert(config: Config, dtype: Any) -> Encoder:
    require(config, activation=("gelu",))
    renamed = {
        "hidden_size": config["dim"],
        "num_hidden_layers": config["n_layers"],
        "num_attention_heads": config["n_heads"],
        "intermediate_size": config["hidden_dim"],
        "hidden_dropout_prob": config.get("dropout", 0.1),
    }
    return _encoder(renamed, dtype, _tokens(config, 0, 0), pooling="relu")


def _vit(config: Config, dtype: Any, pooling: str = "first", **rest: Any) -> Encoder:
    require(config, num_channels=(3,), qkv_bias=(True,), use_swiglu_ffn=(False,))
    patches = Patches(config["image_size"], config["patch_size"])
    return _encoder(config, dtype, patches, pooling=pooling, **rest)


def _dinov2(config: Config, dtype: Any) -> Encoder:
    inner_width = int(config["hidden_size"] * config.get("mlp_ratio", 4))
    config = {"layer_norm_eps": 1e-6, **config, "intermediate_size": inner_width}
    return _vit(config, dtype, "mean", has_gains=True)


_QKV = ("query", "key", "value")
_DENSE = {"out": "attention.output.dense", "up": "intermediate.dense", "down": "output.dense"}
_WORDS = {
    "tokens": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "segments": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
}
_BERT = Family(
    _bert,
    "bert",
    "encoder.layer",
    {name: f"attention.self.{name}" for name in _QKV}
    | _DENSE
    | {"attention_norm": "attention.output.LayerNorm", "mlp_norm": "output.LayerNorm"},
    _WORDS | {"hidden": "pooler.dense"},
    {
        "head": "classifier",
        "word_hidden": "cls.predictions.transform.dense",
        "word_norm": "cls.predictions.transform.LayerNorm",
        "word_bias": "cls.predictions.bias*",
    },
    class_name="Bert",
)
_ROBERTA = _BERT._replace(
    build=_roberta,
    prefix="roberta",
    heads={"hidden": "classifier.dense", "head": "classifier.out_proj"}
    | {"word_hidden": "lm_head.dense", "word_norm": "lm_head.layer_norm"}
    | {"word_bias": "lm_head.bias*"},
    class_name="Roberta",
)
_VIT = Family(
    _vit,
    "vit",
    "encoder.layer",
    {name: f"attention.attention.{name}" for name in _QKV}
    | _DENSE
    | {"attention_norm": "layernorm_before", "mlp_norm": "layernorm_after"},
    {"patches": "embeddings.patch_embeddings.projection", "first": "embeddings.cls_token*"}
    | {"positions": "embeddings.position_embeddings*", "norm": "layernorm"},
    {"head": "classifier"},
    class_name="ViT",
    loaded_as={name: f"attention.{name[0]}_proj" for name in (*_QKV, "out")}
    | {"blocks": "layers", "up": "mlp.fc1", "down": "mlp.fc2"},
)
ENCODERS = {
    "bert": _BERT,  # and MiniLM
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA._replace(class_name="XLMRoberta"),
    "distilbert": Family(
        _distilbert,
        "distilbert",
        "transformer.layer",
        {name: f"attention.{name[0]}_lin" for name in _QKV}
        | {"out": "attention.out_lin", "up": "ffn.lin1", "down": "ffn.lin2"}
        | {"attention_norm": "sa_layer_norm", "mlp_norm": "output_layer_norm"},
        _WORDS,
        {"hidden": "pre_classifier", "head": "classifier"}
        | {"word_hidden": "vocab_transform", "word_norm": "vocab_layer_norm"}
        | {"word_bias": "vocab_projector.bias*"},
        class_name="DistilBert",
    ),
    "vit": _VIT,
    "dinov2": _VIT._replace(
        build=_dinov2,
        prefix="dinov2",
        in_block={**_VIT.in_block, "up": "mlp.fc1", "down": "mlp.fc2"}
        | {"attention_norm": "norm1", "mlp_norm": "norm2"}
        | {"attention_gain": "layer_scale1.lambda1*", "mlp_gain": "layer_scale2.lambda1*"},
        class_name="Dinov2",
        loaded_as={**(_VIT.loaded_as or {}), "blocks": "encoder.layer"},
    ),
}
