"""Turns the value of `--data` into a data set."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

from jaxdp.data.census import Census
from jaxdp.data.dataset import Dataset, Split
from jaxdp.data.form import Form
from jaxdp.data.idx import holds_idx, load_idx
from jaxdp.data.images import holds_images, load_images
from jaxdp.data.npy import holds_npy, load_npy
from jaxdp.data.npz import load_npz
from jaxdp.data.overlap import check_other_people
from jaxdp.data.private_arrays import with_declared_classes, with_noisy_classes
from jaxdp.data.records import SUFFIXES, Record
from jaxdp.data.text import Vocabulary, load_text
from jaxdp.data.tfds import load_tfds
from jaxdp.errors import InputError

_TABLES = (".csv", ".tsv", ".tab", ".data", ".test", ".parquet", ".pq")
_FORMS = (
    "Use digits, tfds:NAME, a .csv, .tsv, .parquet, .jsonl, .txt or .npz file, "
    "or a folder of images, IDX or .npy files. Save a spreadsheet as CSV."
)


def load(
    data: str,
    form: Form | None = None,
    vocabulary: Callable[[list[Record]], Vocabulary] | None = None,
    users: str | None = None,
    census: Census | None = None,
    words_in: Callable[[Record], list[str]] | None = None,
) -> Dataset:
    """`users` names each row's owner. With a `census`, no fact about the data depends on one row or user.

    Text also needs a `vocabulary`, made from public records. One of words comes with `words_in`, which finds them.
    """
    form = form or Form()
    kind, path, test_path = locate(data, form)
    form.check_for(kind, data)
    if users is not None and kind not in ("tables", "text") and path.suffix.lower() != ".npz":
        raise InputError(f"users={users} is for tables, text and .npz files, and data={data} is none. Drop it.")
    if users is not None and form.drop_duplicates:
        raise InputError(f"users={users} already covers a user's copies of a row. Drop --drop_duplicates.")
    if kind == "tables":
        from jaxdp.data.tables.load import load_table  # pyarrow is slow to import

        dataset = load_table(path, test_path, form, users, census)
    elif kind == "text":
        if vocabulary is None:
            raise InputError(f"data={data} is text, which this does not take. Give images or a table.")
        dataset = load_text(path, test_path, form, vocabulary, users, census, words_in)
    elif kind == "arrays":
        dataset = _with_classes(data, dataclasses.replace(_load_arrays(data, path, users), form=form), census)
    else:
        dataset = load_images(path, form, census)
    dataset = dataset.without_duplicates() if form.drop_duplicates else dataset
    if census and not dataset.is_split_off:
        return dataclasses.replace(dataset, notes=dataset.notes + check_other_people(f"data={data}", dataset))
    return dataset


def is_public(data: str) -> bool:
    """Naming a published data set declares its size, its classes and its test rows."""
    return data == "digits" or data.startswith("tfds:")


def _with_classes(data: str, dataset: Dataset, census: Census | None) -> Dataset:
    dataset = dataclasses.replace(dataset, census=census)
    if dataset.form.num_classes is None:
        return with_noisy_classes(f"data={data}", dataset, census) if census else dataset
    if census:
        census.open(int(dataset.units().max()) + 1, precision=0)
    return with_declared_classes(f"data={data}", dataset, dataset.form.num_classes)


def locate(data: str, form: Form) -> tuple[str, Path, Path | None]:
    """The kind of data, its file or folder, and any test file beside it."""
    path, test_path = Path(os.path.expanduser(data)), None
    if is_public(data):
        return "arrays", path, None
    if not (data and path.exists()):
        raise InputError(f"data={data} does not exist. {_FORMS}")
    if path.is_dir():
        if (train := _find(path, "train", ".data")) is None:
            is_images = not holds_npy(path) and not holds_idx(path) and holds_images(path)
            return "folders of images" if is_images else "arrays", path, None
        path, test_path = train, _find(path, "test", ".test")
    if path.suffix.lower() in _TABLES or (path.suffix.lower() in SUFFIXES and form.label is not None):
        return "tables", path, test_path
    if path.suffix.lower() not in (*SUFFIXES, ".npz"):
        raise InputError(f"data={data} is not a kind of file that can be read. {_FORMS}")
    return "text" if path.suffix.lower() in SUFFIXES else "arrays", path, test_path


def _find(folder: Path, stem: str, suffix: str) -> Path | None:
    """A file such as train.csv, or as UCI names them, adult.data."""
    files = [path for path in folder.iterdir() if path.suffix.lower() in (*SUFFIXES, *_TABLES) and path.name[0] != "."]
    found = [path for path in files if path.stem.lower() == stem or path.suffix.lower() == suffix]
    if len(found) > 1:
        raise InputError(f"{folder} holds {len(found)} files named {stem}. Name the one to use.")
    return found[0] if found else None


def _load_arrays(data: str, path: Path, users: str | None) -> Dataset:
    if is_public(data):
        return _digits() if data == "digits" else load_tfds(data.removeprefix("tfds:"))
    if not path.is_dir():
        return load_npz(path, users)
    if not holds_npy(path) and not holds_idx(path):
        raise InputError(f"{path} holds no data set: no train.csv or the like, and no folders of images. {_FORMS}")
    return load_npy(path) if holds_npy(path) else load_idx(path)


def _digits() -> Dataset:
    """scikit-learn's 1,797 8×8 digits, with a fixed fifth held out."""
    from sklearn import datasets, model_selection

    digits = datasets.load_digits()
    inputs, test_inputs, labels, test_labels = model_selection.train_test_split(
        digits.images / 16, digits.target, test_size=0.2, random_state=0, stratify=digits.target
    )
    return Dataset.checked("digits", Split(inputs, labels), Split(test_inputs, test_labels))
