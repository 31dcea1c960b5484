"""Turns the value of `--data` into a data set."""

import os
from pathlib import Path

from jaxdp.data.dataset import Dataset, Split
from jaxdp.data.idx import load_idx
from jaxdp.data.npz import load_npz
from jaxdp.data.tfds import load_tfds
from jaxdp.errors import InputError

_FORMS = "Use digits, tfds:NAME, an .npz file or a folder of IDX files."


def load(data: str) -> Dataset:
    if data == "digits":
        return _digits()
    if data.startswith("tfds:"):
        return load_tfds(data.removeprefix("tfds:"))
    path = Path(os.path.expanduser(data))
    if not data or not path.exists():
        raise InputError(f"data={data} does not exist. {_FORMS}")
    if path.is_dir():
        return load_idx(path)
    if path.suffix.lower() == ".npz":
        return load_npz(path)
    raise InputError(f"data={data} is not a kind of file that can be read. {_FORMS}")


def _digits() -> Dataset:
    """scikit-learn's 1,797 8×8 digits, with a fixed fifth held out."""
    from sklearn import datasets, model_selection

    digits = datasets.load_digits()
    inputs, test_inputs, labels, test_labels = model_selection.train_test_split(
        digits.images / 16, digits.target, test_size=0.2, random_state=0, stratify=digits.target
    )
    return Dataset.checked("digits", Split(inputs, labels), Split(test_inputs, test_labels))
