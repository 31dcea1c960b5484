"""The number of classes, or of tokens, of private arrays.

Their shapes and types are the file's, and no row's.
"""

import collections
import dataclasses
from collections.abc import Iterator

import numpy as np

from jaxdp.data import classes
from jaxdp.data.census import Census, speakers
from jaxdp.data.dataset import MOST_CLASSES, Dataset, Split
from jaxdp.data.disk import mapped
from jaxdp.errors import InputError

_VALUES_AT_ONCE, _MANY_CLASSES = 2**20, 1000


def with_declared_classes(source: str, dataset: Dataset, count: int) -> Dataset:
    if not 2 <= count <= MOST_CLASSES:
        raise InputError(f"--num_classes={count} is out of range. Use 2 to {MOST_CLASSES:,}.")
    if dataset.num_classes > count:
        raise InputError(
            f"{source} holds the label {dataset.num_classes - 1}, past --num_classes={count}. "
            "Correct one."
        )
    return dataclasses.replace(dataset, num_classes=count)


def check_exact_classes(source: str, dataset: Dataset) -> None:
    """One mistyped label must not make thousands of classes."""
    if dataset.is_text or dataset.num_classes <= _MANY_CLASSES:
        return
    seen = {label for rows in _highest_of_rows(dataset) for label in np.unique(rows).tolist()}
    if dataset.num_classes > 10 * len(seen):
        raise InputError(
            f"{source} holds the label {dataset.num_classes - 1}, and only {len(seen):,} distinct "
            f"labels. Correct it, or give --num_classes={dataset.num_classes}."
        )


def with_noisy_classes(source: str, dataset: Dataset, census: Census, share: float) -> Dataset:
    """The highest label that many rows hold is the last class.

    Tokens are counted up to a power of two.
    """
    highest = np.concatenate(list(_highest_of_rows(dataset)))
    needed = (
        2 ** np.ceil(np.log2(np.maximum(highest + 1, 2))).astype(int)
        if dataset.is_text
        else highest + 1
    )
    votes = needed[speakers(census, dataset.units())]
    found = census.select(collections.Counter(map(str, votes.tolist())), 0.8 * share)
    count = max([2, *map(int, found)])
    has_rest, _ = classes.count_rest(census, int((votes > count).sum()), 0.2 * share)
    kind = "tokens" if dataset.is_text else "classes"
    if has_rest or not found:
        raise InputError(
            f"{source} has too few rows to learn the number of {kind} privately. "
            "Give --num_classes=N."
        )
    notes = classes.note_on_rare(
        int((highest >= count).sum()), None, f"Give --num_classes for all the {kind}."
    )

    def within(split: Split) -> Split:
        inputs = (
            mapped(split.inputs, lambda x: np.where(x < count, x, 0))
            if dataset.is_text
            else split.inputs
        )
        return Split(inputs, mapped(split.labels, lambda x: np.where(x < count, x, -1)))

    train, held_out = within(dataset.train), within(dataset.held_out)
    return dataclasses.replace(
        dataset, train=train, held_out=held_out, num_classes=count, notes=dataset.notes + notes
    )


def _highest_of_rows(dataset: Dataset) -> Iterator[np.ndarray]:
    inputs, labels = dataset.train
    step = max(1, _VALUES_AT_ONCE // labels[0].size)
    for start in range(0, len(labels), step):
        rows = slice(start, start + step)
        yield (
            np.maximum(inputs[rows], labels[rows]).max(axis=1) if dataset.is_text else labels[rows]
        )
