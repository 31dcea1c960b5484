"""Reads a classifier back from the folder of its run, to serve as frozen features."""

import json
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from jaxdp.errors import InputError
from jaxdp.models import catalog
from jaxdp.models.features import Backbone

_WITH_HIDDEN_LAYERS = ("mlp", *catalog.IMAGE_MODELS)


def read_backbone(source: str, shape: tuple[int, ...]) -> tuple[Backbone, Any, int]:
    """The run's model up to its last layer, its weights, and the number of features, for inputs of `shape`."""
    folder = Path(os.path.expanduser(source))
    try:
        result = json.loads((folder / "result.json").read_bytes())
        version, settings, trained_on = result["format_version"], result["settings"], result["data"]["input_shape"]
        name, weights = settings["model"], safetensors.load_file(folder / "weights.safetensors")
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise InputError(f"features={source} is not a whole run ({error}). Name a folder that train wrote.") from error
    if version != 1:
        raise InputError(f"features={source} has format version {version}, and this jaxdp reads 1. Upgrade it.")
    if name not in _WITH_HIDDEN_LAYERS or settings.get("whiten") or settings.get("features"):
        raise InputError(
            f"features={source} has no layers that can be reused. "
            f"Train one of {', '.join(_WITH_HIDDEN_LAYERS)} on public data, without whitening or features."
        )
    if tuple(trained_on) != shape:
        raise InputError(f"features={source} takes shape {tuple(trained_on)}, not {shape}. Resize the inputs.")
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
