"""Reads a classifier back from the folder of its run, to serve as frozen features."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from jaxdp.errors import InputError
from jaxdp.models import catalog
from jaxdp.models.features import Backbone

_WITH_HIDDEN_LAYERS = ("mlp", *catalog.IMAGE_MODELS)


class _Saved(NamedTuple):
    settings: dict[str, Any]
    data: str
    shape: tuple[int, ...]
    weights: dict[str, np.ndarray]


def _read(source: str) -> _Saved:
    folder = Path(os.path.expanduser(source))
    try:
        result = json.loads((folder / "result.json").read_bytes())
        version, settings, shape = result["format_version"], result["settings"], tuple(result["data"]["input_shape"])
        saved = _Saved(settings, str(settings["data"]), shape, safetensors.load_file(folder / "weights.safetensors"))
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise InputError(f"features={source} is not a whole run ({error}). Name a folder that train wrote.") from error
    if version != 1:
        raise InputError(f"features={source} has format version {version!r}, and this jaxdp reads 1. Upgrade it.")
    return saved


def check_other_data(source: str, data: str) -> None:
    """The frozen layers are published with the head, and its ε does not cover what they learnt."""
    if len({os.path.realpath(os.path.expanduser(name)) for name in (_read(source).data, data)}) == 1:
        raise InputError(f"features={source} was trained on data={data}, so no ε would hold. Train it on public data.")


def read_backbone(source: str, shape: tuple[int, ...]) -> tuple[Backbone, Any, int]:
    """The run's model up to its last layer, its weights, and the number of features, for inputs of `shape`."""
    settings, _, trained_on, weights = _read(source)
    name = str(settings.get("model"))
    if name not in _WITH_HIDDEN_LAYERS or settings.get("whiten") or settings.get("features"):
        raise InputError(
            f"features={source} has no layers that can be reused. "
            f"Train one of {', '.join(_WITH_HIDDEN_LAYERS)} on public data, without whitening or features."
        )
    if trained_on != shape:
        raise InputError(f"features={source} takes shape {trained_on}, not {shape}. Resize the inputs.")
    params = traverse_util.unflatten_dict(weights, sep="/")
    last = max((layer for layer in params if layer.startswith("Dense_")), default="")
    width = len(params.get(last, {}).get("kernel", [0]))
    # With the identity for its last layer, the model's outputs are that layer's inputs.
    params[last] = {"kernel": np.eye(width, dtype=np.float32), "bias": np.zeros(width, np.float32)}
    model = catalog.build(name, shape, width, False)
    expected = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, *shape), np.float32))
    if jax.tree.map(np.shape, params) != jax.tree.map(lambda leaf: leaf.shape, expected):
        raise InputError(f"features={source} holds weights that do not fit its {name}. Copy the whole run again.")
    return Backbone(model), jax.device_put(params), width
