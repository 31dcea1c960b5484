"""A labelled data set, checked once so that nothing after it has to."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxdp.data.text_format import TextFormat
from jaxdp.errors import InputError

MOST_BYTES = 8 * 2**30
MOST_CLASSES = 2**18


class Split(NamedTuple):
    """Inputs are uint8 pixels, other numbers or tokens. Labels are per row, or per token."""

    inputs: np.ndarray
    labels: np.ndarray


class Text(NamedTuple):
    """For a data set read from text: how to read its tokens, which training records were cut, and the flags."""

    decode: Callable[[Sequence[int]], str]
    truncated: np.ndarray
    form: TextFormat


@dataclasses.dataclass(frozen=True)
class Dataset:
    train: Split
    held_out: Split
    num_classes: int
    held_out_name: str = "test"
    source_rows: np.ndarray | None = None  # where the training rows were, if some have been held out
    text: Text | None = None
    users: np.ndarray | None = None  # each training row's
    validation_size: int | None = None

    @property
    def is_text(self) -> bool:
        return self.train.labels.ndim == 2

    @classmethod
    def checked(cls, source: str, train: Split, test: Split) -> "Dataset":
        train, test = _check(f"{source}: the training", train), _check(f"{source}: the test", test)
        if (train.inputs.shape[1:], train.labels.ndim) != (test.inputs.shape[1:], test.labels.ndim):
            raise InputError(
                f"{source}: training examples have shape {train.inputs.shape[1:]} and test examples "
                f"{test.inputs.shape[1:]}, or their labels differ in kind. Save both splits the same way."
            )
        if (train.inputs.dtype == np.uint8) != (test.inputs.dtype == np.uint8):
            raise InputError(f"{source}: only one split is uint8, which is divided by 255. Save both as one type.")
        indexed = [*train, *test] if train.labels.ndim == 2 else [train.labels, test.labels]
        return cls(train, test, max(2, 1 + max(int(array.max()) for array in indexed)))

    def row_numbers(self) -> np.ndarray:
        """Each training row's number in the user's data."""
        return np.arange(len(self.train.labels)) if self.source_rows is None else self.source_rows

    def with_validation(self, size: int) -> "Dataset":
        """Holds out `size` training rows, or whole users, always the same ones, in place of the test split."""
        units = (
            np.arange(len(self.train.labels)) if self.users is None else np.unique(self.users, return_inverse=True)[1]
        )
        count, kind = int(units.max()) + 1, "examples" if self.users is None else "users"
        if not 0 < size < count:
            raise InputError(f"validation_size={size} does not fit {count:,} training {kind}. Use 1 to {count - 1}.")
        if self.users is None:
            unseen, kept = np.split(np.random.default_rng(0).permutation(count), [size])
        else:  # the first by name, so that one more user in the data is one more to train on
            unseen, kept = np.flatnonzero(units < size), np.flatnonzero(units >= size)
        train, validation = (Split(*(array[rows] for array in self.train)) for rows in (kept, unseen))
        text = self.text and self.text._replace(truncated=self.text.truncated[kept])
        users = None if self.users is None else self.users[kept]
        return Dataset(train, validation, self.num_classes, "validation", self.row_numbers()[kept], text, users, size)

    def truncation(self) -> dict[str, int]:
        """Counts over the training records. They have no noise, so they are not private."""
        if self.text is None:
            return {}
        emptied = (self.train.labels < 0).all(axis=1)
        return {"truncated_records": int(self.text.truncated.sum()), "records_cut_to_their_prompt": int(emptied.sum())}


def check_size(source: str, num_bytes: int) -> None:
    if num_bytes > MOST_BYTES:
        raise InputError(
            f"{source} holds {num_bytes / 2**30:,.1f} GiB, past the limit of {MOST_BYTES // 2**30} GiB. "
            "Use a subset, or give Plan.batches a source that reads from disk."
        )


def _check(name: str, split: Split) -> Split:
    inputs, labels = split
    for part, array in zip(("inputs", "labels"), split, strict=True):
        if array.dtype.kind not in "biuf":
            raise InputError(f"{name} {part} are of type {array.dtype}. Encode them as numbers.")
        if array.ndim == 0 or array.size == 0:
            raise InputError(f"{name} {part} have shape {array.shape}. Give at least one example, one per row.")
    if len(inputs) != len(labels):
        raise InputError(f"{name} split has {len(inputs):,} inputs and {len(labels):,} labels. Give one label each.")
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.ndim == 1:
        return Split(_features(f"{name} inputs", inputs), _indices(f"{name} labels", labels, 0))
    if labels.ndim == 2 and labels.shape == inputs.shape:
        return Split(_indices(f"{name} tokens", inputs, 0), _indices(f"{name} labels", labels, -100))
    raise InputError(f"{name} labels have shape {labels.shape}. Give one class per row, or one per input token.")


def _features(name: str, inputs: np.ndarray) -> np.ndarray:
    inputs = inputs[:, None] if inputs.ndim == 1 else inputs
    if inputs.dtype == np.uint8:
        return np.ascontiguousarray(inputs)
    with np.errstate(over="ignore"):
        inputs = np.ascontiguousarray(inputs, np.float32)
    finite = np.isfinite(inputs).reshape(len(inputs), -1).all(axis=1)
    if not finite.all():
        raise InputError(f"{name} are not finite in row {finite.argmin()}. Fill in or drop the missing values.")
    return inputs


def _indices(name: str, values: np.ndarray, least: int) -> np.ndarray:
    wide = values.astype(np.float64)
    valid = (wide >= least) & (wide < MOST_CLASSES) & (np.floor(wide) == wide)
    if not valid.all():
        place = np.unravel_index(valid.argmin(), valid.shape)
        raise InputError(f"{name} hold {values[place]} in row {place[0]}. Number them from 0, below {MOST_CLASSES:,}.")
    return values.astype(np.int32)
