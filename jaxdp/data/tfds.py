"""A supervised data set from tensorflow-datasets, read without TensorFlow."""

import contextlib
import sys
from typing import Any

import numpy as np

from jaxdp.data.dataset import Dataset, Split, check_size
from jaxdp.errors import InputError


def load_tfds(name: str) -> Dataset:
    source = f"tfds:{name}"
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise InputError(f"{source} needs {error.name}. Install jaxdp with its [tfds] extra.") from error
    try:
        with contextlib.redirect_stdout(sys.stderr):  # it prints its progress
            splits = tfds.data_source(name)
    except Exception as error:  # each builder raises its own kinds
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{source} could not be loaded ({cause}). Check the name, or prepare it in TFDS_DATA_DIR with "
            "`tfds build --file_format=array_record`, which needs TensorFlow for most data sets."
        ) from error
    held_out = next((split for split in ("test", "validation") if split in splits), None)
    if "train" not in splits or held_out is None:
        raise InputError(f"{source} has the splits {', '.join(splits)}. Use one with train, and test or validation.")
    return Dataset.checked(source, _read(source, splits["train"]), _read(source, splits[held_out]))


def _read(source: str, records: Any) -> Split:
    keys = records.dataset_info.supervised_keys
    if not keys or not all(isinstance(key, str) for key in keys):
        raise InputError(f"{source} names no single input and label. Use a supervised data set, or save an .npz.")
    first = records[0]
    check_size(source, len(records) * np.asarray(first[keys[0]]).nbytes)
    pairs = [(record[keys[0]], record[keys[1]]) for record in records]
    if len({np.shape(inputs) for inputs, _ in pairs}) > 1:
        raise InputError(f"{source} has examples of several shapes. Resize them, and save an .npz.")
    return Split(*map(np.stack, zip(*pairs, strict=True)))
