"""Turns the value of `--data` into a data set."""

import os
from collections.abc import Callable
from pathlib import Path

from jaxdp.data.dataset import Dataset, Split
from jaxdp.data.idx import load_idx
from jaxdp.data.npy import holds_npy, load_npy
from jaxdp.data.npz import load_npz
from jaxdp.data.records import SUFFIXES, Record
from jaxdp.data.text import Vocabulary, find_text, load_text
from jaxdp.data.text_format import TextFormat
from jaxdp.data.tfds import load_tfds
from jaxdp.errors import InputError

_FORMS = "Use digits, tfds:NAME, an .npz, .txt or .jsonl file, or a folder of IDX or .npy files."


def load(
    data: str,
    form: TextFormat | None = None,
    vocabulary: Callable[[list[Record]], Vocabulary] | None = None,
    users: str | None = None,
) -> Dataset:
    """Text also needs a `vocabulary`, which may draw on the held-out records. `users` names each row's owner."""
    path, form = Path(os.path.expanduser(data)), form or TextFormat()
    named = data == "digits" or data.startswith("tfds:")
    if not named and not (data and path.exists()):
        raise InputError(f"data={data} does not exist. {_FORMS}")
    if not named and vocabulary:
        if path.is_dir() and (train := find_text(path, "train")):
            return load_text(train, find_text(path, "test"), form, vocabulary, users)
        if path.is_file() and path.suffix.lower() in SUFFIXES:
            return load_text(path, None, form, vocabulary, users)
    for name, value in vars(form).items():
        if value is not None:
            raise InputError(f"{name}={value} is for .txt and .jsonl files, and data={data} is neither. Drop it.")
    if users is not None and path.suffix.lower() != ".npz":
        raise InputError(f"users={users} is for .npz, .jsonl and .txt files, and data={data} is none. Drop it.")
    if named:
        return _digits() if data == "digits" else load_tfds(data.removeprefix("tfds:"))
    if path.is_dir():
        return load_npy(path) if holds_npy(path) else load_idx(path)
    if path.suffix.lower() == ".npz":
        return load_npz(path, users)
    raise InputError(f"data={data} is not a kind of file that can be read. {_FORMS}")


def _digits() -> Dataset:
    """scikit-learn's 1,797 8×8 digits, with a fixed fifth held out."""
    from sklearn import datasets, model_selection

    digits = datasets.load_digits()
    inputs, test_inputs, labels, test_labels = model_selection.train_test_split(
        digits.images / 16, digits.target, test_size=0.2, random_state=0, stratify=digits.target
    )
    return Dataset.checked("digits", Split(inputs, labels), Split(test_inputs, test_labels))
