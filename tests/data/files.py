"""Small data files, written as their publishers write them."""

import gzip
import struct

import numpy as np

RANDOM = np.random.default_rng(0)
LABELS = np.arange(60, dtype=np.uint8) % 3
IMAGES = (
    RANDOM.integers(60, size=(60, 16, 16)) + 190 * (np.arange(16) // 5 == LABELS[:, None, None])
).astype(np.uint8)
ARRAYS = {
    "x_train": IMAGES[:48],
    "y_train": LABELS[:48],
    "x_test": IMAGES[48:],
    "y_test": LABELS[48:],
}
IDX_NAMES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


def write_idx(folder, rename=lambda name: name):
    folder.mkdir(exist_ok=True)
    for name, array in zip(map(rename, IDX_NAMES), ARRAYS.values(), strict=True):
        content = (
            struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()
        )
        (folder / name).write_bytes(
            gzip.compress(content) if name.lower().endswith(".gz") else content
        )
    return str(folder)


def write_npz(folder, **changes):
    np.savez(
        folder / "data.npz",
        **{name: array for name, array in (ARRAYS | changes).items() if array is not None},
    )
    return str(folder / "data.npz")
