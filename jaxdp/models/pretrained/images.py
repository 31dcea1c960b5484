"""Reads how a pretrained model of images prepares them, and fits it to another resolution."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from jaxdp.errors import InputError, require_count, spelt
from jaxdp.models.encoder import Patches
from jaxdp.models.pretrained import files
from jaxdp.models.pretrained.layout import require

PROCESSOR = "preprocessor_config.json"
_RESAMPLINGS = {2: "linear", 3: "cubic"}  # by Pillow's numbers
_MOST_SIDE = 1024


def read_patches(folder: Path, stored: Patches, resolution: int | None) -> Patches:
    config = files.read_if_there(folder, PROCESSOR)
    require(config, resample=(*_RESAMPLINGS,), do_rescale=(True,), do_normalize=(True,))
    side, shorter_side = _side(config.get("size", stored.side)), None
    if config.get("do_center_crop"):
        side, shorter_side = _side(config["crop_size"]), side
    if resolution is not None:
        require_count(1, resolution=resolution)
        if resolution % stored.patch or resolution > _MOST_SIDE:
            raise InputError(
                f"{spelt('resolution')}={resolution} does not suit this model. "
                f"Use a multiple of {stored.patch}, up to {_MOST_SIDE:,}."
            )
        side, shorter_side = resolution, shorter_side and round(shorter_side * resolution / side)
    return Patches(
        side,
        stored.patch,
        shorter_side,
        _RESAMPLINGS[config.get("resample", 2)],
        tuple(config.get("image_mean", stored.mean)),
        tuple(config.get("image_std", stored.spread)),
    )


def processor_config(folder: Path, patches: Patches) -> dict[str, Any]:
    """The source's, at this resolution."""
    config = files.read_if_there(folder, PROCESSOR)
    square = {"height": patches.side, "width": patches.side}
    if patches.shorter_side:
        return config | {"size": {"shortest_edge": patches.shorter_side}, "crop_size": square}
    return config | {"size": square}


def resized_positions(positions: np.ndarray, count: int) -> np.ndarray:
    """For a grid of `count` patches a side, by PyTorch's bicubic rule, as transformers does it."""
    old = math.isqrt(len(positions) - 1)
    if old == count:
        return positions
    centres = (np.arange(count) + 0.5) * old / count - 0.5
    taps = np.floor(centres)[:, None] + np.arange(-1, 3)
    gaps, slope = np.abs(taps - centres[:, None]), -0.75
    near = ((slope + 2) * gaps - (slope + 3)) * gaps**2 + 1
    far = slope * (((gaps - 5) * gaps + 8) * gaps - 4)
    mixing = np.einsum(
        "nt,nto->no", np.where(gaps <= 1, near, far), np.eye(old)[taps.clip(0, old - 1).astype(int)]
    )
    grid = np.einsum(
        "ay,bx,yxw->abw", mixing, mixing, positions[1:].reshape(old, old, -1), optimize=True
    )
    return np.array([positions[0], *grid.reshape(count**2, -1)], np.float32)


def _side(size: Any) -> int:
    return size if isinstance(size, int) else size.get("shortest_edge") or size["height"]
