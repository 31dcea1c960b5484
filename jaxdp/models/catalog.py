"""The models that `--model` names, fitted to the shape of the data."""

import functools
from typing import Any

from jaxdp.errors import InputError
from jaxdp.models.classifiers import CNN, MLP, DeepCNN, Linear, NormCNN, ResNet, ResNet18, WideResNet, WideResNet40
from jaxdp.models.custom import load_custom
from jaxdp.models.features import OnFeatures, Scattering
from jaxdp.models.gpt import GPT
from jaxdp.models.lstm import LSTM
from jaxdp.models.model import Model
from jaxdp.models.pretrained import files
from jaxdp.models.pretrained.load import DTYPES, load_language_model
from jaxdp.models.scattering import LEAST_SIDE, scattered_shape
from jaxdp.models.tokenizer import BYTES, Record, Tokenizer, commonest_words
from jaxdp.user_code import names_code

# Each image model, with the shortest side that it accepts.
IMAGE_MODELS = {
    "cnn": (CNN, 16),
    "norm_cnn": (NormCNN, 16),
    "deep_cnn": (DeepCNN, 8),
    "resnet": (ResNet, 2),
    "resnet18": (ResNet18, 8),
    "wide_resnet": (WideResNet, 4),
    "wide_resnet40": (WideResNet40, 4),
}
WORD_MODELS = ("lstm", "tied_lstm")
NAMES = ("linear", "mlp", *IMAGE_MODELS, "scatternet", *WORD_MODELS, "gpt")


def tokenizer_for(name: str | None, public: list[Record]) -> Tokenizer:
    if name in WORD_MODELS:
        return commonest_words(public)
    pretrained = name is not None and name.startswith("hf:")
    return files.read_tokenizer(files.locate(str(name)[3:], weights=False)) if pretrained else BYTES


def build(
    name: str,
    shape: tuple[int, ...],
    num_classes: int,
    is_text: bool,
    lora_rank: int | None = None,
    dtype: str = "float32",
    scan: bool = False,
    remat: bool = False,
) -> Model:
    """The named model, for examples of `shape`."""
    if name == "gan":
        raise InputError("model=gan makes samples, and classifies nothing. Use it in train, or with canaries=gradient.")
    if name not in NAMES and not name.startswith("hf:") and not names_code(name):
        raise InputError(f"model={name} is unknown. Use one of: {', '.join(NAMES)}, hf:NAME or FILE.py:FUNCTION.")
    is_large = name == "gpt" or name.startswith("hf:")
    if (is_large or name in WORD_MODELS) and not is_text:
        raise InputError(f"model={name} needs text, or rows of tokens with the next as labels. Use model=mlp.")
    if name == "gpt":
        return Model(GPT(num_classes, shape[0], dtype=DTYPES[dtype], scan=scan, remat=remat))
    if is_large:
        model = load_language_model(name[3:], lora_rank=lora_rank, dtype=dtype, scan=scan, remat=remat)
        return _fitting(model, shape[0], num_classes)
    if is_text and name not in WORD_MODELS and not names_code(name):
        raise InputError(f"model={name} needs one label per row, and this data has one per token. Use model=gpt.")
    if scan or remat:
        raise InputError(f"model={name} has no stack of like layers to scan or recompute. Drop the flag.")
    wrapped = functools.partial(Model, compute_dtype=DTYPES[dtype])
    if names_code(name):
        module: Any = load_custom(name, shape, num_classes, is_text)
        return wrapped(module)
    if name in WORD_MODELS:
        return wrapped(LSTM(num_classes, tied=name == "tied_lstm"))
    if name in ("linear", "mlp"):
        return wrapped((Linear if name == "linear" else MLP)(num_classes, len(shape)))
    module, side = IMAGE_MODELS.get(name, (Linear, LEAST_SIDE))
    if len(shape) not in (2, 3) or min(shape[:2]) < side:
        raise InputError(
            f"model={name} needs images of at least {side}×{side}, as (height, width[, channels]), "
            f"and these examples have shape {shape}. Use model=mlp."
        )
    if name == "scatternet":
        return OnFeatures.of(wrapped(Linear(num_classes, 3)), Scattering(len(shape) == 2), scattered_shape(shape))
    return wrapped(module(num_classes), adds_channel=len(shape) == 2)


def _fitting(model: Model, length: int, vocabulary: int) -> Model:
    module: Any = model.module
    if length > module.max_length:
        raise InputError(f"Rows of {length:,} tokens are too long for this model. Use max_length={module.max_length}.")
    if vocabulary > module.vocabulary:
        raise InputError(f"The data holds tokens past the model's {module.vocabulary:,}. Use the model's tokenizer.")
    return model
