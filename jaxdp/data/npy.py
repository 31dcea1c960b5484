"""A folder of x_train.npy, y_train.npy, x_test.npy and y_test.npy.

The training rows stay on disk.
"""

from pathlib import Path

import numpy as np

from jaxdp.data.dataset import ARRAY_NAMES, Dataset, Split
from jaxdp.data.limits import check_size
from jaxdp.errors import InputError


def holds_npy(folder: Path) -> bool:
    return any(_named(folder, name) for name in ARRAY_NAMES)


def load_npy(folder: Path) -> Dataset:
    arrays = [_map(folder, name) for name in ARRAY_NAMES]
    check_size(f"{folder}: the test split", sum(array.nbytes for array in arrays[2:]))
    return Dataset.streamed(str(folder), Split(*arrays[:2]), Split(*map(np.array, arrays[2:])))


def _named(folder: Path, name: str) -> list[Path]:
    return [path for path in folder.iterdir() if path.name.lower() == f"{name}.npy"]


def _map(folder: Path, name: str) -> np.ndarray:
    if len(found := _named(folder, name)) != 1:
        raise InputError(
            f"{folder} needs one {name}.npy, and has {len(found)}. "
            f"Save each of {', '.join(ARRAY_NAMES)}."
        )
    try:
        return np.asarray(np.lib.format.open_memmap(found[0], "r"))
    except PermissionError:
        raise
    except Exception as error:  # numpy's header parser raises several kinds
        raise InputError(
            f"{found[0]} is truncated, or is not a numeric array ({error}). "
            "Save it again with numpy.save."
        ) from error
