"""A data set of text records, one row of tokens each."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np

from jaxdp.data import words
from jaxdp.data.census import Census, hold_out_by_coins, number_units
from jaxdp.data.dataset import Dataset, Split, Text
from jaxdp.data.identity import digests, other_users
from jaxdp.data.limits import check_size
from jaxdp.data.options import DEFAULT_LENGTH, DataOptions
from jaxdp.data.records import Record, read_records
from jaxdp.data.users import names_users, notes_on_fields, read_owned_records
from jaxdp.errors import InputError, require_count
from jaxdp.tasks.next_token import NEXT_TOKEN

Item = TypeVar("Item")

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 1000


class Vocabulary(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def decode(self) -> Callable[[Sequence[int]], str]: ...

    def rows(
        self, records: Sequence[Record], max_length: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]: ...


def load_text(
    path: Path,
    test_path: Path | None,
    options: DataOptions,
    vocabulary: Callable[[list[Record]], Vocabulary],
    users: str | None = None,
    census: Census | None = None,
    words_in: Callable[[Record], list[str]] | None = None,
) -> Dataset:
    """Without a test file, a tenth of the records or users is held out.

    `vocabulary` may download, so it is last.
    """
    length = DEFAULT_LENGTH if options.max_length is None else options.max_length
    require_count(1, max_length=length)
    if options.vocabulary is not None and words_in is None:
        raise InputError(
            f"--vocabulary={options.vocabulary} is for a model of words. "
            "Give --model=lstm, or drop it."
        )
    test_path = (
        test_path if options.test_data is None else Path(os.path.expanduser(options.test_data))
    )
    records, owners = (
        (read_records(path, options), None)
        if users is None
        else read_owned_records(path, options, users)
    )
    public: list[Record] | None = None
    if words_in and options.vocabulary is not None:
        public = [
            *words.declared_words(
                read_records(Path(os.path.expanduser(options.vocabulary)), DataOptions()), words_in
            )
        ]
    notes, share = notes_on_fields(path) if users is None else (), 0.0
    if census:
        units = _units(records, owners, options)
        selects_words = words_in is not None and public is None and not census.holds_out_public_rows
        census.open(int(units.max()) + 1, words.PRECISION if selects_words else 0)
        if words_in and selects_words:
            public = [*words.select_words(str(path), census, records, units, words_in)]
    if test_path is not None:
        numbers = None
        (held_out, held_out_owners) = _read_test(test_path, options, users if census else None)
        if held_out == (records if users is None else read_records(path, options)):
            raise InputError(f"{test_path} holds the training records. Give other text.")
        if owners and held_out_owners:
            kept, more = other_users(test_path, _numbered(held_out_owners), _numbered(owners))
            held_out = _at(held_out, kept)
            held_out_owners = _at(held_out_owners, kept)
            notes = notes + more
    else:
        if census:
            share = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / census.count)
            unseen = hold_out_by_coins(str(path), census, units, share)
        else:
            unseen = _hold_out(path, records, owners, options.drop_duplicates)
        numbers, rest = np.flatnonzero(~unseen), np.flatnonzero(unseen)
        held_out, held_out_owners = _at(records, rest), owners and _at(owners, rest)
        records, owners = _at(records, numbers), owners and _at(owners, numbers)
    check_size(
        f"{path}, at --max_length={length},",
        8 * length * (len(records) + len(held_out)),
        fix="Use a subset, or a lower length",
    )
    tokens = vocabulary(held_out if public is None else public)
    (inputs, labels, truncated), (test_inputs, test_labels, _) = (
        tokens.rows(x, length) for x in (records, held_out)
    )
    if labels.max() < 0 or test_labels.max() < 0:
        raise InputError(
            f"The prompts fill all of --max_length={length}, and leave no response to learn. "
            "Raise it."
        )
    splits = Split(inputs, labels), Split(test_inputs, test_labels)
    return Dataset(
        *splits,
        tokens.size,
        source_rows=numbers,
        text=Text(tokens.decode, truncated, words_in is not None, _form_of(records[0])),
        options=dataclasses.replace(options, max_length=length),
        notes=notes,
        is_split_off=test_path is None,
        contents=digests(map(_digest, records)),
        users=None
        if owners is None
        else np.unique(list(map(_digest, owners)), return_inverse=True)[1],
        held_out_users=_numbered(held_out_owners) if held_out_owners else None,
        census=census,
        training_share=1 - share,
        task=NEXT_TOKEN,
    )


def _form_of(record: Record) -> str:
    """A file whose records differ in their form is refused, so no one record decides it."""
    return (
        "text" if isinstance(record, str) else "pairs" if isinstance(record, tuple) else "messages"
    )


def _units(records: list[Record], owners: list[str] | None, options: DataOptions) -> np.ndarray:
    return (
        number_units(_numbered(owners or records))
        if owners or options.drop_duplicates
        else np.arange(len(records))
    )


def _numbered(contents: Sequence[Record]) -> np.ndarray:
    return digests(map(_digest, contents))


def _at(items: list[Item], rows: np.ndarray) -> list[Item]:
    return [items[row] for row in rows]


def _read_test(
    path: Path, options: DataOptions, users: str | None
) -> tuple[list[Record], list[str] | None]:
    """With each record's user, if the file names them as the training file does."""
    return (
        read_owned_records(path, options, users)
        if users and names_users(path, options, users)
        else (read_records(path, options), None)
    )


def _hold_out(
    path: Path, records: list[Record], owners: list[str] | None, keep_copies_together: bool
) -> np.ndarray:
    """For data with no census: by content, so that they are the same ones in every run."""
    hashes = np.array(list(map(_digest, owners or records)))
    is_grouped = owners or keep_copies_together
    ranks = (
        np.unique(hashes, return_inverse=True)[1]
        if is_grouped
        else np.argsort(np.argsort(hashes, kind="stable"))
    )
    if not ranks.any():
        unit, fix = (
            ("user", "Give --test_data=FILE")
            if owners
            else ("record", "Put each record on its own line")
        )
        raise InputError(f"{path} holds one {unit}, so none can be held out. {fix}.")
    return ranks < min(max((ranks.max() + 1) // 10, 1), _MOST_HELD_OUT)


def _digest(content: Record) -> bytes:
    return hashlib.sha256(json.dumps(content).encode()).digest()
