"""The models that take rows of any shape, and the user's own."""

from typing import Any

from jaxdp.errors import InputError
from jaxdp.models import classifiers
from jaxdp.models.custom import load_custom
from jaxdp.models.model import Model
from jaxdp.models.spec import ModelSpec, Recipe, Request


def _linear(request: Request) -> Model:
    return Model(
        classifiers.Linear(request.num_classes, len(request.shape)), compute_dtype=request.dtype
    )


def _mlp(request: Request) -> Model:
    return Model(
        classifiers.MLP(request.num_classes, len(request.shape)), compute_dtype=request.dtype
    )


def _custom(request: Request) -> Model:
    takes_tokens = request.task.label_kind == "tokens"
    module: Any = load_custom(request.name, request.shape, request.num_classes, takes_tokens)
    return Model(module, compute_dtype=request.dtype)


def _no_predictor(request: Request) -> Model:
    raise InputError(
        f"--model={request.name} makes samples, and classifies nothing. "
        "Use it in train, or with --canaries=gradient."
    )


_GAN_RECIPE = Recipe(512, 60, "adam", 3e-3)

LINEAR = ModelSpec(_linear, Recipe(2048, 40, "sgd", 4.0), takes_tables=True)
MLP = ModelSpec(_mlp, Recipe(2048, 40, "sgd", 2.0), takes_tables=True, has_hidden_layers=True)
CUSTOM = ModelSpec(
    _custom, Recipe(1024, 20, "adam", 1e-2), "anything", takes_tables=True, runs_user_code=True
)
GAN = ModelSpec(_no_predictor, _GAN_RECIPE, "anything", _GAN_RECIPE, max_norm=1.0, generates=True)
