"""A generator's samples, as a data set and as a picture."""

from pathlib import Path

import numpy as np
from matplotlib import image

from jaxdp.data.dataset import Split

_MOST_CLASSES, _COLUMNS, _LEAST_WIDTH = 20, 16, 640


def write_samples(folder: Path, samples: Split, format_version: int) -> None:
    """`--data` reads the archive.

    Its test rows are a tenth of the samples, so it holds nothing real.
    """
    (x_test, x_train), (y_test, y_train) = (
        np.split(column, [len(column) // 10]) for column in samples
    )
    arrays = {"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test}
    np.savez_compressed(
        folder / "samples.npz", format_version=format_version, allow_pickle=False, **arrays
    )
    if samples.inputs.ndim == 3 or (
        samples.inputs.ndim == 4 and samples.inputs.shape[-1] in (1, 3)
    ):
        draw_samples(folder / "samples.png", samples)


def draw_samples(path: Path, samples: Split) -> None:
    """A row for each class, with its first samples."""
    classes = np.unique(samples.labels)[:_MOST_CLASSES]
    tiles = np.zeros((len(classes), _COLUMNS, *samples.inputs.shape[1:]), samples.inputs.dtype)
    for row, label in zip(tiles, classes, strict=True):
        first = samples.inputs[np.flatnonzero(samples.labels == label)[:_COLUMNS]]
        row[: len(first)] = first
    sheet = np.concatenate(np.concatenate(tiles, axis=1), axis=1)
    sheet = sheet / 255 if sheet.dtype == np.uint8 else sheet.clip(0, 1)
    zoom = -(-_LEAST_WIDTH // sheet.shape[1])
    image.imsave(
        path, sheet.repeat(zoom, 0).repeat(zoom, 1).squeeze(), cmap="gray_r", vmin=0, vmax=1
    )
