"""Turns the value of `--data` into a data set."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from jaxdp.data import classes, raw_units
from jaxdp.data.census import Census
from jaxdp.data.dataset import Dataset, Split
from jaxdp.data.idx import holds_idx, load_idx
from jaxdp.data.images import holds_images, load_images
from jaxdp.data.lines import suffix_of
from jaxdp.data.npy import holds_npy, load_npy
from jaxdp.data.npz import load_npz
from jaxdp.data.options import DataOptions
from jaxdp.data.overlap import check_other_people
from jaxdp.data.private_arrays import check_exact_classes, with_declared_classes, with_noisy_classes
from jaxdp.data.records import SUFFIXES, Record
from jaxdp.data.text import Vocabulary, load_text
from jaxdp.data.tfds import load_tfds
from jaxdp.errors import InputError

if TYPE_CHECKING:
    from jaxdp.data.tables.texts import Reader

_TABLES = (".csv", ".tsv", ".tab", ".dat", ".data", ".test", ".parquet", ".pq", ".xlsx", ".json")
_FORMS = (
    "Use digits, tfds:NAME, a .csv, .tsv, .xlsx, .parquet, .json, .jsonl, .txt or .npz file, "
    "or a folder of images, IDX or .npy files."
)


def load(
    data: str | os.PathLike[str],
    options: DataOptions | None = None,
    vocabulary: Callable[[list[Record]], Vocabulary] | None = None,
    users: str | None = None,
    census: Census | None = None,
    words_in: Callable[[Record], list[str]] | None = None,
    reader: "Reader | None" = None,
) -> Dataset:
    """Reads a data set.

    By default its size, types and classes are read exactly, and so count as public.

    `jaxdp.training.read_data` reads it as a private run does.

    Args:
        data: as for `--data`.
        options: how to read the file.
        vocabulary: for text, makes a tokenizer from public records.
        users: names each row's owner, as `--users` does.
        census: the source of noisy facts. With one, no fact depends on one row or user.
        words_in: for a vocabulary of words, finds a record's words.
        reader: a pretrained encoder's, for a table with the option `text`.

    Returns:
        The data set.

    Example:
        >>> load("digits").train.inputs.shape
        (1437, 8, 8)
    """
    data, options = os.fspath(data), options or DataOptions()
    kind, path, test_path = locate(data, options)
    options.check_for(kind, data)
    if users is not None and kind not in ("tables", "text") and path.suffix.lower() != ".npz":
        raise InputError(
            f"--users={users} is for tables, text and .npz files, and --data={data} is none. "
            "Drop it."
        )
    if users is not None and options.drop_duplicates:
        raise InputError(
            f"--users={users} already covers a user's copies of a row. Drop --drop_duplicates."
        )
    if kind == "tables":
        from jaxdp.data.tables.load import load_table  # pyarrow is slow to import

        dataset = load_table(path, test_path, options, users, census, reader)
    elif kind == "text":
        if vocabulary is None:
            raise InputError(
                f"{data} is text, which needs a model's tokenizer. "
                "Read it with jaxdp.training.read_data."
            )
        dataset = load_text(path, test_path, options, vocabulary, users, census, words_in)
    elif kind == "arrays":
        arrays = dataclasses.replace(
            _load_arrays(data, path, users), options=options, census=census
        )
        dataset = _with_facts(f"--data={data}", arrays)
    else:
        dataset = load_images(path, options, census)
    dataset = dataset.without_duplicates() if options.drop_duplicates else dataset
    if census and not dataset.is_split_off:
        return dataclasses.replace(
            dataset, notes=dataset.notes + check_other_people(f"--data={data}", dataset)
        )
    return dataset


def is_public(data: str) -> bool:
    """Naming a published data set declares its size, its classes and its test rows."""
    return data == "digits" or data.startswith("tfds:")


def _with_facts(source: str, dataset: Dataset) -> Dataset:
    """The classes of arrays, and the units of their inputs."""
    census, declared = dataset.census, dataset.options.num_classes
    scales_inputs = dataset.options.scale_inputs and dataset.has_floats
    if census:
        for_classes = classes.PRECISION if declared is None else 0
        units = int(dataset.units().max()) + 1
        if scales_inputs:
            least = max(for_classes, raw_units.LEAST_PRECISION)
            census.open(units, least, [raw_units.precision(dataset)])
        else:
            census.open(units, for_classes)
    if declared is not None:
        dataset = with_declared_classes(source, dataset, declared)
    elif census:
        spent = raw_units.share_of(dataset, census) if scales_inputs else 0
        dataset = with_noisy_classes(source, dataset, census, 1 - spent)
    else:
        check_exact_classes(source, dataset)
    return raw_units.in_usual_units(dataset) if scales_inputs else dataset


def locate(data: str, options: DataOptions) -> tuple[str, Path, Path | None]:
    """The kind of data, its file or folder, and any test file beside it."""
    path, test_path = Path(os.path.expanduser(data)), None
    if is_public(data):
        return "arrays", path, None
    if not (data and path.exists()):
        raise InputError(f"--data={data} does not exist. {_FORMS}")
    if path.is_dir():
        if (train := _find(path, "train", ".data")) is None:
            is_images = not holds_npy(path) and not holds_idx(path) and holds_images(path)
            return "folders of images" if is_images else "arrays", path, None
        path, test_path = train, _find(path, "test", ".test")
    suffix = suffix_of(path)
    is_labelled = options.label is not None or options.text is not None
    has_records = options.response_field is not None or options.is_text
    if suffix in (*_TABLES, *SUFFIXES):
        is_text = not is_labelled and (suffix in SUFFIXES or has_records)
        return "text" if is_text else "tables", path, test_path
    if path.suffix.lower() != ".npz":
        raise InputError(f"--data={data} is not a kind of file that can be read. {_FORMS}")
    return "arrays", path, test_path


def _find(folder: Path, stem: str, suffix: str) -> Path | None:
    """A file such as train.csv, or as UCI names them, adult.data."""
    files = [
        path
        for path in folder.iterdir()
        if suffix_of(path) in (*SUFFIXES, *_TABLES) and path.name[0] != "."
    ]
    found = [
        path
        for path in files
        if path.name.lower().removesuffix(".gz") == stem + suffix_of(path)
        or suffix_of(path) == suffix
    ]
    if len(found) > 1:
        raise InputError(f"{folder} holds {len(found)} files named {stem}. Name the one to use.")
    return found[0] if found else None


def _load_arrays(data: str, path: Path, users: str | None) -> Dataset:
    if is_public(data):
        return _digits() if data == "digits" else load_tfds(data.removeprefix("tfds:"))
    if not path.is_dir():
        return load_npz(path, users)
    if not holds_npy(path) and not holds_idx(path):
        raise InputError(
            f"{path} holds no data set: no train.csv or the like, and no folders of images. "
            f"{_FORMS}"
        )
    return load_npy(path) if holds_npy(path) else load_idx(path)


def _digits() -> Dataset:
    """scikit-learn's 1,797 8×8 digits, with a fixed fifth held out."""
    from sklearn import datasets, model_selection

    digits = datasets.load_digits()
    inputs, test_inputs, labels, test_labels = model_selection.train_test_split(
        digits.images / 16, digits.target, test_size=0.2, random_state=0, stratify=digits.target
    )
    return Dataset.checked("digits", Split(inputs, labels), Split(test_inputs, test_labels))
