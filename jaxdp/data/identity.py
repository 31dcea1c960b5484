"""Which rows are the same, or one person's, and which are held out."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable

import numpy as np

from jaxdp.errors import InputError

HELD_OUT_SHARE = 0.2
_PERSON = re.compile(
    r"(user|person|patient|customer|client|subject|participant|member|student|employee|account|author|owner|speaker)s?"
    r"[ _-]?(id|name|no|number)?s?|e-?mail|u?id"
)
_GOLDEN_STEP = np.uint64(0x9E3779B97F4A7C15)


def fold(name: str) -> str:
    """One spelling for a name, whatever its case, spaces or way of writing an accent."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def digests(contents: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(
        b"".join(hashlib.blake2b(content, digest_size=8).digest() for content in contents), "<u8"
    )


def row_digests(inputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return digests(
        row.tobytes() + label.tobytes() for row, label in zip(inputs, labels, strict=True)
    )


def hold_out(source: str, owners: np.ndarray, keep_together: bool) -> np.ndarray:
    """For data with no census: marks about a fifth of the rows by their digests, the same ones in
    every run.

    Unless they are kept together, rows with one digest are spread over both sides.
    """
    if not keep_together:
        order = np.argsort(owners, kind="stable")
        ordered, owners = owners[order], owners.copy()
        owners[order] += (np.arange(len(order)) - np.searchsorted(ordered, ordered)).astype(
            np.uint64
        ) * _GOLDEN_STEP
    unseen = owners < 2**64 // 5
    if unseen.all() or not unseen.any():
        raise InputError(
            f"{source} has too few rows or users to hold some out. "
            "Give more, or give --test_data=FILE."
        )
    return unseen


def other_users(
    source: object, tested: np.ndarray, trained: np.ndarray
) -> tuple[np.ndarray, tuple[str, ...]]:
    """The test rows whose users have no training row, and a note on the rest.

    Those would spend their ε twice.
    """
    kept = np.flatnonzero(~np.isin(tested, trained))
    if not len(kept):
        raise InputError(
            f"{source} holds only users who have training rows too. "
            "Give other users, or no test file."
        )
    left_out = len(tested) - len(kept)
    note = f"{source}: left out {left_out:,} rows, whose users have training rows too."
    return kept, (note,) if left_out else ()


def names_a_person(name: str) -> bool:
    return bool(_PERSON.fullmatch(fold(name)))


def note_on_users(name: str, values: np.ndarray) -> tuple[str, ...]:
    """For a column that `names_a_person`."""
    most = np.unique(values, return_counts=True)[1].max(initial=0)
    note = (
        f"Up to {most:,} rows share one '{name}', and ε is for one row. "
        f"To cover them, train with --users={name}."
    )
    return (note,) if most > 1 else ()
