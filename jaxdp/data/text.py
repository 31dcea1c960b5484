"""A data set of text records, one row of tokens each."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from jaxdp.data.dataset import Dataset, Split, Text
from jaxdp.data.form import DEFAULT_LENGTH, Form
from jaxdp.data.identity import digests
from jaxdp.data.limits import check_size
from jaxdp.data.records import Record, read_records
from jaxdp.data.users import notes_on_fields, read_owned_records
from jaxdp.errors import InputError, require_count

_MOST_HELD_OUT = 1000


class Vocabulary(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def decode(self) -> Callable[[Sequence[int]], str]: ...

    def rows(self, records: Sequence[Record], max_length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]: ...


def load_text(
    path: Path,
    test_path: Path | None,
    form: Form,
    vocabulary: Callable[[list[Record]], Vocabulary],
    users: str | None = None,
) -> Dataset:
    """Without a test file, a tenth of the records or users is held out. `vocabulary` may download, so it is last."""
    length = DEFAULT_LENGTH if form.max_length is None else form.max_length
    require_count(1, max_length=length)
    test_path = test_path if form.test_data is None else Path(os.path.expanduser(form.test_data))
    records, owners = (read_records(path, form), None) if users is None else read_owned_records(path, form, users)
    numbers = None
    if test_path is not None:
        held_out = read_records(test_path, form)
        if held_out == (records if users is None else read_records(path, form)):
            raise InputError(f"{test_path} holds the training records, and evaluation has no noise. Give other text.")
    else:
        unseen = _hold_out(path, records, owners, form.drop_duplicates)
        numbers, held_out = np.flatnonzero(~unseen), [records[row] for row in np.flatnonzero(unseen)]
        records, owners = [records[row] for row in numbers], owners and [owners[row] for row in numbers]
    check_size(
        f"{path}, at max_length={length},",
        8 * length * (len(records) + len(held_out)),
        fix="Use a subset, or a lower length",
    )
    words = vocabulary(held_out)
    (inputs, labels, truncated), (test_inputs, test_labels, _) = (words.rows(x, length) for x in (records, held_out))
    if labels.max() < 0 or test_labels.max() < 0:
        raise InputError(f"The prompts fill all of max_length={length}, and leave no response to learn. Raise it.")
    splits = Split(inputs, labels), Split(test_inputs, test_labels)
    return Dataset(
        *splits,
        words.size,
        source_rows=numbers,
        text=Text(words.decode, truncated),
        form=dataclasses.replace(form, max_length=length),
        notes=notes_on_fields(path) if users is None else (),
        is_split_off=test_path is None,
        contents=digests(map(_digest, records)),
        users=None if owners is None else np.unique(list(map(_digest, owners)), return_inverse=True)[1],
    )


def _hold_out(path: Path, records: list[Record], owners: list[str] | None, keep_copies_together: bool) -> np.ndarray:
    """By content, not position, so that one more record or user in the file is one more to train on."""
    hashes = np.array(list(map(_digest, owners or records)))
    is_grouped = owners or keep_copies_together
    ranks = np.unique(hashes, return_inverse=True)[1] if is_grouped else np.argsort(np.argsort(hashes, kind="stable"))
    if not ranks.any():
        unit, fix = ("user", "Give test_data=FILE") if owners else ("record", "Put each record on its own line")
        raise InputError(f"{path} holds one {unit}, so none can be held out. {fix}.")
    return ranks < min(max((ranks.max() + 1) // 10, 1), _MOST_HELD_OUT)


def _digest(content: Record) -> bytes:
    return hashlib.sha256(json.dumps(content).encode()).digest()
