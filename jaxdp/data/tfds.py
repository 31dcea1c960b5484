"""A supervised data set from tensorflow-datasets, read without TensorFlow."""

import contextlib
import functools
import sys
from typing import Any

import numpy as np

from jaxdp.data.dataset import Dataset, Split
from jaxdp.data.disk import DiskColumn
from jaxdp.errors import InputError

MOST_HELD_BYTES = 2**28  # larger training splits stay on disk


def load_tfds(name: str) -> Dataset:
    source = f"tfds:{name}"
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise InputError(
            f"{source} needs {error.name}. Install jaxdp with its [tfds] extra."
        ) from error
    try:
        with contextlib.redirect_stdout(sys.stderr):  # it prints its progress
            splits = tfds.data_source(name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{source} is not prepared yet, and preparing it needs {error.name}. "
            f"Install that (pip install {error.name}), and run this again. "
            "Later runs do not need it."
        ) from error
    except Exception as error:  # each builder raises its own kinds
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{source} could not be loaded ({cause}). Check the name, and the network."
        ) from error
    held_out = next((split for split in ("test", "validation") if split in splits), None)
    if "train" not in splits or held_out is None:
        raise InputError(
            f"{source} has the splits {', '.join(splits)}. "
            "Use one with train, and test or validation."
        )
    train, test = (_columns(source, splits[name]) for name in ("train", held_out))
    test = Split(*map(np.asarray, test))
    if len(train.inputs) * train.inputs[0].nbytes <= MOST_HELD_BYTES:
        return Dataset.checked(source, Split(*map(np.asarray, train)), test)
    info = splits["train"].dataset_info
    return Dataset.streamed(
        source, train, test, getattr(info.features[info.supervised_keys[1]], "num_classes", None)
    )


def _columns(source: str, records: Any) -> Split:
    keys = records.dataset_info.supervised_keys
    if not keys or not all(isinstance(key, str) for key in keys):
        raise InputError(
            f"{source} names no single input and label. Use a supervised data set, or save an .npz."
        )
    first = {key: np.asarray(records[0][key]) for key in keys}

    @functools.lru_cache(1)  # both columns want the same rows
    def decoded(rows: tuple[int, ...]) -> dict[str, np.ndarray]:
        found = records.__getitems__(rows)
        if any(np.shape(record[key]) != first[key].shape for record in found for key in keys):
            raise InputError(
                f"{source} has examples of several shapes. Resize them, and save an .npz."
            )
        return {key: np.stack([record[key] for record in found]) for key in keys}

    def column(key: str) -> Any:
        shape = len(records), *first[key].shape
        return DiskColumn(lambda rows: decoded(tuple(rows.tolist()))[key], shape, first[key].dtype)

    return Split(*map(column, keys))
