"""Arrays in raw units, such as grams or pixels from 0 to 255, are brought to a size of about 1.

Arrays that have about that size already stay as they are.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from jaxdp.data.census import Census, reaches, speakers
from jaxdp.data.dataset import Dataset, Split
from jaxdp.data.disk import mapped
from jaxdp.data.scales import (
    MOST_OWN_SCALES,
    POOLED_PRECISION,
    Scale,
    exact_scale,
    noisy_scales,
    precision_for,
    softly_standardised,
)

LEAST_PRECISION = 60  # for the inputs' size alone
# Of the census's budget: in all, where the data is large enough for scales, and for the size.
_SHARE, _SIZE_SHARE = 0.5, 0.15
_POWERS = np.arange(-40, 61)  # of two, for the rows' largest values
_USUAL_SIZES = 1 / 64, 16
# A column is in raw units if its spread is outside those sizes, or this far below its centre.
_FARTHEST_CENTRE = 8
_POOLED_VALUES, _MOST_VALUES, _VALUES_AT_ONCE = 64, 2**24, 2**20


def precision(dataset: Dataset) -> float:
    """What the scales need of the census."""
    if _has_own_scales(dataset):
        return max(precision_for(dataset.train.inputs.shape[1]), POOLED_PRECISION)
    return POOLED_PRECISION


def share_of(dataset: Dataset, census: Census) -> float:
    """The part of an open census's budget that `in_usual_units` may spend."""
    is_reached = reaches(census.count, census.stddev(1), precision(dataset))
    return _SHARE if is_reached else _SIZE_SHARE


def in_usual_units(dataset: Dataset) -> Dataset:
    """Guarantee: with a census, the rows are read only through its tallies."""
    census, is_narrow = dataset.census, _has_own_scales(dataset)
    values = _sample(dataset)
    size = _typical_size(values, census)
    is_raw = size is not None and not _is_usual(size)
    scales: list[Scale | None] = []
    if is_narrow or is_raw:
        scales = _scales(list(values.T) if is_narrow else [values], dataset)
    if not (is_raw or any(map(_is_raw, filter(None, scales)))):
        return dataset
    # A large column with no scale of its own is read as about its logarithm.
    if size is not None and (size < 1 or not is_narrow):
        scales = [scale or Scale(0, size) for scale in scales]
    train, held_out = (
        Split(mapped(inputs, lambda rows: rescaled(rows, scales)), labels)
        for inputs, labels in (dataset.train, dataset.held_out)
    )
    note = "The inputs seem to be in raw units, so they are scaled. --noscale_inputs stops that."
    if not is_narrow and dataset.train.inputs.ndim == 2:
        note += " All columns share one scale. If their units differ, give them as a table."
    return dataclasses.replace(
        dataset,
        train=train,
        held_out=held_out,
        input_scales=tuple(scales),
        notes=(*dataset.notes, note),
    )


def rescaled(inputs: np.ndarray, scales: Sequence[Scale | None]) -> np.ndarray:
    """There is a scale for each column, or one for all."""
    found = np.empty(inputs.shape, np.float32)
    step = max(1, _VALUES_AT_ONCE // math.prod(inputs.shape[1:]))
    for start in range(0, len(inputs), step):
        rows = slice(start, start + step)
        values = inputs[rows].astype(np.float64).reshape(-1, len(scales))
        columns = [
            softly_standardised(column, scale) if scale else np.arcsinh(column)
            for column, scale in zip(values.T, scales, strict=True)
        ]
        found[rows] = np.stack(columns, axis=1).reshape(-1, *inputs.shape[1:])
    return found


def _has_own_scales(dataset: Dataset) -> bool:
    shape = dataset.train.inputs.shape
    return len(shape) == 2 and shape[1] <= MOST_OWN_SCALES


def _sample(dataset: Dataset) -> np.ndarray:
    """A row for each unit, or for a random share of very many. A wide row gives a few values."""
    inputs, census = dataset.train.inputs, dataset.census
    width = math.prod(inputs.shape[1:])
    places = np.sort(np.random.default_rng(0).permutation(width)[:_POOLED_VALUES])
    rows = np.sort(speakers(census, dataset.units())) if census else np.arange(len(inputs))
    if (share := _MOST_VALUES / len(places) / dataset.count) < 1:
        random = census.random if census else np.random.default_rng(0)
        rows = rows[random.random(len(rows)) < share]
    parts = np.array_split(rows, math.ceil(len(rows) * width / _VALUES_AT_ONCE))
    return np.concatenate([inputs[part].reshape(len(part), width)[:, places] for part in parts])


def _typical_size(values: np.ndarray, census: Census | None) -> float | None:
    """The power of two just above most rows' largest value, if that is clear."""
    largest = np.abs(values).max(axis=1)
    bins = np.searchsorted(2.0 ** _POWERS[:-1], largest[largest > 0])
    counts = np.bincount(bins, minlength=len(_POWERS))
    if census:
        tally = census.tally(counts, _SIZE_SHARE)
        # Noise alone makes one of so many bins clear too often.
        counts = np.where(tally.counts > 5 * tally.stddev, tally.counts, 0)
    return 2.0 ** int(_POWERS[counts.argmax()]) if counts.any() else None


def _scales(columns: list[np.ndarray], dataset: Dataset) -> list[Scale | None]:
    if dataset.census is None:
        return [exact_scale(column) for column in columns]
    if share := share_of(dataset, dataset.census) - _SIZE_SHARE:
        return noisy_scales(columns, dataset.census, share)
    return [None] * len(columns)


def _is_usual(size: float) -> bool:
    return _USUAL_SIZES[0] <= size <= _USUAL_SIZES[1]


def _is_raw(scale: Scale) -> bool:
    if scale.unit:  # which is an eighth of the lower quartile
        return 8 * scale.unit > _USUAL_SIZES[1]
    return not _is_usual(scale.spread) or abs(scale.centre) > _FARTHEST_CENTRE * scale.spread
